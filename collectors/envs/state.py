"""Whether, and how, PettingZoo's global `state()` is recorded."""

import warnings
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.values import checked
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array, Layout, Spec

_SMALL_BYTES = 16 << 10
_LARGEST_BOARD = 256  # A grid of more numbers than this counts as an image.


class GlobalState:
    """`wanted` is True, False, or None for a state that costs little and breaks nothing."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._layout = Layout(())
        self._has_warned = False

    def choose_spec(self, env: Any, observation_bytes: int) -> Any:
        """The spec of what will be recorded, from an environment that has just been reset."""
        if self._wanted is False:
            return ()
        try:
            layout = Layout.of(env.state(), outer_rank=0)
            if not layout.specs or layout.text_fields:
                raise ValueError("expected numbers from state()")
        except Exception as error:
            self._raise_if_wanted(error)
            return ()
        is_small = layout.row_bytes <= max(_SMALL_BYTES, 2 * observation_bytes)
        if self._wanted or (is_small and not any(map(_is_image, layout.specs))):
            self._layout = layout
        return self._layout.spec

    def read(self, env: Any, has_terminated: bool = False) -> list[Array]:
        """Once every agent `has_terminated`, learners multiply the state's value by 0. Many games
        have no state then, so zeros stand in: NaN would survive the product."""
        if not self._layout.specs:
            return []
        try:
            leaves: list[Array] = checked(JOINT, "", self._layout, env.state(), ())
        except Exception as error:
            self._raise_if_wanted(error)
            if has_terminated:
                return [spec.zeros(()) for spec in self._layout.specs]
            self._warn(error)
            return [_unknown(spec) for spec in self._layout.specs]
        return leaves

    def _raise_if_wanted(self, error: Exception) -> None:
        if self._wanted:
            raise ValueError(
                f"state=True, but the environment's state() failed with {error!r}. Make it work on "
                "every step, or leave state= out."
            ) from error

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the environment's state() failed with {error!r}. On such steps the global state "
                "is stored as NaN, or as the extreme value of an integer type. state=False leaves "
                "it out.",
                stacklevel=2,
            )


def _is_image(spec: Spec) -> bool:
    is_grid = len(spec.shape) >= (2 if spec.dtype == np.uint8 else 3)
    return is_grid and spec.size > _LARGEST_BOARD


def _unknown(spec: Spec) -> Array:
    """NaN, or the nearest that the dtype has to it."""
    if spec.dtype.kind == "f":
        return np.full(spec.shape, np.nan, spec.dtype)
    if spec.dtype.kind == "i":
        return np.full(spec.shape, np.iinfo(spec.dtype).min, spec.dtype)
    return ~spec.zeros(())
