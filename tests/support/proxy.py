"""An HTTP proxy on loopback that records requests, and can delay, reject or interrupt them."""

import socket
import struct
import threading
import time
from contextlib import closing, suppress
from enum import Enum, auto
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_HOP_BY_HOP_HEADERS = ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes


class Fault(Enum):
    # Before the server receives the request.
    RESET = auto()
    # After the server has processed the request.
    LOST_RESPONSE = auto()
    TRUNCATED_RESPONSE = auto()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve_request(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size))
        if len(request.body) < size:
            return self._reset_connection()
        time.sleep(proxy.delay_seconds)
        action = proxy.inspect_request(request)
        if action is Fault.RESET:
            return self._reset_connection()
        response = action if isinstance(action, Response) else proxy.forward_request(request)
        proxy.transfer_sizes.append((size, len(response.body)))
        if action is Fault.LOST_RESPONSE:
            return self._reset_connection()
        self._send_response(response, is_truncated=action is Fault.TRUNCATED_RESPONSE)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve_request

    def _send_response(self, response, is_truncated):
        body, size = response.body, len(response.body)
        if self.command == "HEAD":
            body, size = b"", response.headers.get("content-length", size)
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            if name not in _HOP_BY_HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", size)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_truncated else body)
        self.close_connection |= is_truncated

    def _reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def handle(self):
        # Tests kill clients.
        with suppress(ConnectionError):
            super().handle()


class Proxy(ThreadingHTTPServer):
    """`inspect_request(request)` returns None to forward it, a `Fault`, or a mock `Response`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream_port, self.delay_seconds = None, 0
        self.inspect_request = lambda request: Response(400, {}, b"no upstream server")
        # The request and response body sizes of each request, in bytes.
        self.transfer_sizes = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def forward_request(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        with closing(HTTPConnection("127.0.0.1", self.upstream_port)) as upstream:
            upstream.request(request.method, request.target, request.body or None, headers)
            response = upstream.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Response(response.status, headers, response.read())

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
