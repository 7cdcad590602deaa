"""`select`: the episodes of a source that a function picks from its episode table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trajectory_tools.analysis.episode_table import columns_of
from trajectory_tools.analysis.team_table import team_table
from trajectory_tools.schema.display import counted
from trajectory_tools.schema.specs import Array
from trajectory_tools.sources.source import Part, Source


def select(source: Source, function: Callable[[dict[Any, Any]], ArrayLike]) -> Part:
    """Chooses among the episodes that a source has now.

    An episode of several agents is kept for all or for none, so the table has one line for it:
    `total_reward` is the sum over the agents, and `length` the longest. `table[agent]` has one
    agent's own columns for the same lines.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        function: Gets the columns of `tt.episode_table`, and returns True for each line to keep.

    Returns:
        A source with the chosen episodes. Nothing is copied, and a buffer's ids and priorities stay
        its own.

    Raises:
        ValueError: No episode is chosen.

    Example:
        >>> buffer = tt.from_arrays(np.zeros(10), np.zeros(10), episode_ends=[2, 10])
        >>> long = datasets.select(buffer, lambda table: table["length"] > 5)
        >>> tt.episode_table(long)["length"].tolist()
        [8]
    """
    if not callable(function):
        raise TypeError(
            f"expected a function of the episode table, found {type(function).__name__}. Pass "
            'one such as lambda table: table["length"] > 10.'
        )
    part = Part.of(source)
    with part.held_still():
        tables = {agent: series.episodes() for agent, series in part.series().items()}
    table = team_table(tables) if len(part.agents) > 1 else columns_of(tables[part.agents[0]])
    ids = table["id"].copy()
    if not len(ids):
        raise ValueError("there is no episode to select: the source is empty. Collect first.")
    mask = _checked(function(table), len(ids))
    chosen = np.setdiff1d(ids[mask], ids[~mask])  # The pieces of one episode share its id.
    if not len(chosen):
        raise ValueError(
            f"the selection is empty: it keeps none of the source's {counted(len(ids), 'episode')}"
            ". Loosen the condition; tt.episode_table shows what there is."
        )
    return Part(part.whole, part.episodes.choosing(chosen))


def _checked(result: ArrayLike, lines: int) -> Array:
    mask = np.asarray(result)
    if mask.dtype == bool and mask.shape == (lines,):
        return mask
    found = f"{mask.dtype}{list(mask.shape)}"
    fix = 'Compare a whole column, as in table["length"] > 10'
    if mask.dtype.kind in "iu":
        fix += f", or turn indices into a mask with np.isin(np.arange({lines}), indices)"
    elif mask.dtype.hasobject and mask.ndim:
        fix = "Metadata that some episodes lack has None for them: compare it, as in column == 1"
    elif mask.dtype.hasobject:
        found = type(result).__name__
    raise ValueError(
        f"expected a mask bool[{lines}] from the function, with a value for each episode, found "
        f"{found}. {fix}."
    )
