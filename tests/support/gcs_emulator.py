"""Runs gcp-storage-emulator on the given port, with three GCS features that it lacks.

They are `ifGenerationMatch` on uploads and deletions, the generation and the stored encoding among
a download's headers, and paginated listings. The emulator serves one request at a time, so a check
and its write are atomic.
"""

import json
import socketserver
import sys
from contextlib import suppress
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

_PAGE_SIZE = 1000


def _get_generation(storage, bucket, name):
    try:
        return storage.get_file_obj(bucket, name)["generation"]
    except NotFound:
        return "0"


def _insert_object(request, response, storage):
    if expected := request.query.get("ifGenerationMatch"):
        name = request.data["meta"]["name"]
        if expected != [_get_generation(storage, request.params["bucket_name"], name)]:
            response.status = HTTPStatus.PRECONDITION_FAILED
            return
    objects.insert(request, response, storage)


def _delete_object(request, response, storage):
    actual = _get_generation(storage, request.params["bucket_name"], request.params["object_id"])
    if actual != "0" and request.query.get("ifGenerationMatch", [actual]) != [actual]:
        response.status = HTTPStatus.PRECONDITION_FAILED
        return
    objects.delete(request, response, storage)


def _download_object(request, response, storage):
    names = request.params["bucket_name"], request.params["object_id"]
    response["X-Goog-Generation"] = _get_generation(storage, *names)
    with suppress(NotFound):
        if encoding := storage.get_file_obj(*names).get("contentEncoding"):
            response["Content-Encoding"] = encoding
    objects.download(request, response, storage)


def _list_objects(request, response, storage):
    objects.ls(request, response, storage)
    if response.status == HTTPStatus.OK:
        listing = json.loads(response._content)
        items = {item["name"]: item for item in listing["items"]}
        (page_token,) = request.query.get("pageToken", [""])
        size = int(*request.query.get("maxResults", [_PAGE_SIZE]))
        names = sorted(name for name in (*items, *listing["prefixes"]) if name > page_token)
        page = {
            "items": [items[name] for name in names[:size] if name in items],
            "prefixes": [name for name in names[:size] if name not in items],
        }
        response.json(page | ({"nextPageToken": names[size - 1]} if names[size:] else {}))


if __name__ == "__main__":
    overrides = {
        objects.insert: _insert_object,
        objects.download: _download_object,
        objects.ls: _list_objects,
    }
    overrides[objects.delete] = _delete_object
    for _, handlers in server.HANDLERS:
        handlers.update(
            {method: overrides.get(handler, handler) for method, handler in handlers.items()}
        )
    socketserver.TCPServer.request_queue_size = 256
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).start()
