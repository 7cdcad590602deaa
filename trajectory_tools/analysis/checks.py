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
    """The problems of a source; none if the data is sound. Keywords are of `Files`."""
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    return problems_of(found)
