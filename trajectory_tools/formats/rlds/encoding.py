"""Episodes to `tf.train.Example` bytes as TFDS writes them, a field of many episodes at a time."""

import itertools

import numpy as np
from isal import isal_zlib

from trajectory_tools.formats.tfrecord.encoder import field_head
from trajectory_tools.formats.tfrecord.examples import BYTES_LIST, FLOAT_LIST, INT64_LIST
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.helper import cores, in_order

_PIECE_BYTES = 1 << 20
_MAP = _KEY = _VALUES = 1  # Protobuf's field numbers.
_ENTRY, _FEATURE = 1, 2

Pieces = list[list[bytes]]
"""Each list has one piece of every record."""


def records(pieces: Pieces) -> list[bytes]:
    """From those of all features."""
    sizes = np.array([list(map(len, column)) for column in pieces]).sum(axis=0)
    return list(map(b"".join, zip(_heads(_MAP, sizes.tolist()), *pieces)))


def feature(key: str, encoding: str, values: Array, ends: Array) -> Pieces:
    """Each record has the values up to one of `ends`. `encoding` is that of TFDS's `Tensor`."""
    values, edges = np.ascontiguousarray(values).reshape(len(values), -1), np.append(0, ends)
    if encoding != "none":
        kind, lists = BYTES_LIST, _strings(_as_bytes(values, encoding), edges)
    elif values.dtype.hasobject:
        kind, lists = BYTES_LIST, _strings(values.ravel().tolist(), edges * values.shape[1])
    elif values.dtype == np.float32:
        kind, lists = FLOAT_LIST, _cut(values.tobytes(), edges * values[0].nbytes)
    else:
        data, places = _varints(values.ravel())
        kind, lists = INT64_LIST, _cut(data, places[edges * values.shape[1]])
    heads = {size: _feature_head(key, kind, size) for size in set(map(len, lists))}
    return [list(map(heads.__getitem__, map(len, lists))), lists]


def _cut(data: bytes, edges: Array) -> list[bytes]:
    return [data[start:stop] for start, stop in itertools.pairwise(edges.tolist())]


def _as_bytes(values: Array, encoding: str) -> list[bytes]:
    rows = values.view(np.uint8)
    if encoding == "bytes":
        return _cut(rows.tobytes(), np.arange(len(rows) + 1) * rows.shape[1])
    size = max(_PIECE_BYTES // rows.shape[1], 1)
    pieces = (rows[start : start + size] for start in range(0, len(rows), size))
    return list(itertools.chain.from_iterable(in_order(_compressed, pieces, ahead=cores())))


def _compressed(rows: Array) -> list[bytes]:
    return [isal_zlib.compress(row.data, 1) for row in rows]


def _strings(values: list[bytes], edges: Array) -> list[bytes]:
    pieces = [b""] * (2 * len(values))
    pieces[::2], pieces[1::2] = _heads(_VALUES, list(map(len, values))), values
    return [b"".join(pieces[2 * a : 2 * b]) for a, b in itertools.pairwise(edges.tolist())]


def _varints(values: Array) -> tuple[bytes, Array]:
    """Also where each starts, and where the last ends."""
    numbers = values.astype(np.int64).view(np.uint64)
    width = max(-(-int(numbers.max()).bit_length() // 7), 1)
    digits, is_used = (
        np.empty((len(numbers), width), np.uint8),
        np.ones((len(numbers), width), bool),
    )
    for i in range(width):
        digits[:, i] = numbers & np.uint64(127)
        numbers >>= np.uint64(7)
        if i + 1 < width:
            is_used[:, i + 1] = numbers != 0
    digits[:, :-1] |= is_used[:, 1:] * np.uint8(128)
    data = digits[is_used]
    return data.tobytes(), np.append(0, np.flatnonzero(data < 128) + 1)


def _feature_head(key: str, kind: int, size: int) -> bytes:
    """All of a map entry that comes before a list's values, which have this size."""
    head = b"" if kind == BYTES_LIST else field_head(_VALUES, size)
    for number in (kind, _FEATURE):
        head = field_head(number, len(head) + size) + head
    head = field_head(_KEY, len(key.encode())) + key.encode() + head
    return field_head(_ENTRY, len(head) + size) + head


def _heads(number: int, sizes: list[int]) -> list[bytes]:
    return list(map(field_head, itertools.repeat(number), sizes))
