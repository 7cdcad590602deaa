"""Statistics of each field in one pass."""

import dataclasses
import itertools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.datasets.quantiles import LARGEST_FIELD, Reservoir
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.rows import ACTS
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.native import kernel

_COUNT, _FIRST, _SUM, _SQUARES, _MIN, _MAX = range(6)  # Rows of `_Moments`' table.
_MOST_EXPONENT = 1000  # Two to this power, and its inverse, are normal numbers.


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What `datasets.statistics` found for one agent.

    Each statistic is shaped like a row, as in `mean.observation` or `q99.action`, and holds float64
    arrays. A string field has `()`.

    Attributes:
        mean: The mean of each element.
        std: Its standard deviation.
        min: Its least value.
        max: Its greatest value.
        count: The number of values that were counted.
        quantiles: By level, as in `quantiles[0.5].action`. Fields of over 4,096 values have `()`.
        zero_rows: One number a field: in how many rows it is all zero, and so looks like padding.
        dtype: The name of each field's dtype in the source.
    """

    mean: Trajectory
    std: Trajectory
    min: Trajectory
    max: Trajectory
    count: Trajectory
    quantiles: Mapping[float, Trajectory] = dataclasses.field(default_factory=dict)
    zero_rows: Trajectory | None = None
    dtype: Trajectory | None = None

    @property
    def q01(self) -> Trajectory:
        """The first percentile, `quantiles[0.01]`."""
        return self.quantiles[0.01]

    @property
    def q99(self) -> Trajectory:
        """The 99th percentile, `quantiles[0.99]`."""
        return self.quantiles[0.99]


@overload
def statistics(source: ReplayBuffer, *, quantiles: Sequence[float] = ()) -> Statistics: ...


@overload
def statistics(
    source: Source | Part,
    *,
    quantiles: Sequence[float] = (),
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Statistics | dict[Hashable, Statistics]: ...


def statistics(
    source: Source | Part,
    *,
    quantiles: Sequence[float] = (),
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Statistics | dict[Hashable, Statistics]:
    """Finds the mean, deviation, extremes and quantiles of every field, in one pass.

    NaN, infinities and the filler of boundary rows do not count.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        quantiles: Levels from 0 to 1 to find beside 0.01 and 0.99. They are exact for a field of up
            to `2**20` rows and `2**24` values, and otherwise those of a uniform sample of that
            size.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        `Statistics`, or for several agents a dict of them by agent.
    """
    levels = _levels(quantiles)
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    by_agent = {agent: _of_series(series, levels) for agent, series in found.items()}
    return by_agent if len(by_agent) > 1 else next(iter(by_agent.values()))


def _levels(quantiles: Sequence[float]) -> list[float]:
    named = np.ravel(quantiles).tolist()
    if not all(isinstance(level, numbers.Real) and 0 <= float(level) <= 1 for level in named):
        raise ValueError(f"quantiles must be from 0 to 1, as in [0.1, 0.9], found {quantiles!r}")
    return sorted({0.01, 0.99, *map(float, named)})


class _Moments:
    """Sums are of distances from the first value, so that a large mean costs no precision.

    They are in units of a power of two, so that no square of a float64 overflows or vanishes.
    """

    def __init__(self, spec: Spec) -> None:
        self._table = np.zeros((6, spec.size))
        rows = (row.reshape(spec.shape) for row in self._table)
        self.count, self._first, self._sum, self._squares, self.min, self.max = rows
        self.min[...], self.max[...] = np.inf, -np.inf
        self.zero_rows, self.dtype = np.float64(0), spec.dtype.name
        self._is_double = spec.dtype in (np.float64, np.complex128)
        self._exponents = np.full(spec.size, -_MOST_EXPONENT if self._is_double else 0)
        self._factors = np.ldexp(1.0, -self._exponents)

    def add(self, values: Array) -> None:
        """`values` are `[rows, size]`."""
        if values.dtype.kind not in "iub" and values.itemsize < 4:  # Numba has no 16-bit floats.
            values = values.astype(np.float32)
        if self._is_double:
            self._grow_units(values.real)
        self.zero_rows += _accumulate(values.real, self._factors, self._table)

    def _grow_units(self, values: Array) -> None:
        least = 2.0**-_MOST_EXPONENT
        _, needed = np.frexp(np.max(abs(values), axis=0, where=np.isfinite(values), initial=least))
        growth = np.maximum(np.minimum(needed, _MOST_EXPONENT) - self._exponents, 0)
        for row, power in ((_FIRST, 1), (_SUM, 1), (_SQUARES, 2)):
            self._table[row] = np.ldexp(self._table[row], -power * growth)
        self._exponents += growth
        self._factors = np.ldexp(1.0, -self._exponents)

    @property
    def mean(self) -> Any:
        mean = self._first + self._sum / np.maximum(self.count, 1)
        return mean / self._factors.reshape(self.count.shape)

    @property
    def std(self) -> Any:
        count = np.maximum(self.count, 1)
        std = np.sqrt(np.maximum(self._squares / count - (self._sum / count) ** 2, 0))
        return std / self._factors.reshape(self.count.shape)


@kernel
def _accumulate(values: Array, factors: Array, table: Array) -> int:
    """Returns the number of rows that are all zero."""
    count, first, low, high = table[_COUNT], table[_FIRST], table[_MIN], table[_MAX]
    total, squares, zero_rows = table[_SUM], table[_SQUARES], 0
    for row in values:
        zero_rows += not row.any()
        for i in range(len(row)):
            value = np.float64(row[i])
            if np.isfinite(value):
                scaled = value * factors[i]
                first[i] = first[i] if count[i] else scaled
                count[i] += 1
                total[i] += scaled - first[i]
                squares[i] += (scaled - first[i]) ** 2
                low[i], high[i] = min(low[i], value), max(high[i], value)
    return zero_rows


def _of_series(series: Series, levels: list[float]) -> Statistics:
    layout = series.layout
    specs = {field: spec for field, spec in enumerate(layout.specs) if not spec.is_text}
    moments = {field: _Moments(spec) for field, spec in specs.items()}
    samples = {
        field: Reservoir(spec) for field, spec in specs.items() if spec.size <= LARGEST_FIELD
    }
    on_every_row = set(layout.under("observation") + layout.under("step_type"))
    for block in itertools.chain(*series.chains(whole_streams=True)):
        acts = block.row_info["flags"] & ACTS != 0
        for field, spec in specs.items():
            leaf = block.leaves[field]
            leaf = np.ascontiguousarray(leaf) if field in on_every_row else leaf[acts]
            values = leaf.reshape(len(leaf), spec.size)
            moments[field].add(values)
            if field in samples:
                samples[field].add(values)

    def row_of(values: dict[int, Any]) -> Any:
        return layout.unflatten([values.get(field, ()) for field in range(len(layout.specs))])

    quantiles = {field: sample.quantiles(levels) for field, sample in samples.items()}
    return Statistics(
        quantiles={
            level: row_of({field: found[i] for field, found in quantiles.items()})
            for i, level in enumerate(levels)
        },
        **{
            name: row_of({field: getattr(found, name) for field, found in moments.items()})
            for name in ("mean", "std", "min", "max", "count", "zero_rows", "dtype")
        },
    )
