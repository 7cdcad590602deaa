"""Sources made from other sources: a part of one, or a mixture of several."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Layout
from trajectory_tools.sources import sources
from trajectory_tools.sources.files import Files
from trajectory_tools.store.anchors import Share
from trajectory_tools.store.store import Store
from trajectory_tools.views.feeds import Feed, Take
from trajectory_tools.views.reader import EVERYTHING, Batch


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a source's episodes."""

    whole: Files | dict[Hashable, Store]
    share: Share = EVERYTHING

    @property
    def agents(self) -> list[Hashable]:
        found = self.whole.series if isinstance(self.whole, Files) else self.whole
        return [agent for agent in found if agent is not JOINT]

    @classmethod
    def of(cls, source: "sources.Source | Part", **options: Any) -> "Part":
        if not isinstance(source, Part):
            return cls(sources.resolve(source, **options))
        sources.refuse_options(options)
        return source


@dataclasses.dataclass(frozen=True)
class Mixture:
    parts: Sequence[Part]
    weights: Sequence[float]


def split(
    source: sources.Source | Part, validation: float = 0.1, seed: int = 0
) -> tuple[Part, Part]:
    """Two sources, for training and for validation, with no episode in common.

    An episode's side depends on its id and the seed alone. It is the same for every agent, and
    stays the same as a buffer turns or a run is appended to.
    """
    if not 0 < validation < 1:
        raise ValueError(f"validation must be a fraction between 0 and 1, found {validation}")
    part = Part.of(source)
    share = part.share._replace(seed=seed) if part.share == EVERYTHING else part.share
    edge = share.high - validation * (share.high - share.low)
    return Part(part.whole, share._replace(high=edge)), Part(part.whole, share._replace(low=edge))


def mix(parts: Sequence[sources.Source | Part], weights: Sequence[float]) -> Mixture:
    """A source for `sample` that takes each item from one of several, in proportion to `weights`.

    At most one may have priorities. The others' ids are then -1, which `update_priorities` ignores.
    """
    if len(parts) != len(weights) or not all(0 <= w < np.inf for w in weights) or not sum(weights):
        raise ValueError(
            f"expected a weight from 0 up for each of {len(parts)} sources, found {weights}"
        )
    chosen = [(Part.of(part), weight) for part, weight in zip(parts, weights) if weight]
    return Mixture([part for part, _ in chosen], [weight / sum(weights) for _, weight in chosen])


def mixed(feeds: list[Feed], weights: Sequence[float], seed: int | None) -> Feed:
    if feeds[0].ragged:
        raise ValueError("a mixture of episodes needs one length: pass Episodes(max_length=...)")
    layout = Layout.of(feeds[0].empty[0])
    for number, feed in enumerate(feeds):
        if difference := layout.difference(Layout.of(feed.empty[0])):
            raise ValueError(f"source {number} of the mixture differs from the first: {difference}")
    prioritized = [any(store.settings for store in feed.live) for feed in feeds]
    if sum(prioritized) > 1:
        raise ValueError("at most one source of a mixture may have priorities")
    layouts = [Layout.of(feed.empty) for feed in feeds]

    def start() -> Take:
        takes, random = [feed.start() for feed in feeds], np.random.default_rng(seed)

        def leaves(number: int, count: int) -> list[Any]:
            batch = takes[number](count)
            info = batch[1]
            for own in info.values() if isinstance(info, dict) else [info]:
                if any(prioritized) and not prioritized[number]:
                    own.ids[...] = -1
            for own in [next(iter(info.values()))] if isinstance(info, dict) else [info]:
                own.probabilities[...] *= weights[number]  # Agents of a joint batch share them.
            return layouts[0].arranged(layouts[number].leaves(batch), layouts[number])

        def take(count: int) -> Batch:
            counts, order = random.multinomial(count, weights), random.permutation(count)
            batches = [leaves(number, int(n)) for number, n in enumerate(counts) if n]
            return layouts[0].unflatten([np.concatenate(leaf)[order] for leaf in zip(*batches)])

        return take

    live = [store for feed in feeds for store in feed.live]
    return dataclasses.replace(feeds[0], start=start, live=live)
