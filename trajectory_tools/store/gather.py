"""From anchors to a grid of row ids, and from that grid to arrays.

A grid has one line for each item. A cell holds a row's id, or `~id` where that row only pads the
item, or ABSENT where there is no row at all.
"""

import dataclasses
from typing import Any

import numpy as np
import optree

from trajectory_tools.schema.rows import ACTS, ENDS
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.helper import meanwhile
from trajectory_tools.store.native import (
    address,
    copy,
    kernel,
    long_kernel,
    memzero,
    prefetch,
    recycled,
)
from trajectory_tools.store.ring import AFTER, BEFORE, OLDEST, TERMINAL, Ring, slot_of

ABSENT = np.iinfo(np.int64).min

# What a pick takes from each cell.
REPEAT = 0  # The field, also on padding.
BLANK = 1  # The field, but zeros on padding.
ZEROS = 2
IDS = 3  # The row's id; -1 if absent.
MASK = 4  # Whether the cell is a real row.

_ALIGNMENT = 64  # TensorFlow takes arrays on this boundary without a copy.
_SHARED_BYTES = 2 << 20  # From here on, a second thread earns its keep.
_TILE = 64  # Cells fetched from memory ahead of their copy.
_OWN_SPECS = {IDS: Spec((), np.dtype(np.int64)), MASK: Spec((), np.dtype(bool))}


@dataclasses.dataclass(frozen=True)
class Pick:
    """One output: a field of the rows in `width` columns. With no width it has no time axis."""

    field: int
    column: int
    width: int | None
    mode: int = REPEAT


