"""Finds the values in `tf.train.Example` bytes by walking their lengths.

TensorFlow's parser needs a copy of each record, copies every frame again, and cannot say where one
lay.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import encoded
from trajectory_tools.store.native import address, byte_at, copy, inline, long_kernel

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # Their field numbers in a `Feature`.
_LONE_FLOAT, _LONE_INT64 = 1 << 3 | 5, 1 << 3  # The tags of numbers that are not packed.
_MALFORMED = "a record is not a tf.train.Example"
_OTHER_SHAPE = "its values are not of that type and shape"


class Divided(NamedTuple):
    """Consecutive records, and where some of their features are."""

    data: Array  # The bytes of all the payloads.
    features: Array  # [names, records, 2]: where each feature starts and stops in `data`.
    shifts: Array  # From a place in `data` to the same in the file, for each record.

    def values(self, name: int, kind: int, size: int, container: int) -> tuple[Array, Array]:
        """One feature's values as an `ENCODED` leaf, and how many each record has.

        A value is one entry of a list of bytes, or `size` numbers.
        """
        spans, counts = _values(self.data, self.features[name], kind, size)
        offsets = spans[:, 0] + np.repeat(self.shifts, counts)
        return encoded.located(container, offsets, self._copies(spans)), counts

    def strings(self, name: int) -> tuple[list[bytes], Array]:
        """The entries of one feature's lists of bytes, and how many each record has."""
        spans, counts = _values(self.data, self.features[name], BYTES_LIST, 1)
        return self._copies(spans), counts

    def _copies(self, spans: Array) -> list[bytes]:
        data = self.data.data
        return [data[start:stop].tobytes() for start, stop in zip(*spans.T.tolist())]


class Keys(NamedTuple):
    """The names of features, for the compiled loops."""

    letters: Array
    edges: Array

    @classmethod
    def of(cls, names: Sequence[str]) -> "Keys":
        keys = [name.encode() for name in names]
        return cls(np.frombuffer(b"".join(keys), np.uint8), np.cumsum([0, *map(len, keys)]))


NUMBERS = np.dtype([(part, np.int64) for part in ("name", "kind", "nbytes", "offset")])
"""A feature of `nbytes` in each record, and where in some memory its column is to start."""


def locate(payloads: Payloads, keys: Keys) -> Divided:
    features = _locate(payloads.data, payloads.starts, payloads.ends, *keys)
    return Divided(payloads.data, features, np.full(payloads.size, payloads.position))


# The helpers take the address of the data. Counting references to an array would take most of
# their time.


@inline
def _varint(data: int, at: int, stop: int) -> tuple[int, int]:
    """Its value, and where it ends. That is past `stop` if it is malformed."""
    value, shift = 0, 0
    while at < stop and shift < 64:
        byte = byte_at(data + at)
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, stop + 1


@inline
def _field(data: int, at: int, stop: int) -> tuple[int, int, int]:
    """A protobuf field's number, and where its contents start and stop. Examples nest only such."""
    if at + 2 <= stop and (byte_at(data + at) | byte_at(data + at + 1)) < 128:
        tag, length, at = byte_at(data + at), byte_at(data + at + 1), at + 2
    else:
        tag, at = _varint(data, at, stop)
        length, at = _varint(data, at, stop)
    if tag & 7 != 2 or not 0 <= length <= stop - at:
        raise ValueError(_MALFORMED)
    return tag >> 3, at, at + length


@inline
def _entry(data: int, at: int, stop: int) -> tuple[int, int, int, int]:
    """Where a map entry's key starts, its length, and where its feature starts and stops."""
    key, length, first, last = 0, 0, 0, 0
    while at < stop:
        number, start, at = _field(data, at, stop)
        if number == 1:
            key, length = start, at - start
        elif number == 2:
            first, last = start, at
    return key, length, first, last


@inline
def _list_entry(data: int, at: int, stop: int, kind: int) -> tuple[int, int]:
    """Where a string, a lone number or packed numbers start and stop."""
    if kind == FLOAT_LIST and byte_at(data + at) == _LONE_FLOAT:
        return at + 1, at + 5
    if kind == INT64_LIST and byte_at(data + at) == _LONE_INT64:
        return at + 1, _varint(data, at + 1, stop)[1]
    return _field(data, at, stop)[1:]


@inline
def _are_same(one: int, other: int, length: int) -> bool:
    at = 0
    while at < length and byte_at(one + at) == byte_at(other + at):
        at += 1
    return at == length


