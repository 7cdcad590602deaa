"""The ring of rows, and the one rule that joins rows into episodes and streams.

A row's id counts the rows written before it, and it lives in slot `id % capacity`. Rows of all
streams share the ring, so the oldest always goes first. `links` holds the distance in ids to the
row before and the row after in the same stream: positive within an episode, negative across an
episode's end, and zero where the stream stops or was cut.
"""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajectory_tools.schema.rows import (
    ACTS,
    BREAK,
    ENDS,
    FIRST,
    LAST,
    MARK,
    MID,
    STARTS,
    UNNUMBERED,
    Block,
)
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.native import address, copy, inline, kernel, reserve
from trajectory_tools.store.scratch_file import ForkGuard

MAX_CAPACITY = 2**31 - 1  # Links are int32.
MAX_DEPTH = 2**16 - 1

# Flags that the store derives, beside those in `rows`.
TERMINAL = 32  # The discount is zero; on a boundary row, that of the row before.
HEADLESS = 64  # The start of the row's episode never reached the store.
ENDING = 128  # The next step type is LAST.

BOOK = np.dtype([*MARK.descr, ("depth", np.uint16)])  # depth: linked rows before, in the episode.
BEFORE, AFTER = 0, 1  # Columns of `links`.

# Entries of `counters`.
WRITTEN, OLDEST = 0, 1
_EPISODES = 2  # Unnumbered episodes so far.
OUTGROWN = 3  # Episodes whose start was evicted before their end came.
REAL_ENDS = 4  # Episodes that end on a real action, with no boundary row.
_KIND_AT, _NEXT_KIND_AT, _DISCOUNT_AT, _DISCOUNT_SIZE = 5, 6, 7, 8  # Bytes within a row.
_FIELD_SIZES = 9

# Columns of `lanes`. They repeat facts about a lane's newest row, which may have been evicted.
_TAIL, _FLAGS, _EPISODE, _STEP, _DEPTH, _START = range(6)
ORPHAN = 6  # The row that follows, in its episode, the one that was last evicted.


def field_offsets(layout: Layout) -> list[int]:
    """Where each field starts in a row's bytes, and where the last ends. Strings lie elsewhere."""
    sizes = [0 if spec.is_text else spec.nbytes for spec in layout.specs]
    return [0, *np.cumsum(sizes).tolist()]


