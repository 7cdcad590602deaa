"""Buffers, files, and what is chosen or mapped from them, as one kind of thing."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.series import OUTLINE, Chain, Series
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema.rows import BREAK, JOINT
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.sources.files import Files, Location
from trajectory_tools.sources.filtered_series import FilteredSeries
from trajectory_tools.sources.mapped_files import MappedFiles
from trajectory_tools.store.filters import ALL_EPISODES, EpisodeFilter
from trajectory_tools.store.store import Store, locked

_NO_OPTIONS = ReadOptions()


@dataclasses.dataclass(frozen=True, repr=False)
class Part:
    """Some or all of a source's episodes, which every function that takes a source takes.

    `datasets.select`, `datasets.map_episodes` and `datasets.split` return one.
    """

    whole: Files | MappedFiles | dict[Hashable, Store]
    episodes: EpisodeFilter = ALL_EPISODES

    @classmethod
    def of(
        cls,
        source: "Source",
        options: ReadOptions = _NO_OPTIONS,
        needed: Sequence[str] | None = None,
    ) -> "Part":
        """Of a path, only the observation fields that are `needed` have to be readable."""
        if not isinstance(source, Part | Files | Saveable | Mapping):
            if options.fields is None:
                options = options._replace(fields=needed or None)
            return cls(Files(source, **options._asdict()))
        refuse_options(options)
        if isinstance(source, Part):
            return source
        return cls(source if isinstance(source, Files) else _stores_of(source))

    @property
    def agents(self) -> list[Hashable]:
        """The agents of the source."""
        found = self.whole if isinstance(self.whole, dict) else self.whole.series
        return [agent for agent in found if agent is not JOINT]

    @property
    def files(self) -> Files | None:
        """The `Files` that it is read from, or None if its rows are in buffers."""
        if isinstance(self.whole, MappedFiles):
            return self.whole.files
        return self.whole if isinstance(self.whole, Files) else None

    def held_still(self) -> contextlib.AbstractContextManager[None]:
        """Makes other threads wait with their rows."""
        return locked(self.whole.values() if isinstance(self.whole, dict) else ())

    def series(self) -> dict[Hashable, Series]:
        """The rows of each agent, and of the joint stream if there is one."""
        found: dict[Hashable, Series]
        if isinstance(self.whole, dict):
            found = {agent: _StoredSeries(store) for agent, store in self.whole.items()}
        else:
            found = dict(self.whole.series)
        if self.episodes == ALL_EPISODES:
            return found
        return {agent: FilteredSeries(series, self.episodes) for agent, series in found.items()}

    def agents_series(self) -> dict[Hashable, Series]:
        return {agent: series for agent, series in self.series().items() if agent is not JOINT}

    def __repr__(self) -> str:
        return f"<Part of {self.files or 'buffers'}, with the agents {self.agents}>"


Source = ReplayBuffer | Mapping[Any, ReplayBuffer] | Files | Location | Part
"""A buffer, `AgentBuffers` or a dict of buffers, `Files` or what it takes, or a part of any."""


def _stores_of(source: Saveable | Mapping[Any, ReplayBuffer]) -> dict[Hashable, Store]:
    if isinstance(source, Saveable):
        stores = source.stores()
    elif all(isinstance(buffer, ReplayBuffer) for buffer in source.values()):
        stores = {agent: buffer.store for agent, buffer in source.items()}
    else:
        raise TypeError("a mapping is a source only if its values are tt.ReplayBuffer")
    if not stores:
        raise ValueError("the buffers are empty and know no agent yet. Construct the driver first.")
    return stores


def refuse_options(options: ReadOptions) -> None:
    """For a source that is not a path, where they would have no effect."""
    if given := [name for name, value in options._asdict().items() if value]:
        raise TypeError(
            f"unexpected argument {', '.join(given)}. The options of tt.Files apply only where "
            "the source is a path; otherwise use tt.Files(path, ...) as the source."
        )


class _StoredSeries(Series):
    def __init__(self, store: Store) -> None:
        self._store, self.layout = store, store.known_ring().layout

    @property
    def rows(self) -> int:  # type: ignore[override]
        return len(self._store)

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        has_gained_fields = self._store.known_ring().layout.names != self.layout.names
        return self._chains(self.layout if has_gained_fields else None)

    def outline(self) -> list[Chain]:
        outline = self.layout.only(*OUTLINE)
        return self._chains(outline if outline.specs else None)

    def _chains(self, layout: Layout | None) -> list[Chain]:
        with self._store.lock:
            ring = self._store.known_ring()
            streams = ring.index.streams()
            row_bytes = ring.nbytes // max(len(ring), 1) if layout is None else layout.row_bytes
        at_once = records.rows_a_chunk(row_bytes)
        return [self._read(ids, at_once, layout) for ids in streams]

    def _read(self, ids: Array, at_once: int, layout: Layout | None) -> Chain:
        has_gap = True
        for start in range(0, len(ids), at_once):
            with self._store.lock:
                ring, wanted = self._store.known_ring(), ids[start : start + at_once]
                held = wanted[(wanted >= ring.index.oldest) & (wanted < ring.index.written)]
                block, is_linked = ring.read(held, layout), ring.index.is_linked_back(held)
            has_gap |= len(held) < len(wanted)  # Overwritten since reading began.
            if len(held):
                is_linked[0] &= not has_gap
                has_gap = False
                block.row_info["flags"][~is_linked] |= BREAK
                block.row_info["lane"] = 0
                yield block._replace(lanes=1)
