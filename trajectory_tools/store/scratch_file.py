"""The file behind a buffer on disk, and what keeps forked processes from spoiling it."""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref

import numpy as np


class GrowingFile:
    """A mapped file. The system removes it with the last use of its memory, even after a kill."""

    def __init__(self, directory: str, size: int) -> None:
        os.makedirs(directory, exist_ok=True)
        self._directory = directory
        with tempfile.TemporaryFile(prefix="trajectory-tools-", dir=directory) as file:
            self._descriptor = os.dup(file.fileno())
        close = weakref.finalize(self, os.close, self._descriptor)
        close.atexit = False
        try:
            self.memory = self._mapping(0, size)
        except BaseException:
            close()  # A traceback that is kept must not keep the disk full.
            raise

    def grow(self, size: int) -> None:
        """Replaces `memory`. If the disk is full, it stays as it is."""
        self.memory = self._mapping(len(self.memory), size)

    def _mapping(self, size_before: int, size: int) -> mmap.mmap:
        """A full disk is an error now, and not a SIGBUS when the memory is written to."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, size_before, size - size_before)
        elif sys.platform != "win32":  # Windows sets the room aside as it maps the file.
            if shutil.disk_usage(self._directory).free < size - size_before:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._directory)
            os.truncate(self._descriptor, size)
        return mmap.mmap(self._descriptor, size)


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
