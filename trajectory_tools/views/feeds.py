"""Feeds: the items of a view as a sequence, endless or each once, ready for `pipeline`."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import random_state
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views.reader import Batch, Reader

NO_IDS = np.empty(0, np.int64)
Take = Callable[[int], Batch]
"""Returns the next so many items: fewer only at the end."""


@dataclasses.dataclass(frozen=True)
class Feed:
    start: Callable[[], Take]  # Called once for each iterator.
    empty: Batch  # A batch of no items, which shows the shapes.
    is_endless: bool
    is_ragged: bool  # Whether the time axis differs between batches.
    refuse_empty: Callable[[], None]  # Raises the error for a source with no item.
    live: Sequence[Store] = ()  # The stores whose changes put drawn batches out of date.

    @classmethod
    def of(cls, reader: Reader, start: Callable[[], Take], is_endless: bool) -> "Feed":
        def refuse_empty() -> None:
            if reader.episodes.workers == 1:  # One worker's share of a pass may be empty.
                reader.refuse_empty()

        return cls(start, reader.fetch(NO_IDS, 0), is_endless, reader.view.is_ragged, refuse_empty)


def endless(reader: Reader, seed: int | None) -> Feed:
    """Random items. With no seed they come from the store's own random state."""

    def start() -> Take:
        random = None if seed is None else random_state(seed)
        return lambda count: reader.draw(count, random)

    return dataclasses.replace(Feed.of(reader, start, is_endless=True), live=reader.stores)


def each_once(reader: Reader, shuffle: bool, seed: int | None) -> Feed:
    """The items that exist when iteration starts, less any overwritten before their turn."""
    orders = np.random.default_rng(seed)  # Shared by iterators: each epoch has a new order.

    def start() -> Take:
        ids = reader.ids()
        if shuffle:
            orders.shuffle(ids)
        return Pass(reader, ids).take

    return Feed.of(reader, start, is_endless=False)


class Pass:
    def __init__(self, reader: Reader, ids: Array) -> None:
        self._reader, self._ids, self._total = reader, ids, len(ids)

    def take(self, count: int) -> Batch:
        with locked(self._reader.stores):
            if not self._reader.are_valid(self._ids[:count]).all():
                self._ids = self._ids[self._reader.are_valid(self._ids)]
            ids, self._ids = self._ids[:count], self._ids[count:]
            return self._reader.fetch(ids, self._total)