@long_kernel
def _locate(payloads: Array, starts: Array, ends: Array, letters: Array, edges: Array) -> Array:
    data, keys, count = address(payloads), address(letters), len(edges) - 1
    features = np.zeros((count, len(starts), 2), np.int64)
    followers = np.arange(1, count + 1) % count  # Of each name, last time. Writers keep an order.
    for record in range(len(starts) if count else 0):
        at, before = starts[record], count - 1
        while at < ends[record]:  # There may be several maps, which count as one.
            number, entry, at = _field(data, at, ends[record])
            while number == 1 and entry < at:
                _, start, entry = _field(data, entry, at)
                key, length, first, last = _entry(data, start, entry)
                name = followers[before]
                for _ in range(count):
                    is_as_long = edges[name + 1] - edges[name] == length
                    if is_as_long and _are_same(data + key, keys + edges[name], length):
                        features[name, record, 0], features[name, record, 1] = first, last
                        followers[before], before = name, name
                        break
                    name = name + 1 if name + 1 < count else 0
    return features


@long_kernel
def copy_numbers(payloads: Array, features: Array, wanted: Array, memory: Array) -> int:
    """Fills the columns of the `NUMBERS` that are wanted. Returns the first misfit, or else -1."""
    data, columns, integers = address(payloads), address(memory), memory.view(np.int64)
    for record in range(features.shape[1]):
        for column in range(len(wanted)):
            name, kind, nbytes = wanted[column].name, wanted[column].kind, wanted[column].nbytes
            to = wanted[column].offset + record * nbytes
            at, end, full = features[name, record, 0], features[name, record, 1], to + nbytes
            if at == end:
                return column
            number, at, end = _field(data, at, end)
            while number == kind and at < end:
                start, at = _list_entry(data, at, end, kind)
                if at > end or (kind == BYTES_LIST and at - start != nbytes):
                    return column
                if kind == INT64_LIST:
                    while start < at and to < full:
                        integers[np.uintp(to >> 3)], start = _varint(data, start, at)
                        to += 8
                elif at - start <= full - to:
                    copy(columns + to, data + start, at - start)
                    to, start = to + at - start, at
                if start != at:
                    return column
            if to != full:
                return column
    return -1


@long_kernel
def joined(payloads: Array, features: Array, kind: int, nbytes: int) -> tuple[Array, Array]:
    """The bytes of one feature's values in all records, and how many of them each record has.

    Integers take eight bytes each, and every entry of a list of bytes must have `nbytes`.
    """
    most = (features[:, 1] - features[:, 0]).sum() * (8 if kind == INT64_LIST else 1)
    integers, sizes = np.empty(most // 8 + 1, np.int64), np.zeros(len(features), np.int64)
    data, to = address(payloads), 0
    for record in range(len(features)):
        at, end, first = features[record, 0], features[record, 1], to
        if at == end:
            continue
        number, at, end = _field(data, at, end)
        if number != kind:
            raise ValueError(_OTHER_SHAPE)
        while at < end:
            start, at = _list_entry(data, at, end, kind)
            if at > end or (kind == BYTES_LIST and at - start != nbytes):
                raise ValueError(_OTHER_SHAPE)
            if kind == INT64_LIST:
                while start < at:
                    integers[np.uintp(to >> 3)], start = _varint(data, start, at)
                    to += 8
            else:
                copy(address(integers) + to, data + start, at - start)
                to, start = to + at - start, at
            if start != at:
                raise ValueError(_MALFORMED)
        sizes[record] = to - first
    return integers.view(np.uint8)[:to], sizes


@long_kernel
def _values(payloads: Array, features: Array, kind: int, size: int) -> tuple[Array, Array]:
    data = address(payloads)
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


@inline
def _after(data: int, at: int, stop: int, kind: int, size: int) -> int:
    """Where `size` packed numbers end."""
    if kind == FLOAT_LIST:
        at, size = at + 4 * size, 0
    while size and at < stop:
        size -= byte_at(data + at) < 128
        at += 1
    if size or at > stop:
        raise ValueError(_OTHER_SHAPE)
    return at


@long_kernel
def varints(data: Array, count: int) -> Array:
    values, at = np.empty(count, np.int64), 0
    for i in range(count):
        values[i], at = _varint(address(data), at, len(data))
    if at > len(data):
        raise ValueError(_MALFORMED)
    return values
