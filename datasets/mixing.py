"""`mix`: several sources as one, from which `sample` draws in proportion."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.native import states_at
from trajectory_tools.views.feeds import Feed, Start, Take
from trajectory_tools.views.reader import Batch

_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Mixture:
    parts: Sequence[Part]
    weights: Sequence[float]


def mix(sources: Sequence[Source | Part], weights: Sequence[float]) -> Mixture:
    """A source for `sample` that takes each item from one of several, in proportion to `weights`.

    At most one may have priorities. The others' ids are then -1, which `update_priorities` ignores.
    """
    are_sound = all(0 <= weight < np.inf for weight in weights) and sum(weights) > 0
    if len(sources) != len(weights) or not are_sound:
        raise ValueError(
            f"expected a weight from 0 up for each of {len(sources)} sources, found {weights}"
        )
    return Mixture(
        [Part.of(source) for source, weight in zip(sources, weights) if weight],
        [weight / sum(weights) for weight in weights if weight],
    )


def mixed(feeds: list[Feed], weights: Sequence[float]) -> Feed:
    if feeds[0].is_ragged:
        raise ValueError("a mixture of episodes needs one length: pass Episodes(max_length=...)")
    item_layouts = [Layout.of(feed.empty[0]) for feed in feeds]
    for number, layout in enumerate(item_layouts):
        if difference := item_layouts[0].difference(layout):
            raise ValueError(f"source {number} of the mixture differs from the first: {difference}")
    are_prioritized = [any(store.settings for store in feed.live) for feed in feeds]
    if sum(are_prioritized) > 1:
        raise ValueError("at most one source of a mixture may have priorities")
    layouts = [Layout.of(feed.empty) for feed in feeds]

    edges = np.cumsum(weights[:-1]) * 2.0**64

    def sources_at(seed: int, positions: Array) -> Array:
        return edges.searchsorted(states_at(seed, positions).astype(np.float64), "right")

    def drawn_before(at: Start) -> Array:
        """How many items each source has given. Only a stream needs to know."""
        counts = np.zeros(len(feeds), np.int64)
        for first in range(0, at.position, _AT_ONCE) if any(f.is_streamed for f in feeds) else ():
            positions = np.arange(first, min(first + _AT_ONCE, at.position))
            counts += np.bincount(sources_at(at.seed, positions), minlength=len(feeds))
        return counts

    def start(at: Start) -> Take:
        takes = [
            feed.start(at.branch(number)._replace(position=int(count)))
            for number, (feed, count) in enumerate(zip(feeds, drawn_before(at)))
        ]

        def leaves_of(number: int, positions: Array) -> list[Array]:
            items, info = takes[number](positions)
            # The agents of a joint batch share these arrays.
            shared: Any = next(iter(info.values())) if isinstance(info, dict) else info
            if any(are_prioritized) and not are_prioritized[number]:
                shared.ids[...] = -1
            shared.probabilities[...] *= weights[number]
            return layouts[0].arranged(layouts[number].leaves((items, info)), layouts[number])

        def take(positions: Array) -> Batch:
            sources = sources_at(at.seed, positions)
            parts = [leaves_of(n, positions[sources == n]) for n in np.unique(sources).tolist()]
            order = sources.argsort(kind="stable").argsort()
            leaves = [np.concatenate(leaf)[order] for leaf in zip(*parts)]
            batch: Batch = layouts[0].unflatten(leaves)
            return batch

        return take

    live = [store for feed in feeds for store in feed.live]
    is_fixed = all(feed.is_fixed for feed in feeds)
    return dataclasses.replace(feeds[0], start=start, live=live, is_fixed=is_fixed)
