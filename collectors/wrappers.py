"""Wrappers for `make_env`. They work on any kind of environment, for one agent or many.

They keep the raw reward and step count, which Gymnasium's and SuperSuit's lose. Those can still be
applied in the factory, for resizing, grey scale and the like.
"""

import abc
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import (
    HEADER,
    MASK,
    UNBOUNDED,
    Actions,
    AgentSpec,
    Copies,
    Tick,
    bounds,
)
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, JOINT
from trajectory_tools.schema.spaces import bounded
from trajectory_tools.schema.specs import Array, Spec


class Wrapper(abc.ABC):
    @abc.abstractmethod
    def around(self, copies: Copies) -> Copies: ...


class _Mapping(Wrapper):
    """A wrapper that changes each agent's records and actions, one tick for one."""

    def around(self, copies: Copies) -> Copies:
        return _Mapped(copies, self)

    def spec(self, inner: AgentSpec) -> AgentSpec:
        return inner

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        return records

    def actions(self, leaves: list[Array], inner: AgentSpec) -> list[Array]:
        return leaves


class _Around:
    def __init__(self, inner: Copies) -> None:
        self._inner, self.size, self.traits = inner, inner.size, inner.traits
        self.specs: dict[Hashable, AgentSpec] = {}

    def _learn_specs(self, outer_of: Any) -> None:
        for agent, spec in self._inner.specs.items():
            if agent not in self.specs:
                self.specs[agent] = spec if agent is JOINT else outer_of(spec)

    def close(self) -> None:
        self._inner.close()


class _Mapped(_Around):
    def __init__(self, inner: Copies, wrapper: _Mapping) -> None:
        super().__init__(inner)
        self._wrapper = wrapper

    def reset(self, seed: int | None) -> Tick:
        return self._map(self._inner.reset(seed))

    def step(self, actions: Actions, active: Array | None) -> Tick:
        specs = self._inner.specs
        inner = {a: self._wrapper.actions(leaves, specs[a]) for a, leaves in actions.items()}
        return self._map(self._inner.step(inner, active))

    def _map(self, tick: Tick) -> Tick:
        self._learn_specs(self._wrapper.spec)
        for table in tick:
            for agent in [agent for agent in table if agent is not JOINT]:
                inner, outer = self._inner.specs[agent], self.specs[agent]
                table[agent] = self._wrapper.records(table[agent], inner, outer)
        return tick


def _rebuilt(records: Array, inner: AgentSpec, outer: AgentSpec, observation: Any) -> Array:
    """The same records with another observation."""
    made = np.zeros(len(records), outer.dtype)
    for name in HEADER.names or ():
        made[name] = records[name]
    for name, leaf in zip(outer.observation_fields, outer.observation.leaves(observation)):
        made[name] = leaf
    for name, field in zip(inner.extras.names, inner.extra_fields):
        made[outer.extra_fields[outer.extras.names.index(name)]] = records[field]
    return made


def _scaling(spec: Spec) -> tuple[Array, Array, Array]:
    """Which elements have a range, and the centre and half-width that map it onto [-1, 1]."""
    low, high = (np.asarray(bound, np.float64) for bound in bounds(spec))
    scaled = (abs(low) < UNBOUNDED) & (abs(high) < UNBOUNDED)
    low, high = np.where(scaled, low, -1), np.where(scaled, high, 1)
    return scaled, (high + low) / 2, (high - low) / 2


def _unit_spec(spec: Spec) -> Spec:
    scaled, (low, high) = _scaling(spec)[0], bounds(spec)
    low = np.where(scaled, -1, np.where(low > -UNBOUNDED, low, -np.inf))
    high = np.where(scaled, 1, np.where(high < UNBOUNDED, high, np.inf))
    return bounded(spec.shape, spec.dtype if spec.dtype.kind == "f" else np.float32, low, high)


class ScaleObservations(_Mapping):
    """Maps bounded elements onto [-1, 1]. Unbounded ones pass through, as their spec says.

    Integers become float32. Action masks stay as they are.
    """

    def __init__(self) -> None:
        self._scalings: dict[AgentSpec, list[Any]] = {}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        layout = inner.observation
        scalings = self._scalings[inner] = [
            None if path[:1] == (MASK,) or spec.minimum is None else _scaling(spec)
            for path, spec in zip(layout.paths, layout.specs)
        ]
        specs = [s if own is None else _unit_spec(s) for s, own in zip(layout.specs, scalings)]
        return AgentSpec(layout.unflatten(specs), inner.action.spec, inner.extras.spec)

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        leaves = [
            records[name] if own is None else (records[name] - own[1]) / np.where(own[2], own[2], 1)
            for name, own in zip(inner.observation_fields, self._scalings[inner])
        ]
        return _rebuilt(records, inner, outer, inner.observation.unflatten(leaves))


class ScaleActions(_Mapping):
    """Lets policies act in [-1, 1] on bounded continuous actions. Discrete ones are untouched."""

    def __init__(self) -> None:
        self._scalings: dict[AgentSpec, list[Any]] = {}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        specs = inner.action.specs
        self._scalings[inner] = [
            (_scaling(s), bounds(s)) if s.dtype.kind == "f" else None for s in specs
        ]
        action = inner.action.unflatten(
            [_unit_spec(s) if s.dtype.kind == "f" else s for s in specs]
        )
        return AgentSpec(inner.observation.spec, action, inner.extras.spec)

    def actions(self, leaves: list[Array], inner: AgentSpec) -> list[Array]:
        return [
            leaf
            if own is None
            else np.clip(own[0][1] + own[0][2] * leaf, *own[1]).astype(leaf.dtype)
            for leaf, own in zip(leaves, self._scalings[inner])
        ]


