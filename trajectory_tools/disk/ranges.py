"""Reads ranges of a local file, each under a checksum of its own.

Unlike a memory map, reading keeps the file's pages out of the process's memory.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

import google_crc32c

from trajectory_tools.schema.specs import Array

checksum = google_crc32c.value


class ChangedFile(OSError):
    """A range is not what it was when its checksum was taken."""


class RangeFile:
    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path = file, path

    def read(self, places: Array) -> list[bytes]:
        """`places` have an `offset`, a `length` and a `checksum`. Threads may read at once."""
        descriptor, offsets = self._file.fileno(), places["offset"].tolist()
        found = [
            os.pread(descriptor, length, offset)
            for offset, length in zip(offsets, places["length"].tolist())
        ]
        if list(map(checksum, found)) != places["checksum"].tolist():
            raise ChangedFile(
                f"{self._path} was changed or damaged after it was indexed: a value has a bad "
                "checksum. Open the dataset again."
            )
        return found


@contextlib.contextmanager
def opened(path: str) -> Iterator[RangeFile]:
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} was deleted after its dataset was opened. Open it again."
        ) from None
    with file:
        yield RangeFile(file, path)
