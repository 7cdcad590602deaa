"""TFRecord framing: length, its checksum, payload, its checksum.

TensorFlow's reader allocates whatever size a record claims, and its errors do not say how many
records were good. Its writer cannot append. Hence this module.
"""

import contextlib
import functools
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import kernel

MAX_RECORD_BYTES = 1 << 30
HEADER_BYTES, FRAME_BYTES = 12, 16
CHUNK_BYTES = 2 << 20


class DamagedFile(ValueError):
    """A file that stops being readable after `good` records."""

    def __init__(self, path: str, good: int, cause: str) -> None:
        super().__init__(damage_message(path, f"{good:,}", cause))
        self.good = good


def damage_message(path: str, good: str, cause: str) -> str:
    return f"{path}: {cause}, after {good} good rows. Pass salvage=True to read those rows."


def _checksums(payloads: list[bytes] | list[Array]) -> Array:
    crc = np.fromiter(map(google_crc32c.value, payloads), np.uint32, len(payloads))
    return (crc >> 15 | crc << 17) + np.uint32(0xA282EAD8)


@functools.lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    size = struct.pack("<Q", length)
    return size + _checksums([size]).tobytes()


def frame(payloads: list[bytes]) -> bytes:
    parts = [b""] * (3 * len(payloads))
    parts[0::3] = map(_header, map(len, payloads))
    parts[1::3] = payloads
    parts[2::3] = _checksums(payloads).view("V4").tolist()
    return b"".join(parts)


def is_gzip(path: str) -> bool:
    """A plain record's length can start with gzip's magic number, but then its checksum fits."""
    with filesystem.opened(path, "rb") as file:
        start = file.read(12)
    return bool(start[:2] == b"\x1f\x8b" and start != _header(int.from_bytes(start[:8], "little")))


def can_seek(path: str) -> bool:
    """Whether a value can be read by itself, at little cost. If it is missing, reading says so."""
    return not paths.is_url(path) and not (filesystem.exists(path) and is_gzip(path))


class Chunk:
    """The whole records that some bytes start with. Payloads are checked on demand."""

    def __init__(self, path: str, before: int, data: bytes, most: int) -> None:
        self._path, self._before, self._data = path, before, data
        starts, lengths, length_sums, self._sums = _scan(np.frombuffer(data, np.uint8), most)
        distinct = np.unique(lengths)
        expected = _checksums(distinct.view("V8").tolist())[distinct.searchsorted(lengths)]
        self.count = int(np.append(length_sums != expected, True).argmax())
        self._starts, self._ends = starts[: self.count], (starts + lengths)[: self.count]
        self.used = int(self._ends[-1]) + 4 if self.count else 0

    def fault(self) -> str:
        """What is wrong with the record after these, if it is more than incomplete."""
        header = self._data[self.used : self.used + 12]
        length = int.from_bytes(header[:8], "little")
        if len(header) == 12 and header != _header(length):
            return "a record's length has a bad checksum (is this a TFRecord file?)"
        if len(header) == 12 and length > MAX_RECORD_BYTES:
            return f"a record claims {length:,} bytes, over the limit of 1 GiB"
        return ""

    def checked(self) -> tuple[list[Array], Array]:
        """The payloads, with no copy, and which of them are sound."""
        data = np.frombuffer(self._data, np.uint8)
        payloads = [data[start:end] for start, end in self._spans()]
        return payloads, _checksums(payloads) == self._sums[: self.count]

    def _spans(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts.tolist(), self._ends.tolist())

    def payloads(self) -> Iterator[list[bytes]]:
        """Yields those before the first unsound one, and then raises if there is one."""
        data = self._data
        payloads = [data[start:end] for start, end in self._spans()]
        are_sound = _checksums(payloads) == self._sums[: self.count]
        good = int(np.append(~are_sound, True).argmax())
        if good:
            yield payloads[:good]
        if good < len(payloads):
            raise DamagedFile(self._path, self._before + good, "a record has a bad checksum")


def chunks(path: str, limit: int | None = None, size: int | None = None) -> Iterator[Chunk]:
    """Yields records a few megabytes at a time, up to `limit` of them or to `size` bytes."""
    good, rest, wanted, is_first = 0, b"", CHUNK_BYTES, True
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(filesystem.opened(path, "rb"))
        if size is not None and size < filesystem.size(path):
            file = io.BytesIO(file.read(size))
        if is_gzip(path):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        while good != limit:
            more, cause = _read_up_to(file, wanted)
            data = rest + more
            chunk = Chunk(path, good, data, len(data) if limit is None else limit - good)
            if chunk.count:
                yield chunk
            good, rest, cause = good + chunk.count, data[chunk.used :], chunk.fault() or cause
            if not cause and not more and (rest or limit is not None):
                cause = "the file is cut short"
            if cause and good != limit:
                raise DamagedFile(path, good, cause)
            if not more:
                return
            wanted = max(CHUNK_BYTES, len(rest))  # Doubles while a long record is incomplete.
            if (chunk.count or is_first) and type(file) is io.BufferedReader:
                # Reading it again is cheaper than copying the next chunk behind it.
                file.seek(-len(rest), io.SEEK_CUR)
                claimed = int.from_bytes(rest[:8], "little") if len(rest) >= HEADER_BYTES else 0
                left = os.fstat(file.fileno()).st_size - file.tell()
                wanted = max(CHUNK_BYTES, min(claimed + FRAME_BYTES + HEADER_BYTES, left))
                rest, is_first = b"", False


def read(path: str, limit: int | None = None) -> Iterator[list[bytes]]:
    """Yields checked payloads, a chunk at a time."""
    return (payloads for chunk in chunks(path, limit) for payloads in chunk.payloads())


def _read_up_to(file: Any, size: int) -> tuple[bytes, str]:
    """Bytes, and what stopped them if it was not the end."""
    if not isinstance(file, gzip.GzipFile):
        return file.read(size), ""
    parts = []
    try:
        while size > 0 and (part := file.read1(size)):
            parts.append(part)
            size -= len(part)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        return b"".join(parts), f"its gzip stream is cut or damaged ({error})"
    return b"".join(parts), ""


@kernel
def _scan(data: Array, most: int) -> tuple[Array, Array, Array, Array]:
    size = min(len(data) // FRAME_BYTES, most)
    starts, lengths = np.empty(size, np.int64), np.empty(size, np.int64)
    length_sums, sums = np.empty(size, np.uint32), np.empty(size, np.uint32)
    count = at = 0
    while count < size and at + FRAME_BYTES <= len(data):
        length = _number(data, at, 8)
        if not 0 <= length <= len(data) - at - FRAME_BYTES:
            break
        starts[count], lengths[count] = at + 12, length
        length_sums[count], sums[count] = (
            _number(data, at + 8, 4),
            _number(data, at + 12 + length, 4),
        )
        count, at = count + 1, at + length + FRAME_BYTES
    return starts[:count], lengths[:count], length_sums[:count], sums[:count]


@kernel
def _number(data: Array, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= int(np.int64(data[at + i])) << 8 * i
    return value
