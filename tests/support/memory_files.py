"""In-memory Beam file systems: flat `objects://`, and `directories://`, which behaves as HDFS."""

import io
import posixpath

from apache_beam.io.filesystem import BeamIOError, CompressionTypes, FileMetadata, FileSystem

FILES: dict[str, bytes] = {}
DIRECTORIES: set[str] = set()


class ClientError(Exception):
    """Imitates the errors of store clients, which do not derive from `OSError`."""


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self._path = path

    def close(self):
        if not self.closed:
            FILES[self._path] = self.getvalue()
        super().close()


class ObjectStore(FileSystem):
    join = split = copy = size = last_updated = mkdirs = None

    @classmethod
    def scheme(cls):
        return "objects"

    def has_dirs(self):
        return False

    def _list(self, prefix):
        stored = FILES.copy().items()
        return [
            FileMetadata(path, len(data), 0) for path, data in stored if path.startswith(prefix)
        ]

    def exists(self, path):
        return path in FILES or path in DIRECTORIES

    def metadata(self, path):
        if not self.exists(path):
            raise BeamIOError(f"not found: {path}")
        return FileMetadata(path, len(FILES.get(path, b"")), 0)

    def create(self, path, mime_type=None, compression_type=None):
        assert compression_type == CompressionTypes.UNCOMPRESSED
        return _Upload(path)

    def open(self, path, mime_type=None, compression_type=None):
        assert compression_type == CompressionTypes.UNCOMPRESSED
        return io.BytesIO(FILES[path])

    def rename(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            FILES[target] = FILES.pop(source)

    def delete(self, paths):
        for path in paths:
            del FILES[path]


class DirectoryStore(ObjectStore):
    @classmethod
    def scheme(cls):
        return "directories"

    def has_dirs(self):
        return True

    def mkdirs(self, path):
        while path != "directories:":
            DIRECTORIES.add(path)
            path = posixpath.dirname(path)

    def _list(self, directory):
        if directory not in DIRECTORIES:
            raise BeamIOError(f"not a directory: {directory}")
        paths = [*FILES, *DIRECTORIES]
        return [self.metadata(path) for path in paths if posixpath.dirname(path) == directory]

    def rename(self, sources, targets):
        if any(self.exists(path) or posixpath.dirname(path) not in DIRECTORIES for path in targets):
            raise BeamIOError(f"cannot rename to {targets}")
        super().rename(sources, targets)

    def delete(self, paths):
        for path in paths:
            for descendant in [*FILES, *DIRECTORIES]:
                if f"{descendant}/".startswith(f"{path}/"):
                    FILES.pop(descendant, None)
                    DIRECTORIES.discard(descendant)
