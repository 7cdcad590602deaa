"""Bytes that are added at one end and freed at the other, in RAM or in a scratch file."""

import mmap

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, advise, anonymous_memory, kernel, memcpy, reserve
from trajectory_tools.store.scratch_file import ForkGuard, GrowingFile

PAGE_BYTES = 64 << 10
SEGMENT_BYTES = 64 << 20  # RAM is mapped as it is needed, since Windows counts even unused pages.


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
        # The memory is a row of segments of one size. A file is a single segment.
        self._segment_bytes = most_pages * PAGE_BYTES
        if self._file is None:
            self._segment_bytes = min(self._segment_bytes, SEGMENT_BYTES)
        self._segments: tuple[list[mmap.mmap], Array] = ([], np.empty(0, np.intp))  # And addresses.

    def write(self, position: int, data: bytes) -> None:
        if self._guard is not None:
            self._guard.before_writing(self._first_page)
        rest = memoryview(data)
        while rest:
            page, offset = divmod(position, PAGE_BYTES)
            while page >= self._first_page + self._page_count:
                self._add_page()
            segment, start = self._locate(self._places.item(page % len(self._places)) + offset)
            size = min(len(rest), PAGE_BYTES - offset)
            segment[start : start + size] = rest[:size]
            position, rest = position + size, rest[size:]

    def _locate(self, place: int) -> tuple[mmap.mmap, int]:
        number, start = divmod(place, self._segment_bytes)
        return self._segments[0][number], start

    def _use(self, segments: list[mmap.mmap]) -> None:
        addresses = [np.frombuffer(segment, np.uint8).ctypes.data for segment in segments]
        self._segments = segments, np.array(addresses, np.intp)

    def _add_page(self) -> None:
        place, segments = self._page_count * PAGE_BYTES, self._segments[0]
        if self._file is not None:
            if place >= len(self._file.memory):  # By a 64th, because mapping it again is dear.
                self._file.grow(place + (1 + self._page_count // 64) * PAGE_BYTES)
            self._use([self._file.memory])
        elif place >= len(segments) * self._segment_bytes:
            segment = anonymous_memory(self._segment_bytes)
            advise(segment, "MADV_NOHUGEPAGE")  # One would keep freed pages resident.
            self._use([*segments, segment])
        self._places[(self._first_page + self._page_count) % len(self._places)] = place
        self._page_count += 1

    def read(self, starts: Array, stops: Array) -> Array:
        """The bytes of these ranges, one after another."""
        _kept_mapped, addresses = self._segments
        joined = _join(addresses, self._segment_bytes, self._places, starts, stops)
        if self._guard is not None:
            self._guard.after_reading(self._first_page)
        return joined

    def release(self, position: int) -> None:
        """Frees the pages before this position. A file keeps its size, and RAM is given back."""
        while self._first_page < position // PAGE_BYTES:
            place = self._places.item(self._first_page % len(self._places))
            if self._file is None:
                segment, start = self._locate(place)
                advise(segment, "MADV_DONTNEED", start, PAGE_BYTES)
            self._places[(self._first_page + self._page_count) % len(self._places)] = place
            self._first_page += 1


@kernel
def _join(segments: Array, segment_bytes: int, places: Array, starts: Array, stops: Array) -> Array:
    """`segments` holds the address of each."""
    joined = np.empty((stops - starts).sum(), np.uint8)
    target = address(joined)
    for i in range(len(starts)):
        position = starts[i]
        while position < stops[i]:
            page, offset = divmod(position, PAGE_BYTES)
            size = min(stops[i] - position, PAGE_BYTES - offset)
            segment, start = divmod(places[page % len(places)] + offset, segment_bytes)
            memcpy(target, segments[segment] + start, size)
            position, target = position + size, target + size
    return joined
