"""Finds large values in `tf.train.Example` bytes by walking their lengths, and cuts them out.

A parser would copy every frame, and could not say where it lay. What is left is still parsed by
TensorFlow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.formats.tfrecord.records import FRAME_BYTES, HEADER_BYTES
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import encoded
from trajectory_tools.store.native import inline, kernel, long_kernel

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # Their field numbers in a `Feature`.
_MALFORMED = "a record is not a tf.train.Example"
_OTHER_SHAPE = "its values are not of that type and shape"


class Divided(NamedTuple):
    """Consecutive records, without some of their features."""

    rest: list[bytes]
    data: Array  # The bytes of all the payloads.
    features: Array  # [names, records, 2]: where each feature starts and stops in `data`.
    shifts: Array  # From a place in `data` to the same in the file, for each record.

    def values(self, name: int, kind: int, size: int, container: int) -> tuple[Array, Array]:
        """One feature's values as an `ENCODED` leaf, and how many each record has.

        A value is one entry of a list of bytes, or `size` numbers.
        """
        spans, counts = _values(self.data, self.features[name], kind, size)
        data = self.data.data
        held = [bytes(data[start:stop]) for start, stop in spans.tolist()]
        offsets = spans[:, 0] + np.repeat(self.shifts, counts)
        return encoded.located(container, offsets, held), counts


def divide(data: Array, lengths: list[int], position: int, names: Sequence[str]) -> Divided:
    """`data` has payloads of these lengths, whose first record is at `position` in its file."""
    keys = [name.encode() for name in names]
    kept, edges, features = _divide(
        data,
        np.cumsum([0, *lengths]),
        np.frombuffer(b"".join(keys), np.uint8),
        np.cumsum([0, *map(len, keys)]),
    )
    joined, cuts = kept.tobytes(), edges.tolist()
    shifts = position + HEADER_BYTES + FRAME_BYTES * np.arange(len(lengths))
    return Divided([joined[a:b] for a, b in zip(cuts, cuts[1:])], data, features, shifts)


@inline
def _varint(data: Array, at: int, stop: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value, shift = 0, 0
    while at < stop and shift < 64:
        value |= int(np.int64(data[at] & 127)) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at
    raise ValueError(_MALFORMED)


@kernel
def _field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """A protobuf field's number, and where its contents start and stop. Examples nest only such."""
    tag, at = _varint(data, at, stop)
    length, at = _varint(data, at, stop)
    if tag & 7 != 2 or not 0 <= length <= stop - at:
        raise ValueError(_MALFORMED)
    return tag >> 3, at, at + length


@kernel
def _entry(data: Array, at: int, stop: int, keys: Array, edges: Array) -> tuple[int, int, int]:
    """Which of the keys a map entry has, or else -1, and where its feature starts and stops."""
    found, first, last = -1, 0, 0
    while at < stop:
        number, start, at = _field(data, at, stop)
        if number == 2:
            first, last = start, at
            continue
        for key in range(len(edges) - 1):
            if edges[key + 1] - edges[key] == at - start:
                if np.array_equal(data[start:at], keys[edges[key] : edges[key + 1]]):
                    found = key
    return found, first, last


@long_kernel
def _divide(data: Array, edges: Array, keys: Array, key_edges: Array) -> tuple[Array, Array, Array]:
    count = len(edges) - 1
    features = np.zeros((len(key_edges) - 1, count, 2), np.int64)
    kept, kept_edges = np.empty(len(data) + 6 * count, np.uint8), np.zeros(count + 1, np.int64)
    for record in range(count):
        at, head = edges[record], kept_edges[record]
        size = head + 6
        while at < edges[record + 1]:  # There may be several maps, which count as one.
            _, entry, at = _field(data, at, edges[record + 1])
            while entry < at:
                _, start, stop = _field(data, entry, at)
                key, first, last = _entry(data, start, stop, keys, key_edges)
                if key >= 0:
                    features[key, record, 0], features[key, record, 1] = first, last
                else:
                    kept[size : size + stop - entry] = data[entry:stop]
                    size += stop - entry
                entry = stop
        kept[head] = 1 << 3 | 2  # The map, with its length as a varint of five bytes.
        for i in range(5):
            kept[head + 1 + i] = (size - head - 6) >> 7 * i & 127 | (128 if i < 4 else 0)
        kept_edges[record + 1] = size
    return kept[: kept_edges[-1]], kept_edges, features


@long_kernel
def _values(data: Array, features: Array, kind: int, size: int) -> tuple[Array, Array]:
    cuts, counts = [0 for _ in range(0)], np.zeros(len(features), np.int64)
    for record in range(len(features)):
        before = len(cuts)
        if features[record, 0] == features[record, 1]:
            continue
        number, at, end = _field(data, features[record, 0], features[record, 1])
        if number != kind:
            raise ValueError(_OTHER_SHAPE)
        while at < end:
            _, start, at = _field(data, at, end)
            while start < at or kind == BYTES_LIST:
                stop = at if kind == BYTES_LIST else _after(data, start, at, kind, size)
                cuts.extend((start, stop))
                start = stop
                if kind == BYTES_LIST:
                    break
        counts[record] = (len(cuts) - before) // 2
    return np.array(cuts, np.int64).reshape(-1, 2), counts


@kernel
def _after(data: Array, at: int, stop: int, kind: int, size: int) -> int:
    """Where `size` packed numbers end."""
    if kind == FLOAT_LIST:
        at, size = at + 4 * size, 0
    while size and at < stop:
        size -= data[at] < 128
        at += 1
    if size or at > stop:
        raise ValueError(_OTHER_SHAPE)
    return at


@long_kernel
def varints(data: Array, count: int) -> Array:
    values, at = np.empty(count, np.int64), 0
    for i in range(count):
        values[i], at = _varint(data, at, len(data))
    return values
