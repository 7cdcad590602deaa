"""The row index: each row's episode, step, flags and neighbours.

A row's id counts the rows written before it, and it lives in slot `id % capacity`. Rows of all
streams share the slots, so the oldest always goes first. `links` holds the distance in ids to the
row before and the row after in the same stream: positive within an episode, negative across an
episode's end, and zero where the stream stops or was cut.
"""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajectory_tools.schema.arguments import MOST_ROWS, MOST_STEPS
from trajectory_tools.schema.rows import (
    ACTS,
    ENDS,
    HEADLESS,
    ROW_INFO,
    STARTS,
    TERMINAL,
    UNNUMBERED,
    WRITERS_FLAGS,
)
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import rule
from trajectory_tools.store.native import inline, kernel, reserve

ENTRY = np.dtype([*ROW_INFO.descr, ("depth", np.uint16)])
"""`depth` counts the rows that were linked before this one in its episode."""

BEFORE, AFTER = 0, 1  # Columns of `links`.
NONE = -1  # In place of a row's id or a lane's number.

# Entries of `counters`. A save holds the first five.
WRITTEN, OLDEST = 0, 1
_EPISODES = 2  # Unnumbered episodes so far.
_OUTGROWN = 3  # Episodes whose start was evicted before their end came.
_REAL_ENDS = 4  # Episodes that end on a real action, with no boundary row.
_FIRST_ID = 5  # Of unnumbered episodes.
ORPHANED = 6  # The first in a list of the lanes that may have an orphan.

LANE = np.dtype(
    [
        *rule.NEWEST_ROW.descr,
        ("tail", np.int64),  # The id of its newest row, which may have been evicted.
        ("start", np.int64),  # That of the first row of its newest episode.
        ("orphan", np.int64),  # The row that follows, in its episode, the one last evicted.
        ("next_orphaned", np.int32),
        ("is_listed", np.int32),
    ]
)