class Plan:
    """Gathers a nest of picks for `count` items, into one allocation."""

    def __init__(self, ring: Ring, picks: Any, count: int) -> None:
        leaves: list[Pick]
        leaves, self._tree = optree.tree_flatten(picks)
        self._arrays, self._texts, table, self._size = [], [], [], 0
        for i, pick in enumerate(leaves):
            spec = _OWN_SPECS.get(pick.mode) or ring.layout.specs[pick.field]
            outer = (count,) if pick.width is None else (count, pick.width)
            mode, width = pick.mode, pick.width or 1
            if (
                spec.is_text
            ):  # Strings live beside the ring: gather ids now, and look them up after.
                self._texts.append((i, pick))
                spec, mode = _OWN_SPECS[IDS], IDS
            self._arrays.append((outer + spec.shape, spec.dtype, self._size))
            offset = ring.offsets[pick.field]
            table.append((offset, spec.nbytes, pick.column, width, mode, self._size))
            self._size += -(-count * width * spec.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._table = np.array(table, np.int64)
        self._lines = _cache_lines(self._table)

    def run(self, ring: Ring, grid: Array) -> Any:
        size = self._size + _ALIGNMENT
        raw = np.empty(size, np.uint8) if size < _SHARED_BYTES else recycled(size)
        shared, count = (grid, self._table, self._lines, ring.data, ring.counters, raw), len(grid)
        if self._size < _SHARED_BYTES:
            start = _gather(0, count, *shared)
        else:
            second_half = meanwhile(_gather, count // 2, count, *shared)
            start = _gather(0, count // 2, *shared)
            second_half()
        ring.check_after_reading()
        leaves = [np.ndarray(shape, dtype, raw, start + at) for shape, dtype, at in self._arrays]
        for i, pick in self._texts:
            ids = leaves[i]
            cells = grid[:, pick.column : pick.column + (pick.width or 1)].reshape(ids.shape)
            leaves[i] = ring.texts[pick.field][ids % ring.capacity]
            leaves[i][(cells < 0) if pick.mode == BLANK else (ids < 0)] = b""
        return self._tree.unflatten(leaves)


def _cache_lines(table: Array) -> Array:
    """Offsets in a row that touch each cache line of the small fields, and the start of others."""
    lines: list[int] = []
    for offset, size in sorted({(o, s) for o, s, _, _, mode, _ in table.tolist() if mode <= BLANK}):
        if size:
            lines += [*range(offset, offset + min(size, 256), 64), offset + min(size, 256) - 1]
    # An offset between two neighbours at most a line apart adds no line of its own.
    kept = lines[:1]
    for line, following in zip(lines[1:], [*lines[2:], 1 << 62]):
        if following - kept[-1] > 64:
            kept.append(line)
    return np.array(kept, np.int64)


@long_kernel
def _gather(
    begin: int, count: int,
    grid: Array, table: Array, lines: Array, data: Array, counters: Array, raw: Array,
) -> int:  # fmt: skip
    """Fills in the items from `begin` up to `count`. Returns where in `raw` the outputs start."""
    capacity, row_bytes = data.shape
    origin = counters[OLDEST] - counters[OLDEST] % capacity
    start = -address(raw) % _ALIGNMENT
    words = raw[start : start + len(raw) - _ALIGNMENT].view(np.int64)
    columns = grid.shape[1]
    tile = max(_TILE // max(columns, 1), 1)
    cells = grid.reshape(-1)
    sources = np.empty(count * columns, np.int64)
    ready = begin * columns
    for first in range(begin, count, tile):
        stop = min(first + tile, count)
        while ready < min(stop + tile, count) * columns:
            cell = cells[ready]
            sources[ready] = 0
            if cell != ABSENT:
                slot = slot_of(max(cell, ~cell), origin, capacity)
                sources[ready] = address(data) + slot * row_bytes
                for line in range(len(lines)):
                    prefetch(sources[ready] + lines[line])
            ready += 1
        for pick in range(len(table)):
            offset, size, column = table[pick, 0], table[pick, 1], table[pick, 2]
            width, mode = table[pick, 3], table[pick, 4]
            at = start + table[pick, 5] + first * width * size
            target = address(raw) + at
            if mode == ZEROS:
                memzero(target, (stop - first) * width * size)
                continue
            lowest = 0 if mode == BLANK else ABSENT + 1
            for item in range(first, stop):
                base = np.uintp(item * columns + column)
                if mode == MASK:
                    for j in range(width):
                        raw[np.uintp(at + j)] = cells[base + np.uintp(j)] >= 0
                    at += width
                elif mode == IDS:
                    for j in range(width):
                        cell = cells[base + np.uintp(j)]
                        words[np.uintp((at - start >> 3) + j)] = (
                            -1 if cell == ABSENT else max(cell, ~cell)
                        )
                    at += 8 * width
                else:
                    for j in range(width):
                        if cells[base + np.uintp(j)] >= lowest:
                            copy(target, sources[base + np.uintp(j)] + offset, size)
                        else:
                            memzero(target, size)
                        target += size
    return start


@kernel
def spread(
    anchors: Array, behind: int, ahead: int, spare: int, cross: bool, links: Array, counters: Array
) -> Array:
    """The grid of `behind` rows, each anchor, `ahead` rows and `spare` unset columns.

    Where its episode runs out, a line is padded with the row at the edge. The walk goes a column
    at a time, so that the memory reads of all lines overlap.
    """
    capacity = len(links)
    origin = counters[OLDEST] - counters[OLDEST] % capacity
    grid = np.empty((len(anchors), behind + 1 + ahead + spare), np.int64)
    for i in range(len(anchors)):
        grid[i, behind] = anchors[i]
        prefetch(address(links) + 8 * slot_of(anchors[i], origin, capacity))
    for side, direction, steps in ((BEFORE, -1, behind), (AFTER, 1, ahead)):
        for step in range(steps):
            column = behind + direction * step
            for i in range(len(anchors)):
                cell = grid[np.uintp(i), np.uintp(column)]
                if cell >= 0:
                    link = links[np.uintp(slot_of(cell, origin, capacity)), side]
                    if link > 0 or (cross and link < 0):
                        cell += direction * abs(link)
                        prefetch(address(links) + 8 * slot_of(cell, origin, capacity))
                    else:
                        cell = ~cell
                grid[np.uintp(i), np.uintp(column + direction)] = cell
    return grid


@kernel
def longest_episode(anchors: Array, links: Array, counters: Array) -> int:
    capacity = len(links)
    origin = counters[OLDEST] - counters[OLDEST] % capacity
    longest = 1
    for row in anchors:
        length = 1
        while links[slot_of(row, origin, capacity), AFTER] > 0:
            row += links[slot_of(row, origin, capacity), AFTER]
            length += 1
        longest = max(longest, length)
    return longest


@kernel
def add_next_history(grid: Array, history: int, steps: int, book: Array) -> None:
    """Finishes a grid of transitions: `history` columns, `steps` more, and `history` spare ones.

    The spare columns get the history of the furthest row reached. That row's own action is not
    part of the transition, so it becomes padding, unless the episode terminates on it.
    """
    for i in range(len(grid)):
        reached = history - 1
        while reached < history - 1 + steps and grid[i, reached + 1] >= 0:
            reached += 1
        for j in range(history):
            grid[i, history + steps + j] = grid[i, reached - history + 1 + j]
        if reached < history - 1 + steps:
            final = ACTS | ENDS | TERMINAL
            if book[grid[i, reached] % len(book)].flags & final != final:
                grid[i, reached] = ~grid[i, reached]
