"""TFRecord framing: length, its checksum, payload, its checksum.

TensorFlow's reader allocates whatever size a record claims, and its errors do not say how many
records were good. Its writer cannot append. Hence this module.
"""

import collections
import contextlib
import functools
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, byte_at, inline, kernel, long_kernel, recycled

MAX_RECORD_BYTES = 1 << 30
HEADER_BYTES, FRAME_BYTES = 12, 16
CHUNK_BYTES = 2 << 20
_MASK = np.uint32(0xA282EAD8)  # TFRecord rotates each CRC, and adds this.
_CRC_ZERO = np.uint32(0x9BE09BAB)  # The four bytes whose CRC-32C is zero.
_spare_chunks = collections.deque[Any](maxlen=8)


class DamagedFile(ValueError):
    """A file that stops being readable after `good` records."""

    def __init__(self, path: str, good: int, cause: str) -> None:
        super().__init__(damage_message(path, f"{good:,}", cause))
        self.good = good


def damage_message(path: str, good: str, cause: str) -> str:
    return f"{path}: {cause}, after {good} good rows. Pass salvage=True to read those rows."


def _checksums(payloads: list[bytes] | list[Array] | Array) -> Array:
    crc = np.fromiter(map(google_crc32c.value, payloads), np.uint32, len(payloads))
    return (crc >> 15 | crc << 17) + _MASK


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


def frame_in_place(table: Array) -> None:
    """Each line of bytes holds a payload, with room for the frame around it."""
    payloads = table[:, HEADER_BYTES:-4]
    table[:, :HEADER_BYTES] = np.frombuffer(_header(payloads.shape[1]), np.uint8)
    table[:, -4:] = _checksums(payloads)[:, None].view(np.uint8)


def is_gzip(path: str) -> bool:
    """A plain record's length can start with gzip's magic number, but then its checksum fits."""
    with filesystem.opened(path, "rb") as file:
        start = file.read(12)
    return bool(start[:2] == b"\x1f\x8b" and start != _header(int.from_bytes(start[:8], "little")))


def can_seek(path: str) -> bool:
    """Whether a value can be read by itself, at little cost. If it is missing, reading says so."""
    return not paths.is_url(path) and not (filesystem.exists(path) and is_gzip(path))


class Payloads(NamedTuple):
    """Consecutive records, where they lie in the bytes that were read."""

    data: Array
    starts: Array
    ends: Array
    position: int  # Of `data`, in its file.

    @property
    def size(self) -> int:
        return len(self.starts)

    def first(self, count: int) -> "Payloads":
        return self._replace(starts=self.starts[:count], ends=self.ends[:count])

    def arrays(self) -> list[Array]:
        spans = zip(self.starts.tolist(), self.ends.tolist())
        return [self.data[start:end] for start, end in spans]


class Chunk:
    """The whole records that some bytes start with."""

    def __init__(self, path: str, before: int, position: int, data: Array, most: int) -> None:
        self._path, self._before = path, before
        starts, ends, sums = _scan(data, most)
        frozen = data.view()
        frozen.flags.writeable = False
        payloads = Payloads(frozen, starts, ends, position)
        self._are_sound = np.ones(len(starts), bool)
        if len(starts) and google_crc32c.value(frozen[: ends[-1] + 4]):
            _restore(data, starts, ends, sums)
            lengths = (ends - starts).view("V8").tolist()
            payloads = payloads.first(_leading(_checksums(lengths) == sums[:, 0]))
            self._are_sound = _checksums(payloads.arrays()) == sums[: payloads.size, 1]
        self._payloads, self.count = payloads, payloads.size
        self.used = int(payloads.ends[-1]) + 4 if self.count else 0

    def fault(self) -> str:
        """What is wrong with the record after these, if it is more than incomplete."""
        header = self._payloads.data[self.used : self.used + 12].tobytes()
        length = int.from_bytes(header[:8], "little")
        if len(header) == 12 and header != _header(length):
            return "a record's length has a bad checksum (is this a TFRecord file?)"
        if len(header) == 12 and length > MAX_RECORD_BYTES:
            return f"a record claims {length:,} bytes, over the limit of 1 GiB"
        return ""

    def checked(self) -> tuple[list[Array], Array]:
        """The payloads, with no copy, and which of them are sound."""
        return self._payloads.arrays(), self._are_sound

    def payloads(self) -> Iterator[Payloads]:
        """Yields those before the first unsound one, and then raises if there is one."""
        good = _leading(self._are_sound)
        if good:
            yield self._payloads.first(good)
        if good < self.count:
            raise DamagedFile(self._path, self._before + good, "a record has a bad checksum")


def _leading(truths: Array) -> int:
    """How many are true before the first that is not."""
    return len(truths) if truths.all() else int(truths.argmin())


