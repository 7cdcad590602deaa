"""What the formats that hold whole episodes share. We hold streams of rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.disk import filesystem
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MID, ROW_INFO, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store import rule
from trajectory_tools.store.encoded import Containers

_GATHERED_BYTES = 2 << 20


class Episode(NamedTuple):
    """All that is known of one episode. Its start or its end may be missing."""

    leaves: list[Array]
    flags: Array  # ACTS, STARTS and ENDS of each row.
    metadata: Metadata = {}  # noqa: RUF012


class Episodes(NamedTuple):
    """Several, one after another, so that short ones cost little."""

    leaves: list[Array]
    flags: Array
    ends: Array  # One past the last row of each.
    metadata: list[Metadata]  # Of each.

    def take(self, start: int, stop: int) -> "Episodes":
        first_row = int(self.ends[start - 1]) if start else 0
        rows = slice(first_row, int(self.ends[stop - 1]))
        leaves, ends = [leaf[rows] for leaf in self.leaves], self.ends[start:stop] - first_row
        return Episodes(leaves, self.flags[rows], ends, self.metadata[start:stop])

    def each(self) -> Iterator[Episode]:
        ends = self.ends.tolist()
        for rows, metadata in zip(map(slice, [0, *ends], ends), self.metadata):
            yield Episode([leaf[rows] for leaf in self.leaves], self.flags[rows], metadata)


Numbered = tuple[Array, Episodes]
"""Episodes, with the number of each one's record. They are all that those records hold."""


class Records(NamedTuple):
    """A way to read a dataset. A record is one episode, unless its flags say that it is several."""

    layout: Layout
    read: Callable[[range], Iterator[list[Episode]]]  # Those with these numbers.

    def batches(self, group: range) -> Iterator[Numbered]:
        """A few megabytes at a time."""
        numbers, waiting, rows = [], [], 0
        for number, episodes in enumerate(self.read(group), group.start):
            numbers += [number] * len(episodes)
            waiting += episodes
            rows += sum(len(episode.flags) for episode in episodes)
            if rows * self.layout.row_bytes >= _GATHERED_BYTES:
                yield np.array(numbers), _joined(waiting)
                numbers, waiting, rows = [], [], 0
        if waiting:
            yield np.array(numbers), _joined(waiting)


class BatchedRecords(NamedTuple):
    """The same, for a format that reads many records at once."""

    layout: Layout
    batches: Callable[[range], Iterator[Numbered]]


def _joined(episodes: list[Episode]) -> Episodes:
    leaves, flags, metadata = zip(*episodes)
    columns = leaves[0] if len(leaves) == 1 else list(map(np.concatenate, zip(*leaves)))
    return Episodes(columns, np.concatenate(flags), np.cumsum([*map(len, flags)]), list(metadata))


Streams = list[list[range]]
"""For each stream, its groups of records by number. A group is the least that a chain reads."""


@dataclasses.dataclass
class EpisodicSeries(Series):
    records: Records | BatchedRecords
    rows: int
    streams: Streams
    origin: int = dataclasses.field()
    outline_records: Records | BatchedRecords | None = None  # If the outline can be read faster.
    known_text_bytes: int | None = None
    cut_streams: Sequence[int] = ()  # Those that another took up from, before they were exported.
    containers: Mapping[int, Containers] = dataclasses.field(default_factory=dict)
    """Of the fields for which `records` gives `encoded.located` leaves."""

    def __post_init__(self) -> None:
        self.layout = self.records.layout
        if self.known_text_bytes is not None:
            self.text_bytes = self.known_text_bytes

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.decoded, self.encoded_chains(whole_streams)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        parts = self.streams
        if not whole_streams:
            parts = [[group] for stream in self.streams for group in stream]
        return [self._chain(self.records, groups) for groups in parts]

    def outline(self) -> list[Chain]:
        records = self.outline_records or self.records
        return [self._chain(records, groups) for groups in self.streams]

    def newest_are_cut(self) -> list[bool]:
        cut = set(self.cut_streams)
        return [number in cut for number in range(len(self.streams))]

    def _chain(self, records: Records | BatchedRecords, groups: list[range]) -> Chain:
        blocks = (
            self._block(records.layout, numbers, episodes)
            for group in groups
            for numbers, episodes in records.batches(group)
        )
        return rule.Stream().settled((block, None) for block in blocks)

    def _block(self, layout: Layout, records: Array, episodes: Episodes) -> Block:
        ids = episode_ids.first_id(self.origin) - records
        parts = np.arange(len(records)) - np.searchsorted(records, records)
        for later in np.flatnonzero(parts).tolist():  # Not the first of its record.
            part = int(parts[later])
            origin = episode_ids.digest(self.origin, part)
            ids[later] = episode_ids.first_id(origin, int(records[later]) + part)
        firsts, sizes = firsts_of(episodes.ends), sizes_of(episodes.ends)
        row_info = np.zeros(len(episodes.flags), ROW_INFO)
        row_info["episode"], row_info["flags"] = np.repeat(ids, sizes), episodes.flags
        row_info["step"] = np.arange(len(row_info)) - np.repeat(firsts, sizes)
        metadata = {one: values for one, values in zip(ids.tolist(), episodes.metadata) if values}
        return Block(layout, episodes.leaves, row_info, metadata=metadata)


def firsts_of(ends: Array) -> Array:
    return np.concatenate([[0], ends])[:-1].astype(np.int64)


def sizes_of(ends: Array) -> Array:
    sizes: Array = ends - firsts_of(ends)
    return sizes


def frame(count: int, ends_on_action: bool) -> tuple[Array, Array, Array]:
    """The step types, next step types and flags of a whole episode."""
    return frames(np.array([count] if count else [], np.int64), ends_on_action)


def frames(ends: Array, end_on_actions: Array | bool) -> tuple[Array, Array, Array]:
    """Those of several, one after another."""
    count, firsts, lasts = int(ends[-1]) if len(ends) else 0, firsts_of(ends), ends - 1
    step_type, flags = np.full(count, MID, np.int32), np.full(count, ACTS, np.uint8)
    step_type[firsts] = FIRST
    step_type[lasts] = LAST
    next_step_type = np.empty_like(step_type)
    next_step_type[:-1] = step_type[1:]
    next_step_type[lasts] = FIRST
    flags[lasts] = np.where(end_on_actions, ENDS | ACTS, ENDS)
    flags[firsts] |= STARTS
    return step_type, next_step_type, flags


def reframe(layout: Layout, leaves: list[Array], ends_on_action: bool) -> Array:
    """Gives the rows the step types of a whole episode, and returns their flags."""
    step_type, next_step_type, flags = frame(len(leaves[0]), ends_on_action)
    leaves[layout.names.index("step_type")] = step_type
    leaves[layout.names.index("next_step_type")] = next_step_type
    if not ends_on_action:
        assign(layout, leaves, "reward", -1, 0)
        assign(layout, leaves, "discount", -1, 1)
    return flags


def assign(layout: Layout, leaves: list[Array], part: str, rows: Array | int, value: int) -> None:
    """Sets every field of one part of these rows."""
    for field in layout.under(part):
        leaves[field] = leaves[field].copy()
        leaves[field][rows] = value


def unchanged(path: str) -> Callable[[], None]:
    """A check that a file is still as it is now. One that replaces it would have the same name."""
    before = filesystem.stamp(path)

    def check() -> None:
        if not filesystem.exists(path):
            raise FileNotFoundError(f"{path} was deleted after its dataset was opened")
        if filesystem.stamp(path) != before:
            raise OSError(f"{path} was changed after its dataset was opened. Open it again.")

    return check
