"""For each row of an episode that has ended: the rows after it, and their discounted reward."""

from typing import Any

import numpy as np
import optree

from trajectory_tools.schema.rows import ACTS, ENDS
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.index import BEFORE, OLDEST, WRITTEN, RowIndex, slot_of
from trajectory_tools.store.native import address, inline, kernel, prefetch, reserve, uniform
from trajectory_tools.store.ring import Ring

_PLACE, _REMAINING = 0, 1  # Columns of `places`.
_FULL = -1
_ROWS_AT_ONCE = 1 << 14


class Futures:
    """Lists each episode's rows side by side once it ends, so that any later row is one step away.

    The list has room for twice the rows. When it is full, it is made anew from the rows held.
    """

    def __init__(self, index: RowIndex) -> None:
        self._index = index
        self.order = reserve((2 * index.capacity,), np.int64)
        self.places = reserve((index.capacity, 2), np.uint32)
        self.count = 0  # Of the entries in `order`.
        self.renewals = 0
        self._seen = 0

    def catch_up(self) -> None:
        index = self._index
        while self._seen != index.written:
            seen, self._seen = self._seen, _FULL  # If this is interrupted, it starts anew.
            if seen == _FULL:
                seen, self.count, self.renewals = 0, 0, self.renewals + 1
            arrays = self.order, self.places, index.links, index.entries, index.counters
            self.count = _list_ended(seen, self.count, *arrays)
            if self.count != _FULL:
                self._seen = index.written

    def have_ended(self, ids: Array) -> Array:
        """Whether the episodes of these held rows have."""
        places = self.places[ids % self._index.capacity, _PLACE]
        return (places < self.count) & (self.order[places] == ids)  # type: ignore[no-any-return]

    def with_goals(
        self, grid: Array, anchor: int, share: float, is_final: bool, random: Array
    ) -> tuple[Array, Array]:
        """A grid with one more column, of later rows, and their distance from the anchors.

        Lines that are not among the `share` get the anchor itself.
        """
        arrays = self.order, self.places, self._index.counters
        return _with_goals(grid, anchor, share, is_final, random, *arrays)


class Returns:
    """R = reward + gamma * discount * R of the next row, and 0 on a row with no action."""

    def __init__(self, ring: Ring, futures: Futures, gamma: float) -> None:
        self._ring, self._futures, self._gamma = ring, futures, gamma
        layout = ring.layout
        self._rewards, self._discounts = layout.under("reward"), layout.under("discount")
        self._specs = [layout.specs[field] for field in self._rewards]
        self._edges = np.cumsum([0, *(spec.size for spec in self._specs)]).tolist()
        parts = self._edges[-1]
        if sum(layout.specs[field].size for field in self._discounts) not in (1, parts):
            raise ValueError("returns need one discount a row, or one for each reward")
        is_double = any(spec.dtype == np.float64 for spec in self._specs)
        self._values = reserve(
            (ring.index.capacity, parts), np.float64 if is_double else np.float32
        )
        self._seen = (0, 0)  # The list's renewals, and its entries since.

    def catch_up(self) -> None:
        futures, index = self._futures, self._ring.index
        if self._seen == (futures.renewals, futures.count):
            return
        start = self._seen[1] if self._seen[0] == futures.renewals else 0
        following = np.zeros(self._values.shape[1])
        for stop in range(futures.count, start, -_ROWS_AT_ONCE):
            places = np.arange(max(stop - _ROWS_AT_ONCE, start), stop)
            ids = futures.order[places]
            # An episode is listed again if a boundary row comes after all.
            ids = ids[
                (ids >= index.oldest) & (futures.places[ids % index.capacity, _PLACE] == places)
            ]
            rewards, discounts = self._table(ids, self._rewards), self._table(ids, self._discounts)
            _sum_backwards(
                ids, rewards, discounts, self._gamma, following, self._values, index.entries
            )
        self._seen = futures.renewals, futures.count

    def _table(self, ids: Array, fields: list[int]) -> Array:
        leaves, specs = self._ring.columns.gather(ids, fields), self._ring.layout.specs
        flat = [leaf.reshape(len(ids), specs[field].size) for field, leaf in zip(fields, leaves)]
        return np.concatenate(flat, axis=1, dtype=np.float64)

    def at(self, ids: Array, mask: Array) -> Any:
        """Shaped like the rewards of these rows, and 0 where the mask is false."""
        found = _returns_at(ids.ravel(), mask.ravel(), self._values, self._ring.index.counters)
        if len(self._specs) == 1 and self._ring.layout.spec.reward is self._specs[0]:
            return found.reshape(ids.shape + self._specs[0].shape)
        leaves = (
            found[:, start:stop].reshape(ids.shape + spec.shape)
            for spec, start, stop in zip(self._specs, self._edges, self._edges[1:])
        )
        return optree.tree_structure(self._ring.layout.spec.reward).unflatten(leaves)