class Ring:
    """Holds the newest `capacity` rows. Its owner does the locking."""

    def __init__(self, layout: Layout, capacity: int, directory: str | None = None) -> None:
        if not layout.specs:
            raise ValueError("a row needs at least one field")
        self.layout = layout
        self.capacity = capacity
        self.offsets = field_offsets(layout)
        sizes = np.diff(self.offsets).tolist()
        self.data = reserve((capacity, self.offsets[-1]), np.uint8, directory)
        self._guard = None if directory is None else ForkGuard()
        self.token = secrets.token_hex(8)  # Rings that share it mean the same rows by their ids.
        self.links = reserve((capacity, 2), np.int32)
        self.book = reserve((capacity,), BOOK)
        self.texts = {
            i: np.full((capacity, *spec.shape), b"", object)
            for i, spec in enumerate(layout.specs)
            if spec.is_text
        }
        self.counters = np.array([0] * _KIND_AT + self._step_fields() + sizes, np.int64)
        self.lanes = np.empty((0, ORPHAN + 1), np.int64)
        self.writers: dict[str, tuple[int, int]] = {}  # The first lane of each, and how many.

    def _step_fields(self) -> list[int]:
        names, specs = self.layout.names, self.layout.specs
        if not {"step_type", "next_step_type", "discount"} <= set(names):
            return [-1, -1, 0, 0]  # Not a Trajectory: each stream is one endless episode.
        kind, next_kind, discount = map(names.index, ("step_type", "next_step_type", "discount"))
        for i in (kind, next_kind):
            if specs[i].shape != () or specs[i].dtype.kind not in "iu":
                raise ValueError(
                    f"field {names[i]!r}: expected one integer a row, found {specs[i]}. Give rows "
                    "one leading axis, and each agent a buffer of its own."
                )
        return [*(self.offsets[i] for i in (kind, next_kind, discount)), specs[discount].nbytes]

    @property
    def written(self) -> int:
        return self.counters.item(WRITTEN)

    @property
    def oldest(self) -> int:
        return self.counters.item(OLDEST)

    def __len__(self) -> int:
        return self.written - self.oldest

    def first_lane(self, writer: str, count: int) -> int:
        """Where a writer's lanes begin. A writer that changes their number gets new ones."""
        known = self.writers.get(writer)
        if known is None or known[1] != count:
            known = (len(self.lanes), count)
            self.lanes = np.concatenate([self.lanes, np.full((count, ORPHAN + 1), -1)])
            self.writers[writer] = known
        return known[0]

    def append(self, leaves: list[Array], marks: Array, first_lane: int) -> int:
        """Writes checked rows in one compiled call, which Ctrl-C cannot split."""
        if self._guard is not None:
            self._guard.before_writing(self.written + len(marks))
        fixed: list[Any] = leaves
        if self.texts:
            fixed = [leaf for i, leaf in enumerate(leaves) if i not in self.texts]
        try:
            payload = b"".join(fixed)
        except (TypeError, ValueError):  # Strided, or of a dtype that exports no buffer.
            payload = b"".join([leaf.tobytes() for leaf in fixed])
        try:
            return _append(
                payload, marks, first_lane,
                self.data, self.links, self.book, self.lanes, self.counters,
            )  # fmt: skip
        finally:
            for i, texts in self.texts.items():
                kept = leaves[i][-self.capacity :]
                texts[np.arange(self.written - len(kept), self.written) % self.capacity] = kept

    def check_after_reading(self) -> None:
        if self._guard is not None:
            self._guard.after_reading(self.oldest + self.capacity)

    def clear(self) -> None:
        """Forgets every row. Ids carry on, so that an old one never names a new row."""
        self.counters[OLDEST] = self.written
        self.counters[OUTGROWN] = 0
        self.lanes = self.lanes[:0]
        self.writers = {}

    def state(self) -> dict[str, Any]:
        """What a save needs beside the rows, as JSON."""
        return {
            "counters": self.counters[:_KIND_AT].tolist(),
            "orphans": self.lanes[:, ORPHAN].tolist(),
            "token": self.token,
        }

    def set_state(self, state: dict[str, Any], replaced: "Ring | None") -> None:
        """The environments were not saved, so whoever writes next gets new lanes."""
        self.counters[:_KIND_AT] = state["counters"]
        self.lanes = np.full((len(state["orphans"]), ORPHAN + 1), -1)
        self.lanes[:, ORPHAN] = state["orphans"]
        if not 0 <= self.oldest <= self.written <= min(self.oldest + self.capacity, 1 << 60):
            raise ValueError("its counters do not fit its capacity")
        if replaced is None:
            return
        if (replaced.token, replaced.written) == (state.get("token"), self.written):
            self.token = replaced.token
        elif replaced.written > self.oldest:
            # Ids of the replaced rows are still in use. Whole turns keep each row in its slot.
            shift = -((self.oldest - replaced.written) // self.capacity) * self.capacity
            self.counters[[WRITTEN, OLDEST]] += shift
            self.lanes[self.lanes[:, ORPHAN] >= 0, ORPHAN] += shift
        self.counters[_EPISODES] = max(self.counters[_EPISODES], replaced.counters[_EPISODES])

    def check_links(self) -> None:
        """The compiled loops trust the links, so those read from a file are checked first."""
        if not _links_are_sound(self.links, self.book, self.lanes, self.oldest, self.written):
            raise ValueError("its rows are linked to rows that it lacks")

    def books(self, ids: Array) -> Array:
        return self.book.take(ids % self.capacity)

    def in_stream_order(self, ids: Array) -> Array:
        """Sorts ascending ids lane by lane."""
        if len(self.lanes) <= 1:
            return ids
        lanes = self.book["lane"][ids % self.capacity].astype(np.min_scalar_type(len(self.lanes)))
        return ids[np.argsort(lanes, kind="stable")]

    def read(self, ids: Array) -> Block:
        """Rows with the marks that make another store join them as this one did."""
        slots = ids % self.capacity
        books = self.book.take(slots)
        marks = np.empty(len(ids), MARK)
        for name in MARK.names or ():
            marks[name] = books[name]
        marks["flags"] &= ACTS | STARTS | ENDS
        marks["flags"][self.links[slots, BEFORE] == 0] |= BREAK
        data = self.data.take(slots, axis=0)
        self.check_after_reading()
        leaves = [
            self.texts[i][slots] if spec.is_text else self._column(data, i)
            for i, spec in enumerate(self.layout.specs)
        ]
        return Block(self.layout, leaves, marks, "ring", len(self.lanes))

    def _column(self, data: Array, index: int) -> Array:
        spec = self.layout.specs[index]
        raw = data[:, self.offsets[index] : self.offsets[index + 1]]
        return raw.view(spec.dtype).reshape(len(data), *spec.shape)

    def spans(self, start: int, stop: int, longest: int = MAX_CAPACITY) -> Iterator[slice]:
        """The slots of the ids from `start` up to `stop`, in order."""
        while start < stop:
            slot = start % self.capacity
            count = min(stop - start, self.capacity - slot, longest)
            yield slice(slot, slot + count)
            start += count


@inline
def slot_of(row: int, origin: int, capacity: int) -> int:
    """`row % capacity` without a division, given `origin = oldest - oldest % capacity`."""
    slot = row - origin
    return slot - capacity if slot >= capacity else slot


@kernel
def _links_are_sound(links: Array, book: Array, lanes: Array, oldest: int, written: int) -> bool:
    for row in range(oldest, written):
        slot = row % len(book)
        before, after = np.int64(links[slot, BEFORE]), np.int64(links[slot, AFTER])
        if row + abs(after) >= written or abs(before) > len(book):
            return False
        if not 0 <= book[slot].lane < len(lanes):
            return False
    return bool((lanes[:, ORPHAN] < written).all())


@kernel
def _append(
    payload: bytes, marks: Array, first_lane: int,
    data: Array, links: Array, book: Array, lanes: Array, counters: Array,
) -> int:  # fmt: skip
    capacity, width = data.shape
    source = address(np.frombuffer(payload, np.uint8))
    slot = counters[WRITTEN] % capacity
    for i in range(len(marks)):
        row = counters[WRITTEN]
        if row - counters[OLDEST] == capacity:
            after = links[slot, AFTER]
            lanes[book[slot].lane, ORPHAN] = counters[OLDEST] + after if after > 0 else -1
            counters[OLDEST] += 1
        offset = 0
        for field in range(_FIELD_SIZES, len(counters)):
            size = counters[field]
            target = address(data) + slot * width + offset
            copy(target, source + offset * len(marks) + i * size, size)
            offset += size
        flags = marks[i].flags | _flags_of(data, slot, counters)
        _join(row, slot, first_lane + marks[i].lane, marks[i], flags, links, book, lanes, counters)
        counters[WRITTEN] += 1
        slot = slot + 1 if slot + 1 < capacity else 0
    return counters[WRITTEN]  # type: ignore[no-any-return]


@inline
def _flags_of(data: Array, slot: int, counters: Array) -> int:
    """What a row's own step types and discount say."""
    if counters[_KIND_AT] < 0:
        return ACTS
    kind = data[slot, counters[_KIND_AT]]
    flags = ENDS if kind == LAST else ACTS if kind == MID else ACTS | STARTS * (kind == FIRST)
    if data[slot, counters[_NEXT_KIND_AT]] == LAST:
        flags |= ENDING
    bits = 0
    for at in range(counters[_DISCOUNT_SIZE]):
        bits |= data[slot, counters[_DISCOUNT_AT] + at]
    return flags if bits else flags | TERMINAL


@inline
def _join(
    row: int, slot: int, lane: int, mark: Any, flags: int,
    links: Array, book: Array, lanes: Array, counters: Array,
) -> None:  # fmt: skip
    """Decides whether a row continues its lane's episode, follows its end, or starts afresh."""
    tail, before = lanes[lane, _TAIL], lanes[lane, _FLAGS]
    follows = tail >= 0 and not flags & BREAK
    held = follows and tail >= counters[OLDEST]
    tail_slot = tail % len(book) if held else 0
    if flags & UNNUMBERED and flags & ACTS:
        if (follows and before & ENDS) or (not follows and counters[_KIND_AT] < 0):
            flags |= STARTS
    if held and flags & STARTS and before & (ENDING | TERMINAL) and not before & ENDS:
        before |= ENDS  # The episode was over, and its boundary row was left out.
        book[tail_slot].flags = before
        counters[REAL_ENDS] += 1
    continues = follows and not before & ENDS and not flags & STARTS
    episode, step = mark.episode, mark.step
    if not flags & UNNUMBERED:
        continues = continues and episode == lanes[lane, _EPISODE]
    elif continues:
        episode, step = lanes[lane, _EPISODE], lanes[lane, _STEP] + 1
    else:
        counters[_EPISODES] += 1
        episode, step = -counters[_EPISODES], 0

    if not flags & ACTS:
        flags = flags & ~TERMINAL | (before & TERMINAL if continues else 0)
    link, depth = 0, 0
    if continues and held:
        link, depth = row - tail, min(lanes[lane, _DEPTH] + 1, MAX_DEPTH)
        flags |= before & HEADLESS
    elif not flags & STARTS:
        flags |= HEADLESS
    elif held and before & ENDS:
        link = tail - row
    if link:
        links[tail_slot, AFTER] = link
    links[slot, BEFORE], links[slot, AFTER] = link, 0

    if not continues:
        lanes[lane, _START] = row if flags & STARTS else -1
    if flags & ENDS:
        counters[OUTGROWN] += 0 <= lanes[lane, _START] < counters[OLDEST]
        counters[REAL_ENDS] += flags & ACTS
    entry = book[slot]
    entry.episode, entry.step, entry.lane, entry.peers = episode, step, lane, mark.peers
    entry.flags, entry.depth = flags, depth
    lanes[lane, _TAIL], lanes[lane, _FLAGS], lanes[lane, _DEPTH] = row, flags, depth
    lanes[lane, _EPISODE], lanes[lane, _STEP] = episode, step
