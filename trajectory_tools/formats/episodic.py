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


class Episode(NamedTuple):
    """All that is known of one episode. Its start or its end may be missing."""

    leaves: list[Array]
    flags: Array  # ACTS, STARTS and ENDS of each row.
    metadata: Metadata = {}  # noqa: RUF012


class Records(NamedTuple):
    """A way to read a dataset. A record is one episode, unless its flags say that it is several."""

    layout: Layout
    read: Callable[[range], Iterator[list[Episode]]]  # Those with these numbers.


Streams = list[list[range]]
"""For each stream, its groups of records by number. A group is the least that a chain reads."""


@dataclasses.dataclass
class EpisodicSeries(Series):
    records: Records
    rows: int
    streams: Streams
    origin: int = dataclasses.field()
    outline_records: Records | None = None  # If the outline can be read faster.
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

    def _chain(self, records: Records, groups: list[range]) -> Chain:
        blocks = (
            self._block(records.layout, episode, number, part)
            for group in groups
            for number, episodes in enumerate(records.read(group), group.start)
            for part, episode in enumerate(episodes)
        )
        return rule.Stream().settled((block, None) for block in blocks)

    def _block(self, layout: Layout, episode: Episode, record: int, part: int) -> Block:
        origin = episode_ids.digest(self.origin, part) if part else self.origin
        episode_id = episode_ids.first_id(origin, record + part)
        row_info = np.zeros(len(episode.flags), ROW_INFO)
        row_info["episode"], row_info["flags"] = episode_id, episode.flags
        row_info["step"] = np.arange(len(row_info))
        metadata = {episode_id: episode.metadata} if episode.metadata else {}
        return Block(layout, episode.leaves, row_info, metadata=metadata)


def frame(count: int, ends_on_action: bool) -> tuple[Array, Array, Array]:
    """The step types, next step types and flags of a whole episode."""
    step_type, flags = np.full(count, MID, np.int32), np.full(count, ACTS, np.uint8)
    step_type[:1], step_type[-1:] = FIRST, LAST
    flags[-1:] = ENDS | ACTS if ends_on_action else ENDS
    flags[:1] |= STARTS
    return step_type, np.append(step_type[1:], np.int32(FIRST))[:count], flags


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
