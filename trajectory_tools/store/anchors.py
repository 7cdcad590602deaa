"""Which rows anchor a valid item of a view, kept up to date as the ring turns."""

from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.arguments import MOST_STEPS
from trajectory_tools.schema.rows import ACTS, ENDS, HEADLESS, STARTS, TERMINAL
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import filters, sumtree
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.index import (
    AFTER,
    BEFORE,
    NONE,
    OLDEST,
    ORPHANED,
    WRITTEN,
    RowIndex,
    slot_of,
)
from trajectory_tools.store.native import address, inline, kernel, prefetch, reserve, uniform
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.sumtree import SumTree

# How an item may meet the end of its episode before it has its `ahead` rows. No pick's mode has
# these values, so that one cannot be taken for the other.
SHORTEN = 10  # At any end, if there is a next observation or none is needed.
PAD = 11  # Only at a termination.
WHOLE = 12  # It must: the item is the episode.
EDGE = 14  # At any end.
CROSS = 13  # It goes on into the stream's next episode.

_SPARSE = 64  # With fewer anchors than one row in this many, trial and error is too slow.


class Reach(NamedTuple):
    """An item needs `behind` rows before its anchor, or the episode's start, and `ahead` after."""

    behind: int
    ahead: int
    at_end: int
    stride: int = 1  # Only every so many rows of an episode, or with CROSS of a stream, anchor.
    waits_for_end: bool = False  # Whether only an episode that has ended has items.


class Anchors:
    """The valid anchors of one reach. With priorities, or if they are few, a tree counts them."""

    def __init__(
        self, index: RowIndex, reach: Reach, episodes: EpisodeFilter, priorities: Priorities | None
    ) -> None:
        self._index, self._priorities = index, priorities
        self._settings = (*reach, *episodes.arguments())
        self.valid = reserve((sumtree.padded(index.capacity),), np.uint8)
        self._reach = reach
        self._phases = reserve((index.capacity if reach.stride > 1 else 0,), np.int32)
        self.count = 0
        self._tally = np.zeros(1, np.int64)
        self._tree: SumTree | None = None
        self._rows_seen = self._updates_seen = 0

    def catch_up(self) -> None:
        """Takes in the rows and priorities that are new since the last call."""
        index, priorities = self._index, self._priorities
        has_updates = priorities is not None and priorities.updates != self._updates_seen
        if self._rows_seen == index.written and not has_updates:
            return
        tree, self._tree = self._tree, None  # If this is interrupted, the tree is built anew.
        if self._rows_seen != index.written:
            if self._reach.stride > 1:
                arrays = self._phases, index.links, index.entries, index.counters
                _count_phases(self._rows_seen, self._reach.stride, self._reach.at_end, *arrays)
            changed = _judge(
                self._rows_seen,
                *self._settings,
                tree is not None,
                self._phases,
                self.valid,
                self._tally,
                index.links,
                index.entries,
                index.lanes,
                index.counters,
            )
            self.count, self._rows_seen = self._tally.item(), index.written
            if tree is not None:
                tree.repair(changed)
        if priorities is not None and has_updates:
            updated = priorities.slots_updated_since(self._updates_seen)
            if tree is None or updated is None:
                tree = None
            else:
                tree.repair(updated)
            self._updates_seen = priorities.updates
        self._tree = tree

    def tree(self) -> SumTree:
        """Over the anchors' priorities, or else over a weight of 1 for each."""
        if self._tree is None:
            index = self._index
            weights = self.valid if self._priorities is None else self._priorities.values
            tree = SumTree(weights, self.valid)
            for span in index.spans(index.oldest, index.written):
                first = span.start - span.start % sumtree.FAN
                tree.repair(np.arange(first, span.stop, sumtree.FAN))
            self._tree = tree
        return self._tree

    def ids(self) -> Array:
        """Every anchor, oldest first."""
        parts, start = [np.empty(0, np.int64)], self._index.oldest
        for span in self._index.spans(start, self._index.written):
            parts.append(start + np.flatnonzero(self.valid[span]))
            start += span.stop - span.start
        return np.concatenate(parts)

    def draw_evenly(self, count: int, random: Array) -> Array:
        index = self._index
        if self.count * _SPARSE >= len(index):
            return _draw_by_trial(count, random, self.valid, index.capacity, index.counters)
        ages: Array = (self.tree().draw(count, random) - index.oldest) % index.capacity
        return index.oldest + ages


@kernel
def _draw_by_trial(
    count: int, random: Array, valid: Array, capacity: int, counters: Array
) -> Array:
    oldest, size = counters[OLDEST], counters[WRITTEN] - counters[OLDEST]
    origin = oldest - oldest % capacity
    ids = np.empty(count, np.int64)
    for i in range(count):
        ids[i] = oldest + int(uniform(random, i) * size)
        prefetch(address(valid) + slot_of(ids[i], origin, capacity))
    for i in range(count):
        while not valid[slot_of(ids[i], origin, capacity)]:
            ids[i] = oldest + int(uniform(random, i) * size)
    return ids


