"""Wrappers for `make_env`. They work on any kind of environment, for one agent or many.

They keep the raw reward and step count, which Gymnasium's and SuperSuit's lose. Those can still be
applied in the factory, for resizing, grey scale and the like.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.skipping import SkippingCopies
from trajectory_tools.collectors.envs.steps import UNBOUNDED, AgentSpec, Copies, bounds
from trajectory_tools.collectors.envs.wrapping import TickWrapper, Wrapper, with_observation
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.spaces import bounded
from trajectory_tools.schema.specs import Array, Layout, Spec, SpecNest

__all__ = [
    "FloatDictObservations",
    "FrameSkip",
    "ScaleActions",
    "ScaleObservations",
    "ScaleRewards",
    "Wrapper",
]


class _Scale(NamedTuple):
    """Maps each element's range onto [-1, 1], and leaves an element with no range as it is."""

    low: Array
    high: Array
    has_range: Array
    centre: Array
    half_width: Array

    @classmethod
    def of(cls, spec: Spec) -> "_Scale":
        low, high = bounds(spec)
        start, end = low.astype(np.float64), high.astype(np.float64)
        has_range = (abs(start) < UNBOUNDED) & (abs(end) < UNBOUNDED)
        start, end = np.where(has_range, start, -1), np.where(has_range, end, 1)
        return cls(low, high, has_range, centre=(end + start) / 2, half_width=(end - start) / 2)

    def to_unit(self, leaf: Array) -> Array:
        unit: Array = (leaf - self.centre) / np.where(self.half_width == 0, 1, self.half_width)
        return unit

    def from_unit(self, leaf: Array) -> Array:
        value: Array = np.clip(self.centre + self.half_width * leaf, self.low, self.high)
        return value.astype(leaf.dtype)

    def unit_spec(self, spec: Spec) -> Spec:
        low = np.where(self.has_range, -1, np.where(self.low > -UNBOUNDED, self.low, -np.inf))
        high = np.where(self.has_range, 1, np.where(self.high < UNBOUNDED, self.high, np.inf))
        return bounded(spec.shape, spec.dtype if spec.dtype.kind == "f" else np.float32, low, high)


def _unit_specs(layout: Layout, scales: list[_Scale | None]) -> SpecNest:
    specs: SpecNest = layout.unflatten(
        [
            spec if scale is None else scale.unit_spec(spec)
            for spec, scale in zip(layout.specs, scales)
        ]
    )
    return specs


class ScaleObservations(TickWrapper):
    """Maps the bounded elements of observations onto [-1, 1].

    Unbounded elements pass through, and so do action masks. Integers become float32.
    """

    def __init__(self) -> None:
        self._scales: dict[AgentSpec, list[_Scale | None]] = {}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        layout = inner.observation
        self._scales[inner] = [
            None if field in inner.mask_fields or spec.minimum is None else _Scale.of(spec)
            for field, spec in zip(inner.observation_fields, layout.specs)
        ]
        observation = _unit_specs(layout, self._scales[inner])
        return AgentSpec(observation, inner.action.spec, inner.extras.spec)

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        leaves = [
            records[name] if scale is None else scale.to_unit(records[name])
            for name, scale in zip(inner.observation_fields, self._scales[inner])
        ]
        return with_observation(records, inner, outer, inner.observation.unflatten(leaves))


class ScaleActions(TickWrapper):
    """Lets policies act in [-1, 1] on bounded continuous actions. Discrete ones are untouched."""

    def __init__(self) -> None:
        self._scales: dict[AgentSpec, list[_Scale | None]] = {}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        self._scales[inner] = [
            _Scale.of(spec) if spec.dtype.kind == "f" else None for spec in inner.action.specs
        ]
        action = _unit_specs(inner.action, self._scales[inner])
        return AgentSpec(inner.observation.spec, action, inner.extras.spec)

    def actions(self, leaves: list[Array], inner: AgentSpec) -> list[Array]:
        return [
            leaf if scale is None else scale.from_unit(leaf)
            for leaf, scale in zip(leaves, self._scales[inner])
        ]


class FloatDictObservations(TickWrapper):
    """Makes observations a flat dict of float32. A lone array is named "observation"."""

    @staticmethod
    def _named(inner: AgentSpec, leaves: list[Any]) -> dict[str, Any]:
        return {name or "observation": leaf for name, leaf in zip(inner.observation.names, leaves)}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        with np.errstate(over="ignore"):
            specs = [
                bounded(spec.shape, np.float32, *bounds(spec)) for spec in inner.observation.specs
            ]
        return AgentSpec(self._named(inner, specs), inner.action.spec, inner.extras.spec)

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        leaves = [records[name] for name in inner.observation_fields]
        return with_observation(records, inner, outer, self._named(inner, leaves))


@dataclasses.dataclass
class ScaleRewards(TickWrapper):
    """Stores `reward * scale + shift` for each action. `Result.raw_returns` keeps the originals.

    Args:
        scale: The factor for each reward.
        shift: What is then added to it.
    """

    scale: float = 1.0
    shift: float = 0.0

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        shift = np.where(records["step_type"] == FIRST, 0, self.shift)
        records["reward"] = records["reward"] * self.scale + shift
        return records


@dataclasses.dataclass
class FrameSkip(Wrapper):
    """Repeats each action, and sums the rewards. It stops early if an agent joins.

    Turn-based games and vector environments are refused.

    Args:
        frames: How many times to take each action.
        record: Keeps the raw steps that led to each observation in `policy_info["skipped"]`: their
            `observation` and `reward` as `[frames, ...]`, and a `mask` of those that took place.
    """

    frames: int
    record: bool = False

    def around(self, copies: Copies) -> Copies:
        frames = whole_number("frames", self.frames)
        if copies.traits.turn_based or not copies.traits.pausable:
            raise ValueError("FrameSkip needs single environments whose agents all act at once")
        return SkippingCopies(copies, frames, self.record)
