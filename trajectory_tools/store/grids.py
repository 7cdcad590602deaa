"""From anchors to a grid of row ids.

A grid has one line for each item. A cell holds a row's id, or `~id` where that row only pads the
item, or ABSENT where there is no row at all.
"""

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.index import AFTER, BEFORE, OLDEST, RowIndex, slot_of
from trajectory_tools.store.native import address, kernel, prefetch

ABSENT = np.iinfo(np.int64).min


def spread(
    index: RowIndex, anchors: Array, behind: int, ahead: int, cross: bool = False, spare: int = 0
) -> Array:
    """The grid of `behind` rows, each anchor, `ahead` rows and `spare` unset columns.

    Where its episode runs out, a line is padded with the row at the edge, unless it may `cross`.
    """
    return _spread(anchors, behind, ahead, cross, spare, index.links, index.counters)


def rows_of(grid: Array) -> Array:
    """The id in each cell, padding or not. Any row stands in for an absent one."""
    return np.where(grid == ABSENT, 0, np.maximum(grid, ~grid))


def longest_episode(index: RowIndex, anchors: Array) -> int:
    """The most rows from an anchor to its episode's end."""
    return _longest_episode(anchors, index.links, index.counters)


@kernel
def _spread(
    anchors: Array, behind: int, ahead: int, cross: bool, spare: int, links: Array, counters: Array
) -> Array:
    """Walks a column at a time, so that the memory reads of all lines overlap."""
    capacity, oldest = len(links), counters[OLDEST]
    origin = oldest - oldest % capacity
    if min(behind, ahead, spare) < 0:
        raise ValueError("a view's reach cannot be negative")
    grid = np.empty((len(anchors), behind + 1 + ahead + spare), np.int64)
    for i in range(len(anchors)):
        grid[i, behind] = anchors[i]
        prefetch(address(links) + 8 * slot_of(anchors[i], origin, capacity))
    for side, direction, steps in ((BEFORE, -1, behind), (AFTER, 1, ahead)):
        for step in range(steps):
            column = behind + direction * step
            for i in range(len(anchors)):
                cell = grid[np.uintp(i), np.uintp(column)]
                if cell >= oldest:
                    link = links[np.uintp(slot_of(cell, origin, capacity)), side]
                    if link > 0 or (cross and link < 0):
                        cell += direction * abs(link)
                        prefetch(address(links) + 8 * slot_of(cell, origin, capacity))
                    else:
                        cell = ~cell
                grid[np.uintp(i), np.uintp(column + direction)] = cell
    return grid


@kernel
def _longest_episode(anchors: Array, links: Array, counters: Array) -> int:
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
