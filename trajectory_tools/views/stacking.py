"""Agents with equal specs on one axis."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Transition
from trajectory_tools.store.gather import Pick
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.index import slot_of
from trajectory_tools.store.native import kernel
from trajectory_tools.views.chunks import Chunks
from trajectory_tools.views.episodes import Episodes
from trajectory_tools.views.reader import Gathered, Reader
from trajectory_tools.views.rollouts import Rollouts
from trajectory_tools.views.sequences import Sequences
from trajectory_tools.views.steps import Steps
from trajectory_tools.views.transitions import Transitions
from trajectory_tools.views.windows import Windows

_OUR_VIEWS = (Chunks, Episodes, Rollouts, Sequences, Steps, Transitions, Windows)
"""They finish their items without the row index, unless an episode ends on an action."""


def refuse_unequal(readers: Mapping[Any, Reader]) -> None:
    (first, reader), *others = readers.items()
    layout = reader.selected_layout()
    for agent, other in others:
        if other.store.known_ring().layout.difference(reader.store.known_ring().layout):
            if difference := layout.difference(other.selected_layout()):
                raise ValueError(
                    f"stack=True needs agents with equal specs, and {agent!r} differs from "
                    f"{first!r}: {difference}. Choose a team with agents=[...]."
                )


def can_gather_at_once(readers: list[Reader]) -> bool:
    """Whether one plan can copy from all their rings, which spares a call for each agent."""
    view, first = readers[0].view, readers[0].store.known_ring()
    if type(view) not in _OUR_VIEWS or view.waits_for_end:
        return False
    rings = (reader.store.known_ring() for reader in readers)
    return all(
        ring.columns.is_one_array
        and not ring.index.has_real_ends
        and (ring.layout.names, ring.columns.offsets) == (first.layout.names, first.columns.offsets)
        for ring in rings
    )


def gather_at_once(readers: list[Reader], grids: list[Array]) -> Gathered:
    """As `[B * agents, ...]`."""
    rings = [reader.store.known_ring() for reader in readers]
    table = np.array(
        [
            (ring.columns.packed.ctypes.data, ring.index.capacity, ring.index.oldest)
            for ring in rings
        ]
    )
    grid, offsets = _interleaved(np.array(grids), table, rings[0].columns.packed.shape[1])
    gathered = readers[0].gather(rings[0], grid, offsets=offsets)
    for ring in rings:
        ring.check_after_reading()
    return gathered


@kernel
def _interleaved(grids: Array, rings: Array, row_bytes: int) -> tuple[Array, Array]:
    """One grid, and how far each cell's row lies from the first ring's memory."""
    agents, count, columns = grids.shape
    grid = np.empty((count * agents, columns), np.int64)
    offsets = np.zeros(grid.size, np.int64)
    origins = rings[:, 2] - rings[:, 2] % rings[:, 1]
    for item in range(count):
        for agent in range(agents):
            line = item * agents + agent
            for column in range(columns):
                cell = grid[line, column] = grids[agent, item, column]
                if cell != ABSENT:
                    slot = slot_of(max(cell, ~cell), origins[agent], rings[agent, 1])
                    offsets[line * columns + column] = (
                        rings[agent, 0] - rings[0, 0] + slot * row_bytes
                    )
    return grid, offsets


def interleave(parts: list[Gathered]) -> Gathered:
    """Each agent's `[B, ...]` as `[B * agents, ...]`."""

    def leaf(*arrays: Array) -> Array:
        return np.stack(arrays, axis=1).reshape(len(arrays[0]) * len(arrays), *arrays[0].shape[1:])

    stacked: Any = optree.tree_map(leaf, *parts)  # type: ignore[arg-type]
    return stacked  # type: ignore[no-any-return]


def with_agent_axis(gathered: Gathered, agents: int, picks: Any) -> Gathered:
    """`[B * agents, ...]` as `[B, agents, ...]`, or with a time axis as `[B, T, agents, ...]`."""

    def shaped(leaf: Array, has_time: bool = False) -> Array:
        leaf = leaf.reshape(len(leaf) // agents, agents, *leaf.shape[1:])
        return np.ascontiguousarray(leaf.swapaxes(1, 2)) if has_time else leaf

    def like_its_pick(leaf: Array, pick: Pick) -> Array:
        return shaped(leaf, pick.span.length is not None)

    items, ids, mask, *future = gathered
    is_as_picked = optree.tree_structure(items) == optree.tree_structure(picks)
    if isinstance(items, Transition) or not is_as_picked:  # A history is part of an observation.
        items = optree.tree_map(shaped, items)
    else:
        items = optree.tree_map(like_its_pick, items, picks)
    like_mask = functools.partial(shaped, has_time=mask.ndim > 1)
    if future:
        *of_goals, returns = future
        future = [*map_leaves(shaped, of_goals), map_leaves(like_mask, returns)]
    return items, ids, like_mask(mask), *future
