"""Bytes that are added at one end and freed at the other, in RAM or in a scratch file."""

import mmap
import os
from typing import cast

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, kernel, memcpy, reserve
from trajectory_tools.store.scratch_file import ForkGuard, GrowingFile

PAGE_BYTES = 64 << 10


class ByteLog:
    """Positions only ever count up. They lie in pages, and a page that is freed is used again.

    Each change takes effect with one assignment, so that Ctrl-C leaves the log sound.
    """

    def __init__(self, most_bytes: int, directory: str | None) -> None:
        """`most_bytes` bounds what is held at one time."""
        most_pages = most_bytes // PAGE_BYTES + 3
        self._places = reserve((most_pages,), np.int64)  # In the memory, by page number. A ring.
        self._first_page = 0
        self._page_count = 0  # Those in use, and then the spare ones.
        self._guard = None if directory is None else ForkGuard()
        self._file = None if directory is None else GrowingFile(directory, PAGE_BYTES)
        if self._file is None:
            self._memory = cast(mmap.mmap, reserve((most_pages, PAGE_BYTES), np.uint8).base)
            if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
                self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # One would keep freed pages resident.
        else:
            self._memory = self._file.memory

    def write(self, position: int, data: bytes) -> None:
        if self._guard is not None:
            self._guard.before_writing(self._first_page)
        rest = memoryview(data)
        while rest:
            page, offset = divmod(position, PAGE_BYTES)
            while page >= self._first_page + self._page_count:
                self._add_page()
            start = self._places.item(page % len(self._places)) + offset
            size = min(len(rest), PAGE_BYTES - offset)
            self._memory[start : start + size] = rest[:size]
            position, rest = position + size, rest[size:]

    def _add_page(self) -> None:
        place = self._page_count * PAGE_BYTES
        if self._file is not None:
            if place >= len(self._file.memory):  # By a 64th, because mapping it again is dear.
                self._file.grow(place + (1 + self._page_count // 64) * PAGE_BYTES)
            self._memory = self._file.memory
        self._places[(self._first_page + self._page_count) % len(self._places)] = place
        self._page_count += 1

    def read(self, starts: Array, stops: Array) -> Array:
        """The bytes of these ranges, one after another."""
        joined = _join(np.frombuffer(self._memory, np.uint8), self._places, starts, stops)
        if self._guard is not None:
            self._guard.after_reading(self._first_page)
        return joined

    def release(self, position: int) -> None:
        """Frees the pages before this position. A file keeps its size, and RAM is given back."""
        while self._first_page < position // PAGE_BYTES:
            place = self._places.item(self._first_page % len(self._places))
            if self._file is None:
                self._memory.madvise(mmap.MADV_DONTNEED, place, PAGE_BYTES)
            self._places[(self._first_page + self._page_count) % len(self._places)] = place
            self._first_page += 1


@kernel
def _join(memory: Array, places: Array, starts: Array, stops: Array) -> Array:
    joined = np.empty((stops - starts).sum(), np.uint8)
    target = address(joined)
    for i in range(len(starts)):
        position = starts[i]
        while position < stops[i]:
            page, offset = divmod(position, PAGE_BYTES)
            size = min(stops[i] - position, PAGE_BYTES - offset)
            memcpy(target, address(memory) + places[page % len(places)] + offset, size)
            position, target = position + size, target + size
    return joined
