"""`mix`: several sources as one, from which `sample` draws in proportion."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.source import Part, Source


class Component(NamedTuple):
    number: int  # Its place in the user's list.
    part: Part
    share: float


@dataclasses.dataclass(frozen=True)
class Mixture:
    components: Sequence[Component]
    exact: bool


def mix(sources: Sequence[Source], weights: Sequence[float], *, exact: bool = False) -> Mixture:
    """A source for `sample` that takes each item from one of several, in proportion to `weights`.

    With `exact`, each source has its share of every batch, rounded up or down so that it comes out
    right over time. A field that is float32 in one source and float64 in another is float32, and
    `policy_info` keeps only the fields that all have.

    At most one buffer may have priorities. The other sources' ids are then -1, which
    `update_priorities` ignores.
    """
    are_sound = all(0 <= weight < np.inf for weight in weights) and sum(weights) > 0
    if len(sources) != len(weights) or not are_sound:
        raise ValueError(
            f"expected a weight from 0 up for each of {len(sources)} sources, found {weights}"
        )
    components: list[Component] = []
    total = sum(map(float, weights))
    for number, (source, weight) in enumerate(zip(sources, weights)):
        if weight:
            _add(components, Component(number, Part.of(source), float(weight) / total))
    return Mixture(components, exact)


def _add(components: list[Component], new: Component) -> None:
    """A source that is named twice counts once. Parts of one source get the same `whole`."""
    for place, known in enumerate(components):
        if _have_same_rows(known.part, new.part):
            if known.part.episodes == new.part.episodes:
                components[place] = known._replace(share=known.share + new.share)
                return
            new = new._replace(part=Part(known.part.whole, new.part.episodes))
    components.append(new)


def _have_same_rows(first: Part, second: Part) -> bool:
    if isinstance(first.whole, Files) and isinstance(second.whole, Files):
        return _description(first.whole) == _description(second.whole)
    return first.whole == second.whole


def _description(files: Files) -> object:
    rows = {agent: series.rows for agent, series in files.series.items()}
    return list(map(paths.canonical, files.paths)), files.options, rows
