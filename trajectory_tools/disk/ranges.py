"""Reads ranges of a local file, each under a checksum of its own.

Unlike a memory map, reading keeps the file's pages out of the process's memory.
"""

import collections
import itertools
import os
import threading

import google_crc32c

from trajectory_tools.schema.specs import Array

checksum = google_crc32c.value
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows otherwise translates newlines.
_position_locks: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)


def _seek_and_read(descriptor: int, length: int, offset: int) -> bytes:
    """For Windows, which has no `pread`, and no forks that would share the position."""
    with _position_locks[descriptor]:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, length)


read_at = getattr(os, "pread", _seek_and_read)
"""Up to `length` bytes at `offset`. Threads may share a descriptor."""


class ChangedFile(OSError):
    """A range is not what it was when its checksum was taken."""


def read(descriptor: int, path: str, places: Array) -> list[bytes]:
    """`places` have an `offset`, a `length` and a `checksum`."""
    offsets, lengths = places["offset"].tolist(), places["length"].tolist()
    found = list(map(read_at, itertools.repeat(descriptor), lengths, offsets))
    if list(map(checksum, found)) != places["checksum"].tolist():
        raise ChangedFile(
            f"{path} was changed or damaged after it was indexed: a value has a bad checksum. "
            "Open the dataset again."
        )
    return found


def read_file(path: str, places: Array) -> list[bytes]:
    try:
        descriptor = os.open(path, _READ_BYTES)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} was deleted after its dataset was opened. Open it again."
        ) from None
    try:
        return read(descriptor, path, places)
    finally:
        os.close(descriptor)
