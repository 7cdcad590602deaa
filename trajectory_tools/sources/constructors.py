"""Trajectories from data of other shapes."""

from typing import Any

import numpy as np
import optree
from numpy.typing import ArrayLike

from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import FIRST, LAST
from trajectory_tools.schema.specs import Array, Layout, Nest, Spec, as_array
from trajectory_tools.schema.trajectories import Trajectory


def from_transitions(
    states: Nest,
    actions: Nest,
    next_states: Nest,
    rewards: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
) -> Trajectory:
    """Makes N unrelated transitions into N episodes of one action each.

    Args:
        states: The observations that the actions were taken on, `[N, ...]` or a nest of such.
        actions: The actions, `[N, ...]` or a nest of such.
        next_states: The observations that the actions led to, like `states`.
        rewards: `[N]`. Missing rewards are NaN, so that they cannot pass for real ones.
        terminated: `[N]`, true where the action terminated its episode. The discount is 0 there,
            and otherwise 1.
        truncated: `[N]`, true where a time limit ended the episode. The discount stays 1.

    Returns:
        A NumPy `Trajectory [N, 2]`. Each line has the action's row, and a boundary row that holds
        the next state.
    """
    before, after = (_arrays({"state": one, "action": actions}) for one in (states, next_states))
    layout = Layout.of(before)
    before = layout.unflatten(layout.flatten(before))
    try:
        after = layout.unflatten(layout.flatten(after))
    except ValueError as error:
        raise ValueError(f"next_states must be like states: {error}") from None
    count = len(layout.leaves(before)[0])

    def column(name: str, values: ArrayLike | None, default: float, dtype: type) -> Array:
        array: Array = np.asarray(np.full(count, default) if values is None else values, dtype)
        if array.shape != (count,):
            raise ValueError(f"{name}: expected shape ({count},), found {array.shape}")
        return array

    def pair(first: Any, second: Any, dtype: type | None = None) -> Array:
        return np.stack(np.broadcast_arrays(first, second), axis=1, dtype=dtype)

    def with_filler(action: Array) -> Array:
        return pair(action, Spec(action.shape, action.dtype).zeros(()))

    stops = column("terminated", terminated, False, bool)
    is_over = stops | column("truncated", truncated, False, bool)
    filler = np.where(is_over | (rewards is not None), 0, np.nan)
    return Trajectory(
        step_type=pair(np.full(count, FIRST), LAST, np.int32),
        observation=optree.tree_map(pair, before["state"], after["state"]),
        action=nests.map_leaves(with_filler, before["action"]),
        policy_info=(),
        next_step_type=pair(np.full(count, LAST), FIRST, np.int32),
        reward=pair(column("rewards", rewards, np.nan, np.float32), filler, np.float32),
        discount=pair(~stops, 1, np.float32),
    )


def _arrays(nest: Any) -> Any:
    """Lists hold the N values; dicts and tuples are structure."""
    return nests.map_with_paths(lambda _, leaf: as_array(leaf), nest, lists_are_leaves=True)
