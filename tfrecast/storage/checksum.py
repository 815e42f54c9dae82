"""The file checksums that a report records."""

import math

from tfrecast.kernels.crc import compute_crc32c
from tfrecast.limits import MIB
from tfrecast.storage.base import Bytes, Storage, Writable


class ChecksumWriter:
    """Computes the size and CRC32C of written bytes, and forwards them to `file` if given."""

    closed = False

    def __init__(self, file: Writable | None = None) -> None:
        self.file = file
        self.size = self._crc = 0

    def write(self, data: Bytes) -> None:
        if self.file is not None:
            self.file.write(data)
        self._crc = compute_crc32c(data, self._crc)
        self.size += len(data)

    def flush(self) -> None:
        """Does nothing: the caller flushes and closes `file`."""

    close = flush

    @property
    def checksum(self) -> str:
        return f"crc32c:{self._crc:08x}"


def compute_checksum(storage: Storage, path: str, max_bytes: float = math.inf) -> str:
    writer = ChecksumWriter()
    with storage.open_file(path) as file:
        while chunk := file.read(int(min(4 * MIB, max_bytes - writer.size))):
            writer.write(chunk)
    return writer.checksum
