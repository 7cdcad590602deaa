"""Which rows anchor a valid item of a view, kept up to date as the ring turns."""

from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.rows import ACTS, ENDS, STARTS
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import sumtree
from trajectory_tools.store.native import address, inline, kernel, prefetch, reserve, uniform
from trajectory_tools.store.ring import (
    AFTER,
    BEFORE,
    HEADLESS,
    OLDEST,
    ORPHAN,
    TERMINAL,
    WRITTEN,
    Ring,
    slot_of,
)

# How an item may meet the end of its episode before it has its `ahead` rows.
SHORTEN = 0  # At any end, if there is a next observation or none is needed.
PAD = 1  # Only at a termination.
WHOLE = 2  # It must: the item is the episode.
CROSS = 3  # It goes on into the stream's next episode.

_SPARSE = 64  # With fewer anchors than one row in this many, trial and error is too slow.


class Share(NamedTuple):
    """A part of a source's episodes: a range of a fixed scatter over [0, 1), and one worker's."""

    low: float = 0.0
    high: float = 1.0
    seed: int = 0
    workers: int = 1
    worker: int = 0


class Rule(NamedTuple):
    """An item needs `behind` rows before its anchor, or the episode's start, and `ahead` after."""

    behind: int
    ahead: int
    end: int
    share: Share = Share()


class Anchors:
    """The valid anchors of one rule, and a sum tree over them when there are priorities."""

    def __init__(self, ring: Ring, rule: Rule, priority: Array | None) -> None:
        self.ring, self.rule, self.priority = ring, rule, priority
        self.valid = reserve((sumtree.padded(ring.capacity),), np.uint8)
        self.count = 0
        self._seen = 0
        self._tally = np.zeros(1, np.int64)
        self._numbers = np.array([*rule[:3], *rule.share], np.float64)
        self._listed: Array | None = None
        if priority is not None:
            self._starts = sumtree.level_starts(ring.capacity)
            self._nodes = reserve((self._starts[-1],), np.float64)

    def catch_up(self) -> None:
        """Judges the rows written since the last call. Safe to repeat after an interruption."""
        ring = self.ring
        if self._seen == ring.written:
            return
        touched = _judge(
            self._seen, self._numbers, self.priority is not None, self.valid, self._tally,
            ring.links, ring.book, ring.lanes, ring.counters,
        )  # fmt: skip
        if self.priority is not None:
            self.repair(touched)
        self.count, self._listed = self._tally.item(), None
        self._seen = ring.written

    def repair(self, slots: Array) -> None:
        assert self.priority is not None
        sumtree.repair(slots, self.priority, self.valid, self._nodes, self._starts)

    @property
    def total_priority(self) -> float:
        return self._nodes.item(-1)  # type: ignore[no-any-return]

    def ids(self) -> Array:
        """Every anchor, oldest first."""
        ring = self.ring
        parts, start = [np.empty(0, np.int64)], ring.oldest
        for span in ring.spans(start, ring.written):
            parts.append(start + np.flatnonzero(self.valid[span]))
            start += span.stop - span.start
        return np.concatenate(parts)

    def draw(self, count: int, state: Array) -> Array:
        """Anchors, all equally likely."""
        if self.count * _SPARSE >= len(self.ring):
            return _draw_dense(count, state, self.valid, self.ring.capacity, self.ring.counters)
        if self._listed is None:
            self._listed = self.ids()
        return _draw_listed(count, state, self._listed)

    def draw_by_priority(self, count: int, state: Array) -> Array:
        """The slots of anchors, in proportion to their priorities."""
        assert self.priority is not None
        return sumtree.draw(count, state, self.priority, self.valid, self._nodes, self._starts)


@kernel
def _draw_dense(count: int, state: Array, valid: Array, capacity: int, counters: Array) -> Array:
    oldest, size = counters[OLDEST], counters[WRITTEN] - counters[OLDEST]
    origin = oldest - oldest % capacity
    ids = np.empty(count, np.int64)
    for i in range(count):
        ids[i] = oldest + int(uniform(state) * size)
        prefetch(address(valid) + slot_of(ids[i], origin, capacity))
    for i in range(count):
        while not valid[slot_of(ids[i], origin, capacity)]:
            ids[i] = oldest + int(uniform(state) * size)
    return ids


