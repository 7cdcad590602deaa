"""Rows to `tf.train.Example` bytes, a block at a time.

Within a block every record has the same length, because each column of integers is padded to the
width of its largest varint, which protobuf allows. So a block is a byte template filled by column.
"""

import functools
from typing import NamedTuple

import numpy as np

from trajectory_tools.formats.tfrecord import records, sidecar
from trajectory_tools.schema import metadata
from trajectory_tools.schema.rows import HAS_METADATA, WRITERS_FLAGS, Block
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import rule

VERSION = 1
NEWER = f"the file's format is newer than version {VERSION}. Upgrade trajectory-tools."
ROW_INFO_KEY = "_trajectory_tools"
COLUMNS = ("version", "position", "episode", "step", "peers", "flags")
"""Of that int64 feature of every row. `position` counts the rows before it in its stream."""

METADATA_KEY = "_trajectory_tools_metadata"
"""A bytes feature on the first row of an episode that has metadata."""

_Pieces = list[bytes | Array]  # Constant bytes, and uint8 columns [rows, width].


class Encoded(NamedTuple):
    data: Array  # The bytes of framed records.
    edges: Array  # Where each starts, and where the last ends.

    def take(self, start: int, stop: int) -> "Encoded":
        return self._replace(edges=self.edges[start : stop + 1])

    @property
    def contents(self) -> memoryview:
        return self.data[self.edges[0] : self.edges[-1]].data


def encode(block: Block, positions: Array) -> Encoded:
    flags, tails = block.row_info["flags"] & WRITERS_FLAGS, {}
    for row in np.flatnonzero(rule.opens_episode(block.row_info)) if block.metadata else ():
        if values := block.metadata.get(int(block.row_info["episode"][row])):
            flags[row] |= HAS_METADATA
            tails[row] = _strings({METADATA_KEY: (metadata.to_json(values).encode(),)})
    table = _table(block, positions, flags)
    if not tails and not block.layout.text_fields:
        records.frame_in_place(table)
        return Encoded(table.ravel(), np.arange(block.size + 1) * table.shape[1])
    numbers = table[:, records.HEADER_BYTES : -4]
    payloads: list[bytes] = numbers.view(f"V{numbers.shape[1]}")[:, 0].tolist()
    # Protobuf merges messages that follow each other, so strings go in a second Example.
    if block.layout.text_fields:
        payloads = list(map(bytes.__add__, payloads, _texts(block)))
    for row, tail in tails.items():
        payloads[row] += tail
    sizes = np.fromiter(map(len, payloads), np.int64, block.size) + records.FRAME_BYTES
    return Encoded(np.frombuffer(records.frame(payloads), np.uint8), np.append(0, sizes.cumsum()))


def _table(block: Block, positions: Array, flags: Array) -> Array:
    """A line of bytes for each row: an Example of its numbers, and room for its frame."""
    count, row_info = block.size, block.row_info
    told = [row_info[name] for name in ("episode", "step", "peers")]
    columns = [_varints(x[:, None]) for x in (np.full(count, VERSION), positions, *told, flags)]
    entries = _entry(ROW_INFO_KEY, _message(3, _message(1, list(columns))))
    for name, spec, leaf in zip(block.layout.names, block.layout.specs, block.leaves):
        if stored := sidecar.portable(spec):
            values = leaf.reshape(count, spec.size)
            if values.strides[1] != values.itemsize:
                values = values.copy()
            entries += _entry(name, _feature(values.view(stored.dtype)))
    pieces, at = _message(1, entries), records.HEADER_BYTES
    line = _width(pieces) + records.FRAME_BYTES
    table = records.chunk_memory(count * line).reshape(count, line)
    for piece in pieces:
        width = _width([piece])
        table[:, at : at + width] = (
            np.frombuffer(piece, "u1") if isinstance(piece, bytes) else piece
        )
        at += width
    return table


def _texts(block: Block) -> list[bytes]:
    """An Example of each row's strings."""
    layout = block.layout
    names = [layout.names[field] for field in layout.text_fields]
    columns = [
        map(tuple, block.leaves[field].reshape(block.size, layout.specs[field].size).tolist())
        for field in layout.text_fields
    ]
    rows = list(zip(*columns))
    examples = {row: _strings(dict(zip(names, row))) for row in set(rows)}
    return list(map(examples.__getitem__, rows))


def _strings(texts: dict[str, tuple[bytes, ...]]) -> bytes:
    entries = []
    for name, values in texts.items():
        listed = b"".join([_field(1, value) for value in values])
        entries.append(_field(1, _field(1, name.encode()) + _field(2, _field(1, listed))))
    return _field(1, b"".join(entries))


def _feature(values: Array) -> _Pieces:
    if values.dtype == np.int64:
        return _message(3, _message(1, [_varints(values)]))
    return _message(2 if values.dtype == np.float32 else 1, _message(1, [values.view(np.uint8)]))


def _entry(name: str, feature: _Pieces) -> _Pieces:
    return _message(1, _message(1, [name.encode()]) + _message(2, feature))


def _width(pieces: _Pieces) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.shape[1] for piece in pieces)


def _message(number: int, pieces: _Pieces) -> _Pieces:
    head = field_head(number, _width(pieces))
    if isinstance(pieces[0], bytes):
        return [head + pieces[0], *pieces[1:]]
    return [head, *pieces]


def _field(number: int, contents: bytes) -> bytes:
    return field_head(number, len(contents)) + contents


@functools.lru_cache(maxsize=4096)
def field_head(number: int, length: int) -> bytes:
    """What a length-delimited protobuf field starts with."""
    head = [number << 3 | 2]
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def _varints(values: Array) -> Array:
    unsigned = values.astype(np.int64, copy=False).view(np.uint64)
    width = max(-(-int(unsigned.max()).bit_length() // 7), 1)
    digits = np.empty((*unsigned.shape, width), np.uint8)
    for i in range(width):
        digits[..., i] = unsigned >> np.uint64(7 * i)
    digits[..., :-1] |= 128
    digits[..., -1] &= 127
    return digits.reshape(len(values), -1)
