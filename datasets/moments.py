"""Statistics of each field in one pass, and the `map` that normalises by them."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import Series
from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import ACTS
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.native import kernel

_COUNT, _FIRST, _SUM, _SQUARES, _MIN, _MAX = range(6)  # Rows of `_Moments`' table.


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Each is a row of float64 arrays, such as `mean.observation`. Strings have `()`."""

    mean: Trajectory
    std: Trajectory
    min: Trajectory
    max: Trajectory
    count: Trajectory


@overload
def statistics(source: ReplayBuffer) -> Statistics: ...


@overload
def statistics(
    source: Source | Part,
    *,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Statistics | dict[Hashable, Statistics]: ...


def statistics(
    source: Source | Part,
    *,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Statistics | dict[Hashable, Statistics]:
    """For several agents, a dict by agent. NaN and boundary rows' filler do not count."""
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    by_agent = {agent: _of_series(series) for agent, series in found.items()}
    return by_agent if len(by_agent) > 1 else next(iter(by_agent.values()))


class _Moments:
    """Sums are of distances from the first value, so that a large mean costs no precision."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._table = np.zeros((6, int(np.prod(shape))))
        rows = (row.reshape(shape) for row in self._table)
        self.count, self._first, self._sum, self._squares, self.min, self.max = rows
        self.min[...], self.max[...] = np.inf, -np.inf

    def add(self, values: Array) -> None:
        if values.dtype.kind not in "iub" and values.itemsize < 4:  # Numba has no 16-bit floats.
            values = values.astype(np.float32)
        _accumulate(values.real.reshape(len(values), self.count.size), self._table)

    @property
    def mean(self) -> Any:
        return self._first + self._sum / np.maximum(self.count, 1)

    @property
    def std(self) -> Any:
        count = np.maximum(self.count, 1)
        return np.sqrt(np.maximum(self._squares / count - (self._sum / count) ** 2, 0))


@kernel
def _accumulate(values: Array, table: Array) -> None:
    count, first, low, high = table[_COUNT], table[_FIRST], table[_MIN], table[_MAX]
    total, squares = table[_SUM], table[_SQUARES]
    for row in values:
        for i in range(len(row)):
            value = np.float64(row[i])
            if value == value:
                first[i] = first[i] if count[i] else value
                count[i] += 1
                total[i] += value - first[i]
                squares[i] += (value - first[i]) ** 2
                low[i], high[i] = min(low[i], value), max(high[i], value)


def _of_series(series: Series) -> Statistics:
    layout = series.layout
    moments = {i: _Moments(spec.shape) for i, spec in enumerate(layout.specs) if not spec.is_text}
    on_every_row = set(layout.under("observation") + layout.under("step_type"))
    for block in itertools.chain(*series.chains(whole_streams=True)):
        acts = block.row_info["flags"] & ACTS != 0
        for field in moments:
            leaf = block.leaves[field]
            moments[field].add(np.ascontiguousarray(leaf) if field in on_every_row else leaf[acts])

    def row_of(name: str) -> Any:
        fields = range(len(layout.specs))
        return layout.unflatten([getattr(moments[i], name) if i in moments else () for i in fields])

    return Statistics(*(row_of(field.name) for field in dataclasses.fields(Statistics)))


def normalizer(
    statistics: Statistics | Mapping[Hashable, Statistics],
    fields: Sequence[str] = ("observation",),
) -> Callable[..., Any]:
    """A function for `Dataset.map` that turns these `fields` into `(value - mean) / std`.

    It takes a `Trajectory` or a `Transition`, with or without its `info`. Only floating-point
    leaves change: images, masks and discrete actions stay as they are. A constant becomes 0.
    """
    fields = [fields] if isinstance(fields, str) else fields
    if unknown := set(fields) - {"observation", "action", "reward"}:
        raise ValueError(f"fields may be observation, action and reward, found {sorted(unknown)}")

    def scaled(step: Any, figures: Statistics, *parts: str) -> Any:
        chosen = {part: getattr(step, part) for part in parts if part in fields}
        return step._replace(
            **nests.map_with_paths(lambda path, leaf: _scale(leaf, figures, path), chosen)
        )

    def normalize(items: Any, figures: Statistics | Mapping[Hashable, Statistics]) -> Any:
        if isinstance(figures, Mapping):
            return {agent: normalize(items[agent], figures[agent]) for agent in items}
        if not hasattr(items, "_fields"):
            raise TypeError(f"expected a Trajectory or a Transition, found {type(items).__name__}")
        if not isinstance(items, Transition):
            return scaled(items, figures, "observation", "action", "reward")
        return Transition(
            scaled(items.time_step, figures, "observation"),
            scaled(items.action_step, figures, "action"),
            scaled(items.next_time_step, figures, "observation", "reward"),
        )

    def apply(items: Any, info: Any = None) -> Any:
        normalized = normalize(items, statistics)
        return normalized if info is None else (normalized, info)

    return plain(apply)  # type: ignore[no-any-return]


def _scale(values: Any, figures: Statistics, path: nests.Path) -> tf.Tensor:
    try:
        mean, std = nests.value_at(figures.mean, path), nests.value_at(figures.std, path)
    except (AttributeError, LookupError, TypeError):
        known = [nests.path_name(known) for known, _ in nests.walk(figures.mean)]
        message = f"the items have the field {nests.path_name(path)!r}, and the statistics {known}"
        raise ValueError(message) from None
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_floating:
        return values
    if values.shape[values.shape.rank - mean.ndim :] != mean.shape:
        raise ValueError(
            f"values of shape {values.shape} do not end in the statistics' {mean.shape}. "
            "Normalise before joining channels."
        )
    # A deviation below the dtype's resolution at the mean is rounding, not signal.
    rounding = 0 if values.dtype == tf.float64 else np.finfo(np.float32).eps * abs(mean)
    scale = np.where(std > rounding, std, 1)
    return (values - tf.constant(mean, values.dtype)) / tf.constant(scale, values.dtype)
