"""The feeds of a mixture's sources as one, with each item's true probability and weight."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from trajectory_tools.datasets import shares
from trajectory_tools.datasets.mixed_layout import MixedLayout
from trajectory_tools.datasets.mixing import Mixture
from trajectory_tools.schema.rows import JOINT, label
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.anchor_columns import SLIDING
from trajectory_tools.views.feeds import Feed, Start, Take
from trajectory_tools.views.reader import Batch, Reader, anchor_column

_AT_ONCE = 1 << 20
_TINY = np.finfo(np.float32).tiny


def mixed(mixture: Mixture, feeds: list[Feed], agent: Hashable) -> Feed:
    """`feeds` has one for each of the mixture's components."""
    if feeds[0].is_ragged:
        raise ValueError("a mixture of episodes needs one length: pass Episodes(max_length=...)")
    mixer = _Mixer(mixture, feeds, "" if agent is JOINT else label(agent))
    return dataclasses.replace(
        feeds[0],
        start=mixer.start,
        empty=mixer.layout.empty,
        live=[store for feed in feeds for store in feed.live],
        is_fixed=all(feed.is_fixed for feed in feeds),
    )


class _Mixer:
    def __init__(self, mixture: Mixture, feeds: list[Feed], label: str) -> None:
        self._components, self._feeds = mixture.components, feeds
        self._shares = [component.share for component in mixture.components]
        self._sources_at = shares.exactly if mixture.exact else shares.at_random
        empties = {one.number: feed.empty for one, feed in zip(mixture.components, feeds)}
        self.layout = MixedLayout(empties, label)
        prioritized = {feed.reader.store for feed in feeds if feed.reader.store.settings}
        if len(prioritized) > 1:
            raise ValueError("at most one source of a mixture may have priorities")
        self._settings = prioritized.pop().settings if prioritized else None

    def start(self, at: Start) -> Take:
        takes = [
            feed.start(at.branch(source)._replace(position=int(count)))
            for source, (feed, count) in enumerate(zip(self._feeds, self._drawn_before(at)))
        ]

        def take(positions: Array) -> Batch:
            sources = self._sources_at(self._shares, at, positions)
            parts, corrections = [], []
            for source in np.flatnonzero(np.bincount(sources)).tolist():
                drawn = takes[source](positions.compress(sources == source))
                corrections.append(self._amend(source, drawn))
                parts.append(self.layout.leaves(self._components[source].number, drawn))
            order = np.empty(len(sources), np.intp)
            order[sources.argsort(kind="stable")] = np.arange(len(sources))
            batch: Batch = self.layout.unflatten(
                [np.concatenate(leaf).take(order, axis=0) for leaf in zip(*parts)]
            )
            if self._settings is not None:  # Then batches are drawn one at a time.
                ratios = np.concatenate(corrections)[order]
                for info in _infos(batch):
                    info.weights[...] = (ratios / ratios.max()) ** self._settings.current_beta()
            return batch

        return take

    def _drawn_before(self, at: Start) -> Array:
        """How many items each source has given. Only a stream needs to know."""
        counts = np.zeros(len(self._feeds), np.int64)
        if any(feed.is_streamed for feed in self._feeds):
            for first in range(0, at.position, _AT_ONCE):
                positions = np.arange(first, min(first + _AT_ONCE, at.position))
                sources = self._sources_at(self._shares, at, positions)
                counts += np.bincount(sources, minlength=len(counts))
        return counts

    def _amend(self, source: int, batch: Batch) -> Array:
        """Gives one source's batch the mixture's probabilities and ids.

        Returns how much likelier each item would be without priorities.
        """
        reader, infos = self._feeds[source].reader, _infos(batch)
        chances = self._shares[source] * infos[0].probabilities.astype(np.float64)
        even_chances = chances.copy()
        if reader.store.settings is not None:
            with reader.store.lock:
                even_chances[:] = self._shares[source] / max(reader.anchors().count, 1)
        for other in range(len(self._feeds)):
            if other != source and self._may_share_items(source, other):
                anchors = _anchors(reader, infos[0].ids)
                its_chances, its_even_chances = _chances(self._feeds[other].reader, anchors)
                chances += self._shares[other] * its_chances
                even_chances += self._shares[other] * its_even_chances
        for info in infos:
            info.probabilities[...] = chances
            if self._settings is not None and reader.store.settings is None:
                info.ids[...] = -1
        ratios: Array = even_chances / np.maximum(chances, _TINY)
        return ratios

    def _may_share_items(self, first: int, second: int) -> bool:
        """Whether their ids name the same rows. Those of a stream name none."""
        feeds = self._feeds[first], self._feeds[second]
        if any(feed.is_streamed for feed in feeds):
            return False
        is_one_whole = self._components[first].part.whole is self._components[second].part.whole
        return is_one_whole or feeds[0].reader.store is feeds[1].reader.store


def _infos(batch: Batch) -> list[Any]:
    """A joint batch may have one for each agent."""
    return list(batch[1].values()) if isinstance(batch[1], dict) else [batch[1]]


def _anchors(reader: Reader, ids: Array) -> Array:
    if ids.ndim == 1:
        return ids
    column = anchor_column(reader.view, ids.shape[1])
    return ids[:, 0 if column == SLIDING else column]


def _chances(reader: Reader, ids: Array) -> tuple[Array, Array]:
    """That a reader draws each of these anchors: as it does, and as it would without priorities."""
    is_valid, store = reader.are_valid(ids), reader.store
    with store.lock:
        anchors = reader.anchors()
        even = is_valid / max(anchors.count, 1)
        if store.priorities is None or not anchors.tree().total:
            return even, even
        priorities = store.priorities.values[ids % store.capacity].astype(np.float64)
        return is_valid * priorities / anchors.tree().total, even