@inline
def _is_anchor(
    flags: int, has_history: bool, after: int, last: int, ahead: int, at_end: int
) -> bool:
    """`after` rows follow this one, up to a row that has the flags `last`."""
    if at_end == CROSS:
        return after >= ahead
    if at_end == WHOLE:
        return bool(flags & STARTS and last & ENDS)
    if not flags & ACTS or not has_history:
        return False
    if after >= ahead:
        return True
    if not last & ENDS:
        return False
    return at_end == EDGE or bool(last & TERMINAL) or (at_end == SHORTEN and after > 0)


@inline
def _link_on(links: Array, slot: int, side: int, at_end: int) -> int:
    """The distance to the neighbour that an item may include, or 0."""
    link = int(links[slot, side])
    return abs(link) if at_end == CROSS else max(link, 0)


@kernel
def _count_phases(
    seen: int,
    stride: int,
    at_end: int,
    phases: Array,
    links: Array,
    entries: Array,
    counters: Array,
) -> None:
    """Each new row's position, modulo the stride."""
    capacity, oldest = len(entries), counters[OLDEST]
    for row in range(max(seen, oldest), counters[WRITTEN]):
        slot = row % capacity
        entry, distance = entries[slot], _link_on(links, slot, BEFORE, at_end)
        if distance and row - distance >= oldest:
            position = phases[(row - distance) % capacity] + 1
        elif at_end == CROSS:
            position = 0
        elif entry.flags & HEADLESS or entry.depth == MOST_STEPS:
            position = entry.step
        else:
            position = entry.depth
        phases[slot] = position % stride


@kernel
def _judge(
    seen: int,
    behind: int,
    ahead: int,
    at_end: int,
    stride: int,
    waits_for_end: bool,
    sides: Array,
    chosen: Array,
    workers: int,
    worker: int,
    lists_changes: bool,
    phases: Array,
    valid: Array,
    tally: Array,
    links: Array,
    entries: Array,
    lanes: Array,
    counters: Array,
) -> Array:
    """Updates `valid` and its `tally`. May return a slot in each tree node that it has changed."""
    capacity, oldest, written = len(entries), counters[OLDEST], counters[WRITTEN]
    origin = oldest - oldest % capacity
    is_filtered = len(sides) > 0 or len(chosen) > 0 or workers > 1
    seen, waits_for_end = max(seen, oldest), waits_for_end or at_end == WHOLE
    changed = [0 for _ in range(0)]

    for row in range(seen, written):  # These slots held other rows before.
        slot = slot_of(row, origin, capacity)
        tally[0] -= valid[slot]
        valid[slot] = 0
        if lists_changes and (row == seen or slot % sumtree.FAN == 0):
            changed.append(slot)

    # New rows can only complete items that end near them: walk back from where each episode stops.
    for new in range(seen, written):
        new_slot = slot_of(new, origin, capacity)
        before = new + links[new_slot, BEFORE]
        stops_here = not _link_on(links, new_slot, AFTER, at_end)
        # Only now may the episode before be known to be over.
        stopped_before = at_end != CROSS and oldest <= before < seen
        for row in (new if stops_here else NONE, before if stopped_before else NONE):
            if row == NONE:
                continue
            last, after, old_rows = entries[slot_of(row, origin, capacity)].flags, 0, 0
            if waits_for_end and not last & ENDS:
                continue
            while row >= oldest and (old_rows <= ahead or waits_for_end):
                slot = slot_of(row, origin, capacity)
                entry = entries[slot]
                has_history = not entry.flags & HEADLESS or entry.depth >= behind
                if (
                    not valid[slot]
                    and (stride == 1 or phases[slot] == 0)
                    and _is_anchor(entry.flags, has_history, after, last, ahead, at_end)
                    and (
                        not is_filtered
                        or filters.keeps(entry.episode, sides, chosen, workers, worker)
                    )
                ):
                    valid[slot] = 1
                    tally[0] += 1
                    if lists_changes and row < seen:
                        changed.append(slot)
                if row < seen:
                    old_rows += 1
                distance = _link_on(links, slot, BEFORE, at_end)
                if not distance:
                    break
                row, after = row - distance, after + 1

    # Rows whose history has been evicted. Lanes that have none are taken off the list.
    number, counters[ORPHANED] = counters[ORPHANED], NONE
    while number != NONE:
        lane = lanes[number]
        following, row = lane.next_orphaned, lane.orphan
        if row < oldest:
            lane.is_listed = 0
        else:
            lane.next_orphaned, counters[ORPHANED] = counters[ORPHANED], number
            for _ in range(behind):
                slot = slot_of(row, origin, capacity)
                if valid[slot]:
                    valid[slot] = 0
                    tally[0] -= 1
                    changed.append(slot)
                if links[slot, AFTER] <= 0:
                    break
                row += links[slot, AFTER]
        number = following
    return np.array(changed, np.int64)
