"""`check`: finds what silently ruins training."""

from collections.abc import Sequence

from trajectory_tools.analysis.problems import Problem, problems_of
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.sources.source import Part, Source


def check(
    source: Source,
    *,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> list[Problem]:
    """Reads a source once, and looks for faults that silently ruin training.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        A `Problem` for each kind of fault that each agent has. Sound data gives an empty list.
    """
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    return problems_of(found)
