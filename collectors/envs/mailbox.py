"""Memory in which a worker leaves its records for the driver. A pipe would copy them many times."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from trajectory_tools.schema.specs import Array


class Mailbox:
    """One end of a file that has no name, and so cannot outlast its processes.

    The two ends take turns: the driver reads after a worker's reply, and before its next request.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        """The worker's end takes the `descriptor` of the driver's."""
        self.descriptor = _nameless_file() if descriptor is None else descriptor
        self._memory = memoryview(bytearray())
        self._close_file = weakref.finalize(self, os.close, self.descriptor)

    def put(self, arrays: Sequence[Array]) -> None:
        """Replaces the contents with the bytes of these arrays."""
        size = sum([array.nbytes for array in arrays])
        if size > len(self._memory):
            os.ftruncate(self.descriptor, 2 * size)
            self._map()
        start = 0
        for array in arrays:
            raw = np.frombuffer(np.ascontiguousarray(array), np.uint8)
            self._memory[start : start + len(raw)] = raw
            start += len(raw)

    def take(self, sizes: Sequence[int]) -> list[memoryview]:
        """The bytes of each array that was put. They hold until the next `put`."""
        if sum(sizes) > len(self._memory):
            self._map()
        parts, start = [], 0
        for size in sizes:
            parts.append(self._memory[start : start + size])
            start += size
        return parts

    def close(self) -> None:
        self._memory = memoryview(bytearray())
        self._close_file()

    def _map(self) -> None:
        self._memory = memoryview(mmap.mmap(self.descriptor, 0))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it is not kept small in containers.
        return int(os.memfd_create("records"))
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