@kernel
def _list_ended(
    seen: int,
    count: int,
    order: Array,
    places: Array,
    links: Array,
    entries: Array,
    counters: Array,
) -> int:
    """Returns the number of entries, or that there is no room."""
    capacity, oldest = len(entries), counters[OLDEST]
    origin = oldest - oldest % capacity
    for new in range(max(seen, oldest), counters[WRITTEN]):
        # Only now may the episode before be known to be over.
        before = new + min(links[slot_of(new, origin, capacity), BEFORE], 0)
        for last in (before if oldest <= before < seen else -1, new):
            slot = slot_of(last, origin, capacity)
            if last < 0 or not entries[slot].flags & ENDS:
                continue
            if places[slot, _PLACE] < count and order[places[slot, _PLACE]] == last:
                continue
            row, length = last, 0
            while row >= oldest:
                if count + length == len(order):
                    return _FULL
                order[count + length], length = row, length + 1
                link = links[slot_of(row, origin, capacity), BEFORE]
                row = row - link if link > 0 else -1
            order[count : count + length] = order[count : count + length][::-1].copy()
            for i in range(length):
                slot = slot_of(order[count + i], origin, capacity)
                places[slot, _PLACE], places[slot, _REMAINING] = count + i, length - 1 - i
            count += length
    return count


@inline
def _row(cell: int) -> int:
    return max(cell, ~cell)


@inline
def _nearest_real(grid: Array, line: int, anchor: int) -> int:
    """For an agent that is away at the anchor: its next row in the item, or else its last."""
    found = ABSENT
    for column in range(grid.shape[1]):
        if grid[line, column] >= 0:
            found = grid[line, column]
            if column > anchor:
                break
    return found


@kernel
def _with_goals(
    grid: Array,
    anchor: int,
    share: float,
    is_final: bool,
    random: Array,
    order: Array,
    places: Array,
    counters: Array,
) -> tuple[Array, Array]:
    """Each loop fetches from memory what the next one reads."""
    (count, columns), capacity = grid.shape, len(places)
    origin = counters[OLDEST] - counters[OLDEST] % capacity
    wider, distances = np.empty((count, columns + 1), np.int64), np.zeros(count, np.int64)
    for i in range(count):
        for column in range(columns):
            wider[np.uintp(i), np.uintp(column)] = grid[np.uintp(i), np.uintp(column)]
        prefetch(address(places) + 8 * slot_of(_row(grid[i, anchor]), origin, capacity))
    for i in range(count):
        chance, wider[i, columns] = uniform(random, i), ABSENT
        cell = grid[i, anchor]
        if cell == ABSENT:
            cell = _nearest_real(grid, i, anchor)
        if cell != ABSENT:
            slot = slot_of(_row(cell), origin, capacity)
            remaining = int(np.int64(places[slot, _REMAINING]))
            if chance < share:
                even = 1 + int(chance / share * remaining)
                distances[i] = remaining if is_final else min(even, remaining)
            wider[i, columns] = np.int64(places[slot, _PLACE]) + distances[i]
            prefetch(address(order) + 8 * wider[i, columns])
    for i in range(count):
        if wider[i, columns] != ABSENT:
            wider[i, columns] = order[wider[i, columns]]
    return wider, distances


@kernel
def _sum_backwards(
    ids: Array,
    rewards: Array,
    discounts: Array,
    gamma: float,
    following: Array,
    values: Array,
    entries: Array,
) -> None:
    for i in range(len(ids) - 1, -1, -1):
        slot = ids[i] % len(entries)
        flags = entries[slot].flags
        for part in range(len(following)):
            total = rewards[i, part] if flags & ACTS else 0.0
            factor = gamma * discounts[i, min(part, discounts.shape[1] - 1)]
            if factor and not flags & ENDS:
                total += factor * following[part]
            values[slot, part] = following[part] = total


@kernel
def _returns_at(ids: Array, mask: Array, values: Array, counters: Array) -> Array:
    capacity, parts = values.shape
    origin = counters[OLDEST] - counters[OLDEST] % capacity
    found = np.zeros((len(ids), parts), values.dtype)
    for part in range(parts):
        for i in range(len(ids)):
            if mask[i]:
                found[i, part] = values[np.uintp(slot_of(ids[i], origin, capacity)), part]
    return found
