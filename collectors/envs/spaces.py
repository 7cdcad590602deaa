"""The specs of actions and of their masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import MASK
from trajectory_tools.schema.nests import Path, map_leaves
from trajectory_tools.schema.spaces import bounded, spec_of
from trajectory_tools.schema.specs import Layout


def action_spec_of(space: Any) -> tuple[Any, list[Any]]:
    """Discrete actions count from 0. Also returns what to add to each leaf for the environment."""
    layout = Layout(spec_of(space, "the action"))
    shifts = [_start_at(space, path) for path in layout.paths]
    specs = [
        spec if start is None else bounded(spec.shape, spec.dtype, 0, spec.maximum - start)
        for spec, start in zip(layout.specs, shifts)
    ]
    return layout.unflatten(specs), shifts


def _start_at(space: Any, path: Path) -> Any:
    """The first value of a discrete space, or None where there is nothing to add."""
    for key in path:
        space = space.spaces[key]
    start = getattr(space, "start", 0)
    return start if np.any(start) else None


def mask_spec(mask: Any, outer_rank: int = 0) -> Any:
    """The spec of a mask found in an info: one array, or a tuple of them."""
    parts = tuple(map(np.asarray, mask)) if isinstance(mask, tuple) else np.asarray(mask)
    return map_leaves(lambda part: bounded(part.shape[outer_rank:], part.dtype, 0, 1), parts)


def with_mask(observation: Any, mask: Any) -> dict[Any, Any]:
    """Moves an info's mask into the observation, which is all that policies and learners see."""
    if isinstance(observation, Mapping):
        return {**observation, MASK: mask}
    return {"observation": observation, MASK: mask}
