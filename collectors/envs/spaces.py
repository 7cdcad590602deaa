"""The specs of actions and of their masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import MASK
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.spaces import bounded, spec_of
from trajectory_tools.schema.specs import Layout


def action_spec_of(space: Any) -> tuple[Any, list[Any]]:
    """Discrete actions count from 0. Also returns what to add to each leaf for the environment."""

    def starts(space: Any) -> Any:
        parts = getattr(space, "spaces", None)
        if isinstance(parts, Mapping):
            return {key: starts(part) for key, part in parts.items()}
        return getattr(space, "start", 0) if parts is None else tuple(map(starts, parts))

    layout = Layout(spec_of(space, "the action"))
    shifts = [start if np.any(start) else None for start in layout.leaves(starts(space))]
    specs = [
        spec if start is None else bounded(spec.shape, spec.dtype, 0, spec.maximum - start)
        for spec, start in zip(layout.specs, shifts)
    ]
    return layout.unflatten(specs), shifts


def mask_spec(mask: Any, outer_rank: int = 0) -> Any:
    """The spec of a mask found in an info: one array, or a tuple of them."""
    parts = tuple(map(np.asarray, mask)) if isinstance(mask, tuple) else np.asarray(mask)
    return map_leaves(lambda part: bounded(part.shape[outer_rank:], part.dtype, 0, 1), parts)


def with_mask(observation: Any, mask: Any) -> dict[Any, Any]:
    """Moves an info's mask into the observation, which is all that policies and learners see."""
    if isinstance(observation, Mapping):
        return {**observation, MASK: mask}
    return {"observation": observation, MASK: mask}
