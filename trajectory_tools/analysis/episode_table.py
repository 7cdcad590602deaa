"""`episode_table`: a source's episodes as NumPy columns."""

from collections.abc import Hashable, Mapping, Sequence
from typing import overload

import numpy as np

from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.specs import TEXT, Array
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store import episodes
from trajectory_tools.store.episodes import EpisodeTable

Columns = dict[str, Array]
_RLDS_PREFIX = "episode_metadata/"


@overload
def episode_table(source: ReplayBuffer) -> Columns: ...


@overload
def episode_table(
    source: Source,
    *,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Columns | dict[Hashable, Columns]: ...


def episode_table(
    source: Source,
    *,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Columns | dict[Hashable, Columns]:
    """Lists a source's episodes, in the order in which `single_pass` gives `Episodes()`.

    The columns are `id`, `length` in real actions, `total_reward`, `ending`, and `metadata/<name>`
    for each value that some episode has. `ending` is "terminated" or "truncated" for a whole
    episode, "open" for the newest of a stream while it is unfinished, and otherwise "cut".

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        A dict of NumPy columns, with a line for each episode. For several agents, a dict of such
        dicts by agent.
    """
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    tables = {agent: columns_of(series.episodes()) for agent, series in found.items()}
    return tables if len(tables) > 1 else next(iter(tables.values()))


def columns_of(table: EpisodeTable) -> Columns:
    columns = {name: table.lines[name].copy() for name in ("id", "length", "total_reward")}
    columns["ending"] = episodes.endings(table.lines)
    return columns | metadata_columns(columns["id"], table.metadata)


def metadata_columns(ids: Array, metadata: Mapping[int, Metadata]) -> Columns:
    columns, by_line = {}, [metadata.get(episode, {}) for episode in ids.tolist()]
    names = sorted(set().union(*by_line))
    for name in names:
        column = columns[f"metadata/{name}"] = _column([values.get(name) for values in by_line])
        short = name.removeprefix(_RLDS_PREFIX)
        if short not in names:
            columns[f"metadata/{short}"] = column
    return columns


def _column(values: list[Array | None]) -> Array:
    """Values that differ in shape or type, or that some episodes lack, are objects and None."""
    arrays = [None if value is None else _decoded(value) for value in values]
    present = [array for array in arrays if array is not None]
    forms = {(array.shape, array.dtype.kind) for array in present}
    is_numbers = all(kind in "bif" for _, kind in forms) and len({s for s, _ in forms}) == 1
    if len(present) == len(arrays) and (len(forms) == 1 or is_numbers):
        return np.stack(present)
    column = np.full(len(arrays), None, object)
    for line, array in enumerate(arrays):
        if array is not None:
            column[line] = array if array.ndim else array.item()
    return column


def _decoded(array: Array) -> Array:
    """Strings as `str`, unless they are not UTF-8."""
    if array.dtype != TEXT:
        return array
    try:
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        return array
