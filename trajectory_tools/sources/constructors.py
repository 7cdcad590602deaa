"""Trajectories from data of other shapes."""

from typing import Any

import numpy as np
import optree

from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, LAST, MID
from trajectory_tools.schema.specs import Array, Layout, as_array
from trajectory_tools.schema.trajectories import Trajectory


def from_transitions(
    states: Any,
    actions: Any,
    next_states: Any,
    rewards: Any = None,
    terminated: Any = None,
    truncated: Any = None,
) -> Any:
    """Makes N transitions into a `Trajectory [N, 2]`: each action's row, and the row after it.

    Missing rewards are NaN, so that they cannot pass for real ones. The second row's action is
    zero. Its reward is 0 if it is a boundary row, and otherwise unknown, so NaN.
    """
    states, actions, next_states = map(_arrays, (states, actions, next_states))
    layout = Layout.of({"state": states, "action": actions})
    count = len(layout.flatten({"state": states, "action": actions})[0])
    try:
        following = layout.flatten({"state": next_states, "action": actions})
    except ValueError as error:
        raise ValueError(f"next_states must be like states: {error}") from None

    states = layout.unflatten(layout.leaves({"state": states, "action": actions}))["state"]
    next_states = layout.unflatten(following)["state"]

    def column(name: str, values: Any, default: float, dtype: Any) -> Array:
        array = np.full(count, default, dtype) if values is None else np.asarray(values, dtype)
        if array.shape != (count,):
            raise ValueError(f"{name}: expected shape ({count},), found {array.shape}")
        return array

    def pair(first: Any, second: Any, dtype: Any = None) -> Array:
        return np.stack(np.broadcast_arrays(first, second), axis=1, dtype=dtype)

    stops = column("terminated", terminated, False, bool)
    over = stops | column("truncated", truncated, False, bool)
    kind = np.where(over, LAST, MID)
    return Trajectory(
        step_type=pair(FIRST, kind, np.int32),
        observation=optree.tree_map(pair, states, next_states),
        action=map_leaves(lambda action: pair(action, np.zeros_like(action)), actions),
        policy_info=(),
        next_step_type=pair(kind, np.where(over, FIRST, MID), np.int32),
        reward=pair(
            column("rewards", rewards, np.nan, np.float32), np.where(over, 0, np.nan), np.float32
        ),
        discount=pair(~stops, 1, np.float32),
    )


def _arrays(nest: Any) -> Any:
    """Lists hold the N values; dicts and tuples are structure."""
    if isinstance(nest, dict):
        return {key: _arrays(value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        parts = [_arrays(part) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
    return as_array(nest)
