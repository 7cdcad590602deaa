"""Gymnasium spaces as specs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import MASK
from trajectory_tools.specs import Layout, Spec, map_leaves


def spec_of(space: Any, path: str) -> Any:
    """Goes by class name, so that old `gym` spaces work too."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Dict" in kinds:
        return {key: spec_of(part, f"{path}/{key}") for key, part in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(spec_of(part, f"{path}/{i}") for i, part in enumerate(space.spaces))
    start = getattr(space, "start", 0)
    if "Box" in kinds:
        low, high = space.low, space.high
    elif "Discrete" in kinds:
        low, high = start, start + space.n - 1
    elif "MultiDiscrete" in kinds:
        low, high = start, start + space.nvec - 1
    elif "MultiBinary" in kinds:
        low, high = 0, 1
    else:
        raise ValueError(
            f"{path} is a {type(space).__name__} space, which has no fixed shape and cannot be "
            "stored. Encode it as a Box in a wrapper."
        )
    return bounded(tuple(space.shape), space.dtype, low, high)


def bounded(shape: tuple[int, ...], dtype: Any, low: Any, high: Any) -> Spec:
    """Bounds that are the same everywhere become scalars, as DQN needs; infinite ones, none."""
    low, high = np.asarray(low, dtype), np.asarray(high, dtype)
    if not low.size or low.dtype == bool or (np.isinf(low).all() and np.isinf(high).all()):
        return Spec(shape, np.dtype(dtype))
    low, high = (b.flat[0] if (b == b.flat[0]).all() else b for b in (low, high))
    if low.dtype == np.uint8 and shape:  # On NumPy 2, TF-Agents overflows on a scalar 255.
        low, high = np.atleast_1d(low, high)
    return Spec(shape, np.dtype(dtype), low, high)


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
