"""How one field is normalised: `(value - centre) / width`, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from trajectory_tools.datasets.moments import Statistics
from trajectory_tools.datasets.quantiles import LARGEST_FIELD
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array

Mode = Literal["mean_std", "quantiles", "min_max"]
MODES = ("mean_std", "quantiles", "min_max")
PARTS = ("observation", "action", "reward")

_HEADROOM = 16  # Values are divided by this first, so that no difference of two overflows.
_LEAST_WIDTH = 1e-305  # TensorFlow takes numbers not far below this for zero.


class Scale(NamedTuple):
    centre: Array
    width: Array
    dtype: tf.DType | None  # The field's in the source, if the statistics say.
    may_be_zero: bool  # Whether a real row may be all zero.

    def forward(self, values: tf.Tensor) -> tf.Tensor:
        small = tf.cast(values, tf.float64) / _HEADROOM
        # A graph would merge two plain divisions into one reciprocal, which may underflow.
        scaled = tf.math.divide_no_nan(small - self.centre / _HEADROOM, self.width / _HEADROOM)
        return _like(values, scaled)

    def inverse(self, values: tf.Tensor) -> tf.Tensor:
        small = tf.cast(values, tf.float64) * (self.width / _HEADROOM) + self.centre / _HEADROOM
        return _like(values, small * _HEADROOM)


def _like(values: tf.Tensor, results: tf.Tensor) -> tf.Tensor:
    """The results in the values' dtype. A finite value's stops at the end of that dtype's range."""
    most = float(values.dtype.max)
    limited = tf.cast(tf.clip_by_value(results, -most, most), values.dtype)
    return tf.where(tf.math.is_finite(values), limited, values)


def stacked(scales: Sequence[Scale], gap: int) -> Scale:
    """For values whose axis of agents is `gap` axes before the field's own."""
    shape = (len(scales), *[1] * gap, *scales[0].centre.shape)
    return Scale(
        np.reshape([scale.centre for scale in scales], shape),
        np.reshape([scale.width for scale in scales], shape),
        scales[0].dtype,
        any(scale.may_be_zero for scale in scales),
    )


def is_within(path: Path, name: str) -> bool:
    return f"{path_name(path)}/".startswith(f"{name}/")


class Scales:
    """Those of one agent's chosen fields."""

    def __init__(
        self, statistics: Statistics, mode: Mode, masks: Mapping[str, ArrayLike], label: str
    ) -> None:
        self._statistics, self._mode, self._masks, self.label = statistics, mode, masks, label
        self._found: dict[Path, Scale] = {}
        self.paths = [path for path, _ in nests.walk(statistics.mean) if path[0] in PARTS]

    def __getitem__(self, path: Path) -> Scale:
        if path not in self.paths:
            raise ValueError(
                f"{self.label}the items have the field {path_name(path)!r}, and the statistics "
                f"{[path_name(known) for known in self.paths]}. Compute them from the same source."
            )
        if path not in self._found:
            self._found[path] = self._scale(path)
        return self._found[path]

    def dtype(self, path: Path) -> tf.DType | None:
        """Rewards that are whole numbers count as float32, since sums of them are scaled too."""
        dtype = None
        if self._statistics.dtype is not None and path in self.paths:
            dtype = tf.as_dtype(nests.value_at(self._statistics.dtype, path))
        if path[0] == "reward" and dtype != tf.float64 and dtype != tf.float16:
            return tf.float32
        return dtype

    def _scale(self, path: Path) -> Scale:
        dtype, zero_rows = self.dtype(path), self._statistics.zero_rows
        # A width below the dtype's resolution at the centre is rounding, not signal.
        resolution = 0 if dtype == tf.float64 else float(np.finfo(np.float32).eps)
        with np.errstate(invalid="ignore"):  # A dimension may have had no finite value.
            centre, width = self._centre_and_width(path, resolution)
        is_scaled = np.isfinite(centre) & np.isfinite(width) & self._mask(path, centre.shape)
        fallback = np.where(width > 0, np.maximum(abs(centre), 1), 1)
        width = np.where(_is_signal(centre, width, resolution), width, fallback)
        return Scale(
            np.where(is_scaled & (path[0] != "reward"), centre, 0),
            np.where(is_scaled, width, 1),
            dtype,
            zero_rows is None or bool(nests.value_at(zero_rows, path)),
        )

    def _centre_and_width(self, path: Path, resolution: float) -> tuple[Array, Array]:
        def at(row: Any) -> Array:
            return np.asarray(nests.value_at(row, path), np.float64)

        def between(low: Array, high: Array) -> tuple[Array, Array]:
            if path[0] == "reward":
                return np.zeros(low.shape), np.maximum(abs(low), abs(high))
            return low / 2 + high / 2, high / 2 - low / 2

        statistics = self._statistics
        if self._mode == "mean_std":
            return at(statistics.mean), at(statistics.std)
        extremes = between(at(statistics.min), at(statistics.max))
        if self._mode == "min_max":
            return extremes
        if not statistics.quantiles or at(statistics.q01).shape != at(statistics.min).shape:
            raise ValueError(
                f"{self.label}field {path_name(path)!r} has no quantiles, which need a field of at "
                f"most {LARGEST_FIELD:,} values. Name the others in fields=, or use another mode."
            )
        inner = between(at(statistics.q01), at(statistics.q99))
        # A dimension that rarely moves has equal quantiles.
        centre, width = np.where(_is_signal(*inner, resolution), inner, extremes)
        return centre, width

    def _mask(self, path: Path, shape: tuple[int, ...]) -> Array:
        is_scaled = np.ones(shape, bool)
        for name, given in self._masks.items():
            if is_within(path, name):
                mask = np.asarray(given)
                if mask.dtype != bool or mask.shape != shape[len(shape) - mask.ndim :]:
                    raise ValueError(
                        f"{self.label}field {path_name(path)!r}: expected a mask of bool"
                        f"{list(shape)}, found {mask.dtype}{list(mask.shape)}. Give True for each "
                        "dimension to normalise, and False for each to leave alone."
                    )
                is_scaled &= mask
        return is_scaled


def _is_signal(centre: Array, width: Array, resolution: float) -> Array:
    is_signal: Array = width > np.maximum(resolution * abs(centre), _LEAST_WIDTH)
    return is_signal