class FloatDictObservations(_Mapping):
    """Makes observations a flat dict of float32. A lone array is named "observation"."""

    @staticmethod
    def _named(inner: AgentSpec, leaves: list[Any]) -> dict[str, Any]:
        return {name or "observation": leaf for name, leaf in zip(inner.observation.names, leaves)}

    def spec(self, inner: AgentSpec) -> AgentSpec:
        with np.errstate(over="ignore"):
            specs = [bounded(s.shape, np.float32, *bounds(s)) for s in inner.observation.specs]
        return AgentSpec(self._named(inner, specs), inner.action.spec, inner.extras.spec)

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        leaves = [records[name] for name in inner.observation_fields]
        return _rebuilt(records, inner, outer, self._named(inner, leaves))


@dataclasses.dataclass
class ScaleRewards(_Mapping):
    """Stores `reward * scale + shift` for each action."""

    scale: float = 1.0
    shift: float = 0.0

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        records["reward"] = records["reward"] * self.scale + self.shift * (records["kind"] != FIRST)
        return records


@dataclasses.dataclass
class FrameSkip(Wrapper):
    """Repeats each action `frames` times and sums the rewards. Stops early if an agent joins.

    With `record`, `policy_info["skipped"]` holds the raw steps that led to each observation: their
    `observation` and `reward` as `[frames, ...]`, and a `mask` of those that took place.
    """

    frames: int
    record: bool = False

    def around(self, copies: Copies) -> Copies:
        if type(self.frames) is not int or self.frames < 1:
            raise ValueError(f"frames must be a whole number from 1 up, found {self.frames!r}")
        if copies.traits.turn_based or not copies.traits.pausable:
            raise ValueError("FrameSkip needs single environments whose agents all act at once")
        return _Skipping(copies, self)


class _Skipping(_Around):
    def __init__(self, inner: Copies, settings: FrameSkip) -> None:
        super().__init__(inner)
        self._frames, self._record = settings.frames, settings.record
        self._steps = np.zeros(self.size, np.int32)

    def _spec(self, inner: AgentSpec) -> AgentSpec:
        if not self._record:
            return inner
        frames = self._frames
        skipped = {
            "mask": Spec((frames,), np.dtype(bool)),
            "observation": map_leaves(
                lambda s: Spec((frames, *s.shape), s.dtype), inner.observation.spec
            ),
            "reward": Spec((frames,), np.dtype(np.float32)),
        }
        extras = inner.extras.spec | {"skipped": skipped}
        return AgentSpec(inner.observation.spec, inner.action.spec, extras)

    def reset(self, seed: int | None) -> Tick:
        self._steps[:] = 0
        return self._merge([self._inner.reset(seed)])

    def step(self, actions: Actions, active: Array | None) -> Tick:
        going = np.ones(self.size, bool) if active is None else active.copy()
        self._steps += going
        ticks: list[Tick] = []
        while len(ticks) < self._frames and going.any():
            ticks.append(self._inner.step(actions, going))
            for records in ticks[-1].acting.values():
                going &= (records["live"] == 0) | (records["kind"] != FIRST)
        return self._merge(ticks)

    def _merge(self, ticks: list[Tick]) -> Tick:
        self._learn_specs(self._spec)
        merged = Tick({}, {})
        for agent in {agent: None for tick in ticks for table in tick for agent in table}:
            self._merge_agent(agent, ticks, merged)
        # Number the merged steps, and count the agents in each anew.
        over = (
            merged.final[JOINT]["live"] != 0 if JOINT in merged.final else np.zeros(self.size, bool)
        )
        peers = {True: np.zeros(self.size, int), False: np.zeros(self.size, int)}
        for table, final in ((merged.final, True), (merged.acting, False)):
            for agent, records in table.items():
                records["step"] = self._steps * (final | ~over)
                peers[final] += (records["live"] != 0) * (agent is not JOINT)
        self._steps[over] = 0
        merged.acting[JOINT]["peers"] = peers[False] + peers[True] * ~over
        if over.any():
            merged.final[JOINT]["peers"] = peers[True]
        return merged

    def _merge_agent(self, agent: Hashable, ticks: list[Tick], merged: Tick) -> None:
        inner, outer = self._inner.specs[agent], self.specs[agent]
        frames = np.zeros((self.size, self._frames), inner.dtype)
        final, acting = np.zeros((2, self.size), inner.dtype)
        for frame, tick in enumerate(ticks):
            for table, target in zip(tick, (final, acting)):
                if agent in table:
                    live = table[agent]["live"] != 0
                    acting["live"][live] = 0
                    target[live] = table[agent][live]
                    earned = live & (table[agent]["kind"] != FIRST)
                    frames[earned, frame] = table[agent][earned]
        for records, table in zip((final, acting), merged):
            own = (records["kind"] != FIRST) & (records["live"] != 0)
            for name in ("reward", "raw_reward"):
                records[name][own] = frames[name][own].sum(axis=1)
            records["discount"][own] = frames["discount"].prod(axis=1, where=frames["live"] != 0)[
                own
            ]
            if outer is not inner:
                records = _rebuilt(records, inner, outer, inner.observations(records))
                values = [
                    frames["live"],
                    *(frames[n] for n in inner.observation_fields),
                    frames["reward"],
                ]
                for i, value in zip(outer.extras.under("skipped"), values):
                    records[outer.extra_fields[i]][own] = value[own]
            if records["live"].any():
                table[agent] = records
