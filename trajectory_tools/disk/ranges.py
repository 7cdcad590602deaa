"""Reads ranges of a local file, each under a checksum of its own.

Unlike a memory map, reading keeps the file's pages out of the process's memory.
"""

import itertools
import os

import google_crc32c

from trajectory_tools.schema.specs import Array

checksum = google_crc32c.value


class ChangedFile(OSError):
    """A range is not what it was when its checksum was taken."""


def read(descriptor: int, path: str, places: Array) -> list[bytes]:
    """`places` have an `offset`, a `length` and a `checksum`. Threads may share a descriptor."""
    offsets, lengths = places["offset"].tolist(), places["length"].tolist()
    found = list(map(os.pread, itertools.repeat(descriptor), lengths, offsets))
    if list(map(checksum, found)) != places["checksum"].tolist():
        raise ChangedFile(
            f"{path} was changed or damaged after it was indexed: a value has a bad checksum. "
            "Open the dataset again."
        )
    return found


def read_file(path: str, places: Array) -> list[bytes]:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} was deleted after its dataset was opened. Open it again."
        ) from None
    try:
        return read(descriptor, path, places)
    finally:
        os.close(descriptor)
