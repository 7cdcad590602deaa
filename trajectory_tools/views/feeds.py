"""Feeds: the items of a view as a sequence, endless or each once, ready for `pipeline`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import states_at
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views.reader import Batch, Reader

NO_IDS = np.empty(0, np.int64)
Take = Callable[[Array], Batch]
"""Returns the items at these positions, or fewer at the end. A pass just gives its next ones."""


class Start(NamedTuple):
    """Where an iterator begins. Over a source that does not change, this decides all its items."""

    seed: int
    epoch: int  # How many iterators came before it.
    position: int  # How many items are passed over.
    batch_size: int

    def branch(self, number: int) -> "Start":
        """The same with an independent seed, for one of several agents or sources."""
        (seed,) = np.random.SeedSequence([self.seed, number]).generate_state(1, np.uint64)
        return self._replace(seed=int(seed >> np.uint64(1)))


@dataclasses.dataclass(frozen=True)
class Feed:
    start: Callable[[Start], Take]  # Called once for each iterator.
    empty: Batch  # A batch of no items, which shows the shapes.
    count: Callable[[], int] | None  # Of its items, unless it is endless.
    is_ragged: bool  # Whether the time axis differs between batches.
    refuse_empty: Callable[[], None]  # Raises the error for a source with no item.
    facts: Callable[[], object]  # What, beside a `Start`, decides the order of a pass.
    reader: Reader  # That of a stream holds no rows.
    live: Sequence[Store] = ()  # The stores whose changes put drawn batches out of date.
    is_fixed: bool = False  # Whether its source never changes.
    is_streamed: bool = False  # Whether it must be read to be counted, or to start further on.

    @classmethod
    def of(
        cls, reader: Reader, start: Callable[[Start], Take], count: Callable[[], int] | None
    ) -> "Feed":
        def refuse_empty() -> None:
            if reader.episodes.workers == 1:  # One worker's share of a pass may be empty.
                reader.refuse_empty()

        def facts() -> object:
            return list(map(len, reader.stores)), reader.reach, reader.episodes

        empty = reader.fetch(NO_IDS, 0)
        return cls(start, empty, count, reader.view.is_ragged, refuse_empty, facts, reader)


def endless(reader: Reader, is_seeded: bool) -> Feed:
    """Random items. Unless it `is_seeded`, they come from the store's own random state."""

    def start(at: Start) -> Take:
        if not is_seeded:
            return lambda positions: reader.draw(len(positions))
        return lambda positions: reader.draw(len(positions), states_at(at.seed, positions))

    return dataclasses.replace(Feed.of(reader, start, None), live=reader.stores)


def each_once(reader: Reader, shuffle: bool) -> Feed:
    """The items that exist when iteration starts, less any overwritten before their turn."""

    def start(at: Start) -> Take:
        ids = reader.ids()
        if shuffle:
            np.random.default_rng([at.seed, at.epoch]).shuffle(ids)
        return _Pass(reader, ids, at).take

    return Feed.of(reader, start, reader.count)


class _Pass:
    def __init__(self, reader: Reader, ids: Array, at: Start) -> None:
        self._reader, self._ids, self._total = reader, ids[at.position :], len(ids)
        self._seed = at.branch(at.epoch).seed

    def take(self, positions: Array) -> Batch:
        count = len(positions)
        with locked(self._reader.stores):
            if not self._reader.are_valid(self._ids[:count]).all():
                self._ids = self._ids[self._reader.are_valid(self._ids)]
            ids, self._ids = self._ids[:count], self._ids[count:]
            return self._reader.fetch(
                ids, self._total, states_at(self._seed, positions[: len(ids)])
            )
