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
    """Several sources with their shares. `datasets.mix` makes one, for `datasets.sample`."""

    components: Sequence[Component]
    exact: bool


def mix(sources: Sequence[Source], weights: Sequence[float], *, exact: bool = False) -> Mixture:
    """Joins several sources into one, from which `datasets.sample` draws in proportion.

    A field that is float32 in one source and float64 in another becomes float32, and `policy_info`
    keeps only the fields that all have. At most one buffer may have priorities. The other sources'
    ids are then -1, which `update_priorities` ignores.

    Args:
        sources: Buffers, paths, `Files` or parts, with the same fields.
        weights: A number from 0 up for each source. They need not sum to 1.
        exact: Gives each source its share of every batch, rounded up or down so that it comes out
            right over time. Otherwise each item's source is drawn at random.

    Example:
        >>> expert, online = tt.from_arrays([1], [0]), tt.from_arrays([0], [0])
        >>> mixture = datasets.mix([expert, online], weights=[1, 3], exact=True)
        >>> items, info = next(iter(datasets.sample(mixture, tt.Windows(1), batch_size=32)))
        >>> int(np.sum(items.observation))
        8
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
