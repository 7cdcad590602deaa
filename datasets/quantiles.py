"""Quantiles of a field in one pass and bounded memory, from a uniform sample of its rows."""

from collections.abc import Sequence

import numpy as np

from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.native import reserve

LARGEST_FIELD = 4096  # Values a row. Larger fields, such as images, have no quantiles.
MOST_ROWS = 1 << 20
MOST_VALUES = 1 << 24


class Reservoir:
    """Holds all rows while they fit. After that each row seen is equally likely to be held."""

    def __init__(self, spec: Spec) -> None:
        rows = min(MOST_ROWS, MOST_VALUES // max(spec.size, 1))
        self._shape, self._seen = spec.shape, 0
        self._rows = reserve((rows, spec.size), spec.dtype)
        self._random = np.random.default_rng(0)

    def add(self, values: Array) -> None:
        """`values` are `[rows, size]`."""
        room = self._rows[self._seen : self._seen + len(values)]
        room[...] = values[: len(room)]
        seen = self._seen + np.arange(len(room), len(values)) + 1
        places = (self._random.random(len(seen)) * seen).astype(np.int64)
        kept = np.flatnonzero(places < len(self._rows))
        self._rows[places[kept]] = values[len(room) + kept]
        self._seen += len(values)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """`[levels, ...]`, interpolated as `np.quantile` does. NaN where no value is finite."""
        found = np.full((len(levels), self._rows.shape[1]), np.nan)
        for i, column in enumerate(self._rows[: self._seen].T):
            values = column.real.astype(np.float64)
            values = np.sort(values[np.isfinite(values)])
            if len(values):
                found[:, i] = _interpolated(values, np.multiply(levels, len(values) - 1))
        return found.reshape(len(levels), *self._shape)


def _interpolated(values: Array, places: Array) -> Array:
    """Takes no difference of two values, which could overflow."""
    low, high = values[np.floor(places).astype(int)], values[np.ceil(places).astype(int)]
    share = places % 1
    between: Array = np.clip(low * (1 - share) + high * share, low, high)
    return between