def chunk_memory(size: int) -> Array:
    """Uninitialised bytes. Fresh pages cost more than reading does, so chunks share old ones."""
    usual = CHUNK_BYTES + CHUNK_BYTES // 2
    if size < CHUNK_BYTES // 8:
        return np.empty(size, np.uint8)
    return recycled(usual, _spare_chunks)[:size] if size <= usual else recycled(size)


def chunks(path: str, limit: int | None = None, size: int | None = None) -> Iterator[Chunk]:
    """Yields records a few megabytes at a time, up to `limit` of them or to `size` bytes."""
    good, position, rest, wanted = 0, 0, np.empty(0, np.uint8), CHUNK_BYTES
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(filesystem.opened(path, "rb"))
        if size is not None and size < filesystem.size(path):
            file = io.BytesIO(file.read(size))
        if is_gzip(path):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        while good != limit:
            data, cause = _extended(rest, file, wanted)
            is_end = len(data) == len(rest)
            chunk = Chunk(path, good, position, data, len(data) if limit is None else limit - good)
            good, position = good + chunk.count, position + chunk.used
            rest, cause = data[chunk.used :], chunk.fault() or cause
            if chunk.count:
                yield chunk
            if not cause and is_end and (len(rest) or limit is not None):
                cause = "the file is cut short"
            if cause and good != limit:
                raise DamagedFile(path, good, cause)
            if is_end:
                return
            wanted = max(CHUNK_BYTES, len(rest))  # Doubles while a long record is incomplete.
            if len(rest) >= HEADER_BYTES and type(file) is io.BufferedReader:
                # It reads no more than the file holds, so a long record's claim can be trusted.
                missing = int.from_bytes(rest[:8].tobytes(), "little") + FRAME_BYTES - len(rest)
                if missing > CHUNK_BYTES // 2:
                    wanted = missing + HEADER_BYTES


def checked(path: str, limit: int | None = None) -> Iterator[Payloads]:
    """Yields sound payloads, a chunk at a time."""
    return (payloads for chunk in chunks(path, limit) for payloads in chunk.payloads())


def read(path: str) -> Iterator[list[bytes]]:
    """The same, as copies."""
    return ([array.tobytes() for array in payloads.arrays()] for payloads in checked(path))


def _extended(rest: Array, file: Any, size: int) -> tuple[Array, str]:
    """`rest` and up to `size` more bytes, and what stopped them if it was not the end."""
    if type(file) is not io.BufferedReader:
        more, cause = _read_up_to(file, size)
        return np.concatenate([rest, np.frombuffer(more, np.uint8)]), cause
    left = max(os.fstat(file.fileno()).st_size - file.tell(), 0)
    data = chunk_memory(len(rest) + min(size, left))
    data[: len(rest)] = rest
    return data[: len(rest) + file.readinto(data[len(rest) :].data)], ""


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


@long_kernel
def _scan(data: Array, most: int) -> tuple[Array, Array, Array]:
    """Where each payload starts and ends, and the stored checksums of its length and of itself.

    Any bytes that are followed by their CRC, XORed with `_CRC_ZERO`, have a CRC of zero, which
    leaves the calculation as it began. This puts each checksum in `data` in that form, so that one
    CRC of zero vouches for all the records.
    """
    size = min(len(data) // FRAME_BYTES, most)
    starts, ends = np.empty(size, np.int64), np.empty(size, np.int64)
    sums, count, at = np.empty((size, 2), np.uint32), 0, 0
    while count < size and at + FRAME_BYTES <= len(data):
        length = _number(address(data) + at, 8)
        if not 0 <= length <= len(data) - at - FRAME_BYTES:
            break
        starts[count], ends[count] = at + HEADER_BYTES, at + HEADER_BYTES + length
        for part, place in enumerate((at + 8, at + HEADER_BYTES + length)):
            sums[count, part] = _number(address(data) + place, 4)
            rotated = np.uint32(sums[count, part] - _MASK)
            _put_word(data, place, (rotated << 15 | rotated >> 17) ^ _CRC_ZERO)
        count, at = count + 1, at + length + FRAME_BYTES
    return starts[:count], ends[:count], sums[:count]


@kernel
def _restore(data: Array, starts: Array, ends: Array, sums: Array) -> None:
    for record in range(len(starts)):
        _put_word(data, starts[record] - 4, sums[record, 0])
        _put_word(data, ends[record], sums[record, 1])


@inline
def _number(start: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= byte_at(start + i) << 8 * i
    return value


@inline
def _put_word(data: Array, at: int, value: Any) -> None:
    for i in range(4):
        data[np.uintp(at + i)] = value >> 8 * i & 255
