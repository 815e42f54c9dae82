"""An `flock` on a local directory. The kernel releases it if the process is killed."""

import contextlib
import errno
import fcntl
import os
import weakref
from collections.abc import Iterator

from tfrecast.errors import StorageError

# Returned by network and FUSE file systems that cannot lock or sync a directory.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


@contextlib.contextmanager
def suppress_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


class DirectoryLock:
    """Holds the lock on `directory` until `close` is called or the object is garbage-collected."""

    def __init__(self, directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        self.close = weakref.finalize(self, _release_lock, descriptor, os.getpid())
        _held_locks.add(self)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            with suppress_unsupported():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A failing run deletes the directory that it created, possibly after `os.open` above.
            if os.path.samestat(os.fstat(descriptor), os.stat(directory)):
                return
        self.close()
        message = f"another tfrecast run holds the lock on {directory}"
        raise StorageError(message, "wait for that run to finish, then retry")


def _release_lock(descriptor: int, owner_pid: int) -> None:
    # A forked child shares its parent's lock: it must close its descriptor, but not unlock.
    if os.getpid() == owner_pid:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _close_inherited_locks() -> None:
    for lock in list(_held_locks):
        lock.close()


_held_locks: weakref.WeakSet[DirectoryLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_locks)