@kernel
def _draw_listed(count: int, state: Array, listed: Array) -> Array:
    ids = np.empty(count, np.int64)
    for i in range(count):
        ids[i] = listed[int(uniform(state) * len(listed))]
    return ids


@inline
def _in_share(episode: int, numbers: Array) -> bool:
    episode = episode & 0xFFFFFFFF  # A driver's ids follow its seed in these bits alone.
    # Multiples of the golden ratio spread consecutive episodes evenly, even a handful of them.
    shifted = np.uint64(episode) + np.uint64(numbers[5]) * np.uint64(0x2545F4914F6CDD1D)
    place = ((shifted * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(11)) * 2.0**-53
    return bool(numbers[3] <= place < numbers[4] and episode % int(numbers[6]) == numbers[7])


def in_share(episodes: Array, share: Share) -> Array:
    return _all_in_share(np.ascontiguousarray(episodes), np.array([0, 0, 0, *share], np.float64))


@kernel
def _all_in_share(episodes: Array, numbers: Array) -> Array:
    return np.array([_in_share(episode, numbers) for episode in episodes], np.bool_)


@inline
def _is_anchor(flags: int, depth: int, after: int, last: int, numbers: Array) -> bool:
    """`after` rows follow this one before its chain stops, on a row with the flags `last`."""
    behind, ahead, end = numbers[0], numbers[1], numbers[2]
    if end == CROSS:
        return bool(after >= ahead)
    if end == WHOLE:
        return bool(flags & STARTS and last & ENDS)
    if not flags & ACTS or (flags & HEADLESS and depth < behind):
        return False
    return bool(after >= ahead or (last & ENDS and (last & TERMINAL or (end == SHORTEN and after))))


@kernel
def _judge(
    seen: int, numbers: Array, track: bool, valid: Array, tally: Array,
    links: Array, book: Array, lanes: Array, counters: Array,
) -> Array:  # fmt: skip
    """Updates `valid` and its `tally`. If asked to `track`, returns the slots that it touched."""
    capacity, oldest, written = len(book), counters[OLDEST], counters[WRITTEN]
    origin = oldest - oldest % capacity
    behind, ahead, end = int(numbers[0]), int(numbers[1]), int(numbers[2])
    shared = numbers[3] > 0 or numbers[4] < 1 or numbers[6] > 1
    seen = max(seen, oldest)
    touched = [0][:0]

    for row in range(seen, written):  # These slots held other rows before.
        slot = slot_of(row, origin, capacity)
        tally[0] -= valid[slot]
        valid[slot] = 0
        if track and (row == seen or slot % sumtree.FAN == 0):
            touched.append(slot)

    # New rows can only complete items that end near them: walk back from where each chain stops.
    for new in range(seen, written):
        for side in (BEFORE, AFTER):
            link = links[slot_of(new, origin, capacity), side]
            if side == AFTER and (link == 0 or (link < 0 and end != CROSS)):
                row = new
            elif side == BEFORE and link < 0 and end != CROSS and oldest <= new + link < seen:
                row = new + link  # Only now may the episode before be known to be over.
            else:
                continue
            last, after, old = book[slot_of(row, origin, capacity)].flags, 0, 0
            if end == WHOLE and not last & ENDS:
                continue
            while row >= oldest and (old <= ahead or end == WHOLE):
                old += row < seen
                slot = slot_of(row, origin, capacity)
                entry = book[slot]
                if not valid[slot] and _is_anchor(entry.flags, entry.depth, after, last, numbers):
                    if not shared or _in_share(entry.episode, numbers):
                        valid[slot] = 1
                        tally[0] += 1
                        if track and row < seen:
                            touched.append(slot)
                link = links[slot, BEFORE]
                if link == 0 or (link < 0 and end != CROSS):
                    break
                row, after = row - abs(link), after + 1

    for lane in range(len(lanes)):  # Rows whose history has been evicted.
        row = lanes[lane, ORPHAN]
        for _ in range(behind if row >= oldest else 0):
            slot = slot_of(row, origin, capacity)
            if valid[slot]:
                valid[slot] = 0
                tally[0] -= 1
                if track:
                    touched.append(slot)
            if links[slot, AFTER] <= 0:
                break
            row += links[slot, AFTER]
    return np.array(touched, np.int64)