class RowIndex:
    def __init__(self, capacity: int, first_id: int) -> None:
        self.capacity = capacity
        self.entries = reserve((capacity,), ENTRY)
        self.links = reserve((capacity, 2), np.int32)
        self.counters = np.array([0, 0, 0, 0, 0, first_id, NONE], np.int64)
        self.lanes = np.zeros(0, LANE)  # With room to grow.
        self.lane_count = 0
        self._writers: dict[str, range] = {}
        self._token = secrets.token_hex(8)  # Indexes that share it mean the same rows by their ids.

    @property
    def written(self) -> int:
        return self.counters.item(WRITTEN)

    @property
    def oldest(self) -> int:
        return self.counters.item(OLDEST)

    def __len__(self) -> int:
        return self.written - self.oldest

    @property
    def next_episode_id(self) -> int:
        return self.counters.item(_FIRST_ID) - self.counters.item(_EPISODES)

    @property
    def has_real_ends(self) -> bool:
        return self.counters.item(_REAL_ENDS) > 0

    @property
    def has_outgrown_episodes(self) -> bool:
        return self.counters.item(_OUTGROWN) > 0

    def first_lane(self, writer: str, count: int) -> int:
        """Where a writer's lanes begin. A writer that changes their number gets new ones."""
        lanes = self._writers.get(writer)
        if lanes is None or len(lanes) != count:
            lanes = self._writers[writer] = self._add_lanes(count)
        return lanes.start

    def _add_lanes(self, count: int) -> range:
        added = range(self.lane_count, self.lane_count + count)
        if added.stop > len(self.lanes):
            spare = np.zeros(added.stop, LANE)
            spare["orphan"] = NONE
            self.lanes = np.concatenate([self.lanes, spare])
        self.lane_count = added.stop
        return added

    def clear(self) -> None:
        """Forgets every row. Ids carry on, so that an old one never names a new row."""
        self.counters[[OLDEST, _OUTGROWN, ORPHANED]] = self.written, 0, NONE
        self._writers, self.lane_count, self.lanes = {}, 0, self.lanes[:0]

    def at(self, ids: Array) -> Array:
        """The entries of these rows."""
        return self.entries.take(ids % self.capacity)

    def row_info(self, ids: Array) -> Array:
        entries, row_info = self.at(ids), np.empty(len(ids), ROW_INFO)
        for name in ROW_INFO.names or ():
            row_info[name] = entries[name]
        row_info["flags"] &= WRITERS_FLAGS | TERMINAL
        return row_info

    def is_linked_back(self, ids: Array) -> Array:
        """Which of these rows follow a row that is held."""
        distance = abs(self.links[ids % self.capacity, BEFORE])
        return (distance > 0) & (ids - distance >= self.oldest)  # type: ignore[no-any-return]

    def in_stream_order(self, ids: Array) -> Array:
        """Sorts ascending ids lane by lane."""
        if self.lane_count <= 1:
            return ids
        lanes = self.entries["lane"][ids % self.capacity]
        return ids[np.argsort(lanes.astype(np.min_scalar_type(self.lane_count)), kind="stable")]

    def unfinished_starts(self) -> Array:
        """The first rows of the episodes that may yet end."""
        lanes = self.lanes[(self.lanes["flags"] != 0) & (self.lanes["flags"] & ENDS == 0)]
        return lanes["start"][lanes["start"] != NONE]  # type: ignore[no-any-return]

    def streams(self) -> list[Array]:
        """The ids of the rows held, for each lane that has some."""
        ids = self.in_stream_order(np.arange(self.oldest, self.written))
        lanes = self.entries["lane"][ids % self.capacity]
        return np.split(ids, np.flatnonzero(np.diff(lanes)) + 1) if len(ids) else []

    def spans(self, start: int, stop: int, longest: int = MOST_ROWS) -> Iterator[slice]:
        """The slots of the ids from `start` up to `stop`, in order."""
        while start < stop:
            slot = start % self.capacity
            count = min(stop - start, self.capacity - slot, longest)
            yield slice(slot, slot + count)
            start += count

    def state(self) -> dict[str, Any]:
        """What a save needs beside the entries and links, as JSON."""
        return {
            "counters": self.counters[:_FIRST_ID].tolist(),
            "orphans": self.lanes["orphan"][: self.lane_count].tolist(),
            "token": self._token,
        }

    def set_state(self, state: dict[str, Any], replaced: "RowIndex | None") -> None:
        """The environments were not saved, so whoever writes next gets new lanes."""
        self.counters[:_FIRST_ID] = state["counters"]
        if not 0 <= self.oldest <= self.written <= min(self.oldest + self.capacity, 1 << 60):
            raise ValueError("its counters do not fit its capacity")
        shift = 0
        if replaced is not None:
            self.counters[_EPISODES] = max(self.counters[_EPISODES], replaced.counters[_EPISODES])
            if (replaced._token, replaced.written) == (state.get("token"), self.written):
                self._token = replaced._token
            elif replaced.written > self.oldest:
                # Ids of the replaced rows are still in use. Whole turns keep each row in its slot.
                shift = -((self.oldest - replaced.written) // self.capacity) * self.capacity
        self.counters[[WRITTEN, OLDEST]] += shift
        for lane, orphan in zip(self._add_lanes(len(state["orphans"])), state["orphans"]):
            if orphan >= 0:
                _set_orphan(lane, orphan + shift, self.lanes, self.counters)

    def check_links(self) -> None:
        """The compiled loops trust the links, so those read from a file are checked first."""
        lanes = self.lanes[: self.lane_count]
        are_sound = _links_are_sound(
            self.links, self.entries, len(lanes), self.oldest, self.written
        )
        if not are_sound or (lanes["orphan"] >= self.written).any():
            raise ValueError("its rows are linked to rows that it lacks")


@inline
def slot_of(row: int, origin: int, capacity: int) -> int:
    """`row % capacity` without a division, given `origin = oldest - oldest % capacity`."""
    slot = row - origin
    return slot - capacity if slot >= capacity else slot


@kernel
def _links_are_sound(links: Array, entries: Array, lanes: int, oldest: int, written: int) -> bool:
    for row in range(oldest, written):
        slot = row % len(entries)
        before, after = np.int64(links[slot, BEFORE]), np.int64(links[slot, AFTER])
        if row + abs(after) >= written or abs(before) > min(len(entries), row):
            return False
        if not 0 <= entries[slot].lane < lanes:
            return False
    return True


@inline
def _set_orphan(number: int, orphan: int, lanes: Array, counters: Array) -> None:
    lane = lanes[number]
    lane.orphan = orphan
    if orphan != NONE and not lane.is_listed:
        lane.is_listed, lane.next_orphaned = 1, counters[ORPHANED]
        counters[ORPHANED] = number


@inline
def make_room(slot: int, links: Array, entries: Array, lanes: Array, counters: Array) -> None:
    """Evicts the row in the next slot, if there is one."""
    if counters[WRITTEN] - counters[OLDEST] == len(entries):
        after = links[slot, AFTER]
        orphan = counters[OLDEST] + after if after > 0 else NONE
        _set_orphan(entries[slot].lane, orphan, lanes, counters)
        counters[OLDEST] += 1


@inline
def add_row(
    slot: int,
    lane_number: int,
    told: Any,
    step: tuple[int, int, bool],
    links: Array,
    entries: Array,
    lanes: Array,
    counters: Array,
) -> None:
    """Enters the next row, and links it as the rule says. `step` has the rule's three fields."""
    row, lane = counters[WRITTEN], lanes[lane_number]
    fresh_id = counters[_FIRST_ID] - counters[_EPISODES]
    had_ended = lane.flags & ENDS
    relation, before = rule.apply(lane, told, step, fresh_id, not told.flags & UNNUMBERED)
    flags, link, depth = np.int64(lane.flags), 0, 0
    if relation != rule.APART and lane.tail >= counters[OLDEST]:
        tail_slot = lane.tail % len(entries)
        tail = entries[tail_slot]
        tail.flags = before | (tail.flags & HEADLESS)
        if relation == rule.CONTINUES:
            link, depth = row - lane.tail, min(tail.depth + 1, MOST_STEPS)
            flags |= tail.flags & HEADLESS
        else:
            link = lane.tail - row
        links[tail_slot, AFTER] = link
    elif not flags & STARTS:
        flags |= HEADLESS
    links[slot, BEFORE], links[slot, AFTER] = link, 0

    if relation == rule.FOLLOWS and not had_ended:
        _count_end(before, lane.start, counters)
    if relation != rule.CONTINUES:
        lane.start = row if flags & STARTS else NONE
        if told.flags & UNNUMBERED:
            counters[_EPISODES] += 1
    if flags & ENDS:
        _count_end(int(flags), lane.start, counters)

    entry = entries[slot]
    entry.episode, entry.step, entry.lane = lane.episode, lane.step, lane_number
    entry.peers, entry.flags, entry.depth = told.peers, flags, depth
    lane.tail = row
    counters[WRITTEN] += 1


@inline
def _count_end(flags: int, start: int, counters: Array) -> None:
    if flags & ACTS:
        counters[_REAL_ENDS] += 1
    if start != NONE and start < counters[OLDEST]:
        counters[_OUTGROWN] += 1
