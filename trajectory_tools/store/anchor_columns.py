"""Which column of `info.ids` holds the anchors, whose priorities an update sets."""

import collections
import dataclasses

import numpy as np

from trajectory_tools.schema.rows import ENDS, TERMINAL
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.index import RowIndex

SLIDING = -1
"""In place of a column: the first, but a window that ends at a time limit has many anchors."""

_MOST_BATCHES = 256
_MOST_IDS = 1 << 17


@dataclasses.dataclass
class _Drawn:
    column: int
    ids: Array
    is_updated: bool = False


class AnchorColumns:
    """The width of the ids nearly always tells which view they came from.

    But `Windows(3)` and `Steps(3)` are as wide as each other, and may even give the same rows. So
    the latest batches are remembered, and an update is matched with the one that it is for.
    """

    def __init__(self, by_width: dict[int, set[int]] | None = None) -> None:
        self.by_width = by_width or {}
        self._latest = collections.deque[_Drawn]()
        self._size = 0

    def note(self, ids: Array, column: int) -> None:
        self.by_width.setdefault(ids.shape[1], set()).add(column)
        self._latest.append(_Drawn(column, ids.copy()))
        self._size += ids.size
        while len(self._latest) > _MOST_BATCHES or (
            len(self._latest) > 8 and self._size > _MOST_IDS
        ):
            self._size -= self._latest.popleft().ids.size

    def find(self, ids: Array) -> int:
        columns = self.by_width.get(ids.shape[1], set())
        if len(columns) == 1:
            return next(iter(columns))
        items = ids[ids[:, 0] >= 0]  # A mixture's other sources have the id -1.
        if ids.shape[1] == 1 or not len(items):
            return 0
        batches = [
            drawn
            for drawn in self._latest
            if drawn.ids.shape[1] == ids.shape[1] and items[0, 0] in drawn.ids[:, 0]
        ]
        matches = [drawn for drawn in batches if np.array_equal(drawn.ids, items)]
        if not matches:
            lines = _lines(items)
            supersets = [drawn for drawn in batches if lines <= _lines(drawn.ids)]
            matches = [drawn for drawn in supersets if len(drawn.ids) == len(items)] or supersets
        matches = [drawn for drawn in matches if not drawn.is_updated] or matches
        columns = {drawn.column for drawn in matches}
        if len(columns) != 1:
            raise ValueError(
                f"cannot tell which view these ids of width {ids.shape[1]} came from, and so which "
                "of their rows has the priority. Pass it, as in view=tt.Windows(4)."
            )
        for drawn in matches:
            drawn.is_updated |= len(drawn.ids) == len(items)
        return columns.pop()


def anchors_in(ids: Array, priorities: Array, column: int, index: RowIndex) -> tuple[Array, Array]:
    """The rows that get a priority, and theirs. Every action of a slid window anchors it."""
    if column != SLIDING:
        return ids[:, column], priorities
    lasts = ids[:, -1]
    has_slid = (index.at(lasts)["flags"] & (ENDS | TERMINAL) == ENDS) & (lasts >= index.oldest)
    if not has_slid.any():
        return ids[:, 0], priorities
    others = ids[has_slid, 1:-1]
    repeated = priorities[has_slid].repeat(others.shape[1])
    return np.append(ids[:, 0], others), np.append(priorities, repeated)


def _lines(ids: Array) -> set[tuple[int, ...]]:
    return set(map(tuple, ids.tolist()))
