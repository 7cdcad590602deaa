"""`split`: a source as two, for training and for validation."""

import itertools

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.display import counted
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.filters import Side


def split(source: Source, validation: float = 0.1, seed: int = 0) -> tuple[Part, Part]:
    """Divides a source's episodes between training and validation.

    An episode's side depends on its id and the seed alone. It is the same for every agent, and
    stays the same as a buffer gets more rows or a run is appended to.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        validation: The chance that an episode is for validation, between 0 and 1.
        seed: Decides the sides. Splits with different seeds are independent.

    Returns:
        `(training, validation)`, two sources with no episode in common.

    Raises:
        ValueError: The source has episodes, and one side would get none.
    """
    if not 0 < validation < 1:
        raise ValueError(f"validation must be a fraction between 0 and 1, found {validation}")
    seed, part = whole_number("seed", seed, least=0, most=None), Part.of(source)

    def side(is_validation: bool) -> Part:
        splits = (*part.episodes.splits, Side(float(validation), seed, is_validation))
        return Part(part.whole, part.episodes._replace(splits=splits))

    _refuse_empty_side(part, side(is_validation=True))
    return side(is_validation=False), side(is_validation=True)


def _refuse_empty_side(part: Part, validation: Part) -> None:
    """Reads only as far as the first episode of each side."""
    if isinstance(part.whole, dict):
        part = Part({a: store for a, store in part.whole.items() if len(store)}, part.episodes)
    sides: set[bool] = set()
    seen: set[int] = set()
    for series in part.agents_series().values():
        for block in itertools.chain(*series.outline()):
            episodes = block.row_info["episode"]
            sides.update(validation.episodes.mask(episodes).tolist())
            seen.update(episodes.tolist())
            if len(sides) == 2:
                return
    if sides:
        raise ValueError(
            f"the split leaves no episode for {'training' if True in sides else 'validation'}, as "
            f"the source has only {counted(len(seen), 'episode')}. Collect more, or change "
            "validation or seed. A copy of one side of an earlier split needs another seed."
        )
