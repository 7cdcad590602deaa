"""Fills in the picks of an encoded column, decoding each row once."""

import functools

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.columns import EncodedColumn
from trajectory_tools.store.helper import on_all_cores
from trajectory_tools.store.native import kernel
from trajectory_tools.store.targets import Targets, copy_each

_PIECE_BYTES = 2 << 20


def decode_picks(column: EncodedColumn, picks: Array, grid: Array, memory: Array) -> None:
    """Decodes each row into the first cell that holds it, and copies it to the others.

    Each pick is its first column in the grid, its width, the lowest cell that it does not fill with
    zeros, and its start in `memory`.
    """
    size = column.spec.nbytes
    ids, starts, copies, origins = _distinct(picks, grid, size)
    column.decode(ids, Targets(column.spec, memory, starts))
    if len(copies) * size <= _PIECE_BYTES:
        copy_each(memory, copies, memory, origins, size)
        return
    most = max(_PIECE_BYTES // size, 1)
    pieces = [slice(start, start + most) for start in range(0, len(copies), most)]
    on_all_cores(
        functools.partial(copy_each, memory, copies[piece], memory, origins[piece], size)
        for piece in pieces
    )


@kernel
def _distinct(picks: Array, grid: Array, size: int) -> tuple[Array, Array, Array, Array]:
    """The rows in ascending order and where each goes; then the other cells and their origins."""
    count = len(grid) * picks[:, 1].sum()
    rows, places, at = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for pick in range(len(picks)):
        column, width, lowest, start = picks[pick]
        for item in range(len(grid)):
            for j in range(width):
                cell = grid[item, column + j]
                rows[at] = max(cell, ~cell) if cell >= lowest else -1
                places[at] = start + (item * width + j) * size
                at += 1
    ids, starts = np.empty(count, np.int64), np.empty(count, np.int64)
    copies, origins = np.empty(count, np.int64), np.empty(count, np.int64)
    distinct, copied, row, origin = 0, 0, -1, -1
    for at in np.argsort(rows, kind="mergesort"):
        if rows[at] == row:
            copies[copied], origins[copied] = places[at], origin
            copied += 1
        else:
            row, origin = rows[at], places[at]
            ids[distinct], starts[distinct] = row, origin
            distinct += 1
    return ids[:distinct], starts[:distinct], copies[:copied], origins[:copied]
