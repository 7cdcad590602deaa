"""`mix`: several sources as one, from which `sample` draws in proportion."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.views.feeds import Feed, Take
from trajectory_tools.views.reader import Batch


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


def mixed(feeds: list[Feed], weights: Sequence[float], seed: int | None) -> Feed:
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

    def start() -> Take:
        takes, random = [feed.start() for feed in feeds], np.random.default_rng(seed)

        def leaves_of(number: int, count: int) -> list[Array]:
            items, info = takes[number](count)
            # The agents of a joint batch share these arrays.
            shared: Any = next(iter(info.values())) if isinstance(info, dict) else info
            if any(are_prioritized) and not are_prioritized[number]:
                shared.ids[...] = -1
            shared.probabilities[...] *= weights[number]
            return layouts[0].arranged(layouts[number].leaves((items, info)), layouts[number])

        def take(count: int) -> Batch:
            counts, order = random.multinomial(count, weights), random.permutation(count)
            parts = [leaves_of(number, int(size)) for number, size in enumerate(counts) if size]
            leaves = [np.concatenate(leaf)[order] for leaf in zip(*parts)]
            batch: Batch = layouts[0].unflatten(leaves)
            return batch

        return take

    live = [store for feed in feeds for store in feed.live]
    return dataclasses.replace(feeds[0], start=start, live=live)
