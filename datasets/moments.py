"""Statistics of each field in one pass, and the `map` that normalises by them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.datasets.parts import Part
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.nests import children
from trajectory_tools.schema.rows import ACTS, JOINT
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.sources import sources
from trajectory_tools.store.anchors import Share, in_share
from trajectory_tools.store.native import kernel


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Each is a row of float64 arrays, such as `mean.observation`. Strings have `()`."""

    mean: Any
    std: Any
    min: Any
    max: Any
    count: Any


def statistics(source: sources.Source | Part, **options: Any) -> Any:
    """`Statistics`, or a dict of them by agent. NaN and boundary rows' filler do not count."""
    part = Part.of(source, **options)
    found = {
        agent: _of_series(series, part.share)
        for agent, series in sources.as_series(part.whole).items()
        if agent is not JOINT
    }
    return found if len(found) > 1 else next(iter(found.values()))


class _Moments:
    """Sums are of distances from the first value, so that a large mean costs no precision."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._table = np.zeros((6, int(np.prod(shape))))
        rows = (row.reshape(shape) for row in self._table)
        self.count, self._first, self._sum, self._squares, self.min, self.max = rows
        self.min[...], self.max[...] = np.inf, -np.inf

    def add(self, values: Array) -> None:
        values = (
            values.astype(np.float32)
            if values.dtype.kind not in "iub" and values.itemsize < 4
            else values
        )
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
    count, first, total, squares, low, high = (
        table[0],
        table[1],
        table[2],
        table[3],
        table[4],
        table[5],
    )
    for row in values:
        for i in range(len(row)):
            value = np.float64(row[i])
            if value == value:
                first[i] = first[i] if count[i] else value
                count[i] += 1
                total[i] += value - first[i]
                squares[i] += (value - first[i]) ** 2
                low[i], high[i] = min(low[i], value), max(high[i], value)


def _of_series(series: Series, share: Share) -> Statistics:
    layout = series.layout
    moments = [None if spec.is_text else _Moments(spec.shape) for spec in layout.specs]
    observed = set(layout.under("observation") + layout.under("step_type"))
    plain = not isinstance(layout.spec, Trajectory)
    for block in (block for chain in series.chains(whole_streams=True) for block in chain):
        ours = in_share(block.marks["episode"], share)
        real = ours & (plain | (block.marks["flags"] & ACTS != 0))
        for i, (own, leaf) in enumerate(zip(moments, block.leaves)):
            if own is not None:
                own.add(leaf[ours if i in observed else real])
    return Statistics(
        *(
            layout.unflatten([() if own is None else getattr(own, field.name) for own in moments])
            for field in dataclasses.fields(Statistics)
        )
    )


def normalizer(
    found: Statistics | Mapping[Hashable, Statistics], fields: Sequence[str] = ("observation",)
) -> Callable[..., Any]:
    """A function for `Dataset.map` that turns these `fields` into `(value - mean) / std`.

    It takes a `Trajectory` or a `Transition`, with or without its `info`. Only floating-point
    leaves change: images, masks and discrete actions stay as they are. A constant becomes 0.
    """
    fields = [fields] if isinstance(fields, str) else fields
    if unknown := set(fields) - {"observation", "action", "reward"}:
        raise ValueError(f"fields may be observation, action and reward, found {sorted(unknown)}")

    def scaled(owner: Any, own: Statistics, *names: str) -> Any:
        return owner._replace(
            **{
                name: _scale(getattr(owner, name), getattr(own.mean, name), getattr(own.std, name))
                for name in names
                if name in fields
            }
        )

    def normalize(items: Any, own: Any) -> Any:
        if isinstance(own, Mapping):
            return {agent: normalize(items[agent], own[agent]) for agent in items}
        if not isinstance(items, Transition):
            return scaled(items, own, "observation", "action", "reward")
        return Transition(
            scaled(items.time_step, own, "observation"),
            scaled(items.action_step, own, "action"),
            scaled(items.next_time_step, own, "observation", "reward"),
        )

    def apply(items: Any, info: Any = None) -> Any:
        return normalize(items, found) if info is None else (normalize(items, found), info)

    return tf.autograph.experimental.do_not_convert(apply)  # type: ignore[no-any-return]


def _scale(values: Any, mean: Any, std: Any) -> Any:
    if (fields := children(values)) is not None:
        means, stds = children(mean) or {}, children(std) or {}
        if not fields.keys() <= means.keys():  # A view may have selected only some.
            raise ValueError(
                f"the items have the fields {[*fields]}, and the statistics {[*means]}"
            )
        scaled = {key: _scale(value, means[key], stds[key]) for key, value in fields.items()}
        if isinstance(values, Mapping):
            return scaled
        return type(values)(**scaled) if hasattr(values, "_fields") else tuple(scaled.values())
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_floating:
        return values
    if values.shape[values.shape.rank - mean.ndim :] != mean.shape:
        raise ValueError(
            f"values of shape {values.shape} do not end in the statistics' {mean.shape}. "
            "Normalise before joining channels."
        )
    # A deviation below the dtype's resolution at the mean is rounding, not signal.
    varies = std > np.finfo(np.float32).eps * abs(mean) * (values.dtype != tf.float64)
    return (values - tf.constant(mean, values.dtype)) / tf.constant(
        np.where(varies, std, 1), values.dtype
    )
