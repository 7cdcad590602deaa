"""The file behind a buffer on disk, and what keeps forked processes from spoiling it."""

import contextlib
import glob
import mmap
import os
import sys
import tempfile
import weakref

import filelock
import numpy as np

_PREFIX, _SUFFIX = "trajectory-tools-", ".rows"


def mapped(directory: str, size: int) -> mmap.mmap:
    """A new file that goes with its mapping or, after a kill, when the next one is made."""
    descriptor, path = _created(directory)
    try:
        memory = _mapping(descriptor, 0, size)  # Its copy of the descriptor keeps the lock.
    except BaseException:
        _remove(path, os.getpid())
        raise
    finally:
        os.close(descriptor)
    weakref.finalize(memory, _remove, path, os.getpid())
    return memory


class GrowingFile:
    """A scratch file whose size is not known at the start. It goes with this object."""

    def __init__(self, directory: str, size: int) -> None:
        self._descriptor, path = _created(directory)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        remove = weakref.finalize(self, _remove, path, os.getpid())
        try:
            self.memory = _mapping(self._descriptor, 0, size)
        except BaseException:
            remove()
            raise

    def grow(self, size: int) -> None:
        """Replaces `memory`. If the disk is full, it stays as it is."""
        self.memory = _mapping(self._descriptor, len(self.memory), size)


def _created(directory: str) -> tuple[int, str]:
    os.makedirs(directory, exist_ok=True)
    _remove_abandoned(directory)
    descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, directory)
    with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is removed.
        filelock.lock_descriptor(descriptor)
    return descriptor, path


def _mapping(descriptor: int, size_before: int, size: int) -> mmap.mmap:
    os.truncate(descriptor, size)
    if sys.platform == "linux":  # A full disk is then an error now, not a SIGBUS later.
        os.posix_fallocate(descriptor, size_before, size - size_before)
    return mmap.mmap(descriptor, size)


def _remove_abandoned(directory: str) -> None:
    for name in glob.glob(f"{_PREFIX}*{_SUFFIX}", root_dir=directory):
        path = os.path.join(directory, name)
        with contextlib.suppress(OSError), open(path, "rb+") as file:
            # An empty one may be about to be locked.
            if os.path.getsize(path) and filelock.lock_descriptor(file.fileno(), blocking=False):
                os.remove(path)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner and os.path.exists(path):
        os.remove(path)


class ForkGuard:
    """A fork shares the file, but has its own copy of the links between the rows in it."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._owners_rows = np.ndarray((1,), np.int64, mmap.mmap(-1, 8))  # Shared with forks.

    def before_writing(self, stop: int) -> None:
        """`stop` tells forks how far the writer has come, as the id after the last row does."""
        if os.getpid() != self._owner:
            raise RuntimeError(
                "this buffer's file belongs to the process that this one was forked from. Make a "
                "buffer here, or send the rows to that process."
            )
        self._owners_rows[0] = stop

    def after_reading(self, first_overwriting: int) -> None:
        """A writer that has passed `first_overwriting` has taken the place of what is held here."""
        if os.getpid() != self._owner and self._owners_rows[0] > first_overwriting:
            raise RuntimeError(
                "the process that this one was forked from has since overwritten rows in the "
                "buffer's file. Sample in that process, or fork again."
            )
