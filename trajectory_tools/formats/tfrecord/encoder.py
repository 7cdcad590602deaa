"""Rows to `tf.train.Example` bytes, a block at a time.

Within a block every record has the same length, because each column of integers is padded to the
width of its largest varint, which protobuf allows. So a block is a byte template filled by column.
"""

import numpy as np
import tensorflow as tf

from trajectory_tools.formats.tfrecord import sidecar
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


def encode(block: Block, positions: Array) -> list[bytes]:
    flags, tails = block.row_info["flags"] & WRITERS_FLAGS, {}
    for row in np.flatnonzero(rule.opens_episode(block.row_info)) if block.metadata else ():
        if values := block.metadata.get(int(block.row_info["episode"][row])):
            flags[row] |= HAS_METADATA
            tails[row] = _strings({METADATA_KEY: (metadata.to_json(values).encode(),)})
    payloads = _payloads(block, positions, flags)
    for row, tail in tails.items():
        payloads[row] += tail
    return payloads


def _payloads(block: Block, positions: Array, flags: Array) -> list[bytes]:
    count, row_info = block.size, block.row_info
    told = [row_info[name] for name in ("episode", "step", "peers")]
    columns = [_varints(x[:, None]) for x in (np.full(count, VERSION), positions, *told, flags)]
    entries = _entry(ROW_INFO_KEY, _message(3, _message(1, list(columns))))
    texts = {}
    for name, spec, leaf in zip(block.layout.names, block.layout.specs, block.leaves):
        if spec.is_text:
            texts[name] = leaf.reshape(count, spec.size)
        elif stored := sidecar.portable(spec):
            values = np.ascontiguousarray(leaf).reshape(count, spec.size).view(stored.dtype)
            entries += _entry(name, _feature(values))
    pieces = _message(1, entries)
    table, at = np.empty((count, _width(pieces)), np.uint8), 0
    for piece in pieces:
        width = _width([piece])
        table[:, at : at + width] = (
            np.frombuffer(piece, "u1") if isinstance(piece, bytes) else piece
        )
        at += width
    payloads: list[bytes] = table.view(f"V{at}").ravel().tolist()
    if not texts:
        return payloads
    # Protobuf merges messages that follow each other, so strings go in a second Example.
    rows = list(zip(*(map(tuple, leaf.tolist()) for leaf in texts.values())))
    tails = {row: _strings(dict(zip(texts, row))) for row in set(rows)}
    return [payload + tails[row] for payload, row in zip(payloads, rows)]


def _strings(texts: dict[str, tuple[bytes, ...]]) -> bytes:
    example = tf.train.Example()
    for name, values in texts.items():
        example.features.feature[name].bytes_list.value.extend(values)
    return bytes(example.SerializeToString(deterministic=True))


def _feature(values: Array) -> _Pieces:
    if values.dtype == np.int64:
        return _message(3, _message(1, [_varints(values)]))
    return _message(2 if values.dtype == np.float32 else 1, _message(1, [values.view(np.uint8)]))


def _entry(name: str, feature: _Pieces) -> _Pieces:
    return _message(1, _message(1, [name.encode()]) + _message(2, feature))


def _width(pieces: _Pieces) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.shape[1] for piece in pieces)


def _message(number: int, pieces: _Pieces) -> _Pieces:
    """A length-delimited protobuf field."""
    head, length = [number << 3 | 2], _width(pieces)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    if isinstance(pieces[0], bytes):
        return [bytes([*head, length]) + pieces[0], *pieces[1:]]
    return [bytes([*head, length]), *pieces]


def _varints(values: Array) -> Array:
    unsigned = values.astype(np.int64, copy=False).view(np.uint64)
    width = max(-(-int(unsigned.max()).bit_length() // 7), 1)
    digits = np.empty((*unsigned.shape, width), np.uint8)
    for i in range(width):
        digits[..., i] = unsigned >> np.uint64(7 * i)
    digits[..., :-1] |= 128
    digits[..., -1] &= 127
    return digits.reshape(len(values), -1)
