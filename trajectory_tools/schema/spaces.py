"""Gymnasium spaces as specs, for environments and for Minari datasets."""

from typing import Any

import numpy as np

from trajectory_tools.schema.specs import Spec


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
