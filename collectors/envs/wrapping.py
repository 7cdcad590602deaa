"""What wrappers are built from."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import HEADER, Actions, AgentSpec, Copies, Tick, newest
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array


class Wrapper(abc.ABC):
    """The base class of the wrappers that `make_env` takes."""

    @abc.abstractmethod
    def around(self, copies: Copies) -> Copies: ...


class TickWrapper(Wrapper):
    """A wrapper that changes each agent's records and actions, one tick for one."""

    def around(self, copies: Copies) -> Copies:
        return _MappedCopies(copies, self)

    def spec(self, inner: AgentSpec) -> AgentSpec:
        return inner

    def records(self, records: Array, inner: AgentSpec, outer: AgentSpec) -> Array:
        return records

    def actions(self, leaves: list[Array], inner: AgentSpec) -> list[Array]:
        return leaves


class WrappedCopies:
    def __init__(self, inner: Copies) -> None:
        self._inner, self.size, self.traits = inner, inner.size, inner.traits
        self.specs: dict[Hashable, AgentSpec] = {}
        self._outer_specs: dict[AgentSpec, AgentSpec] = {}  # By inner spec.

    def _learn_specs(self, outer_of: Callable[[AgentSpec], AgentSpec]) -> None:
        if len(self.specs) == len(self._inner.specs):
            return
        for agent, spec in newest(self._inner.specs, len(self.specs)).items():
            if spec not in self._outer_specs:
                self._outer_specs[spec] = spec if agent is JOINT else outer_of(spec)
            self.specs[agent] = self._outer_specs[spec]

    def close(self) -> None:
        self._inner.close()

    def local_envs(self) -> list[Any]:
        return self._inner.local_envs()

    def statistics(self) -> list[Any]:
        return self._inner.statistics()

    def freeze_statistics(self, statistics: list[Any]) -> None:
        self._inner.freeze_statistics(statistics)


class _MappedCopies(WrappedCopies):
    def __init__(self, inner: Copies, wrapper: TickWrapper) -> None:
        super().__init__(inner)
        self._wrapper = wrapper

    def reset(self, seeds: Sequence[int] | None) -> Tick:
        return self._map(self._inner.reset(seeds))

    def step(self, actions: Actions, active: Array | None) -> Tick:
        specs = self._inner.specs
        inner = {
            agent: self._wrapper.actions(leaves, specs[agent]) for agent, leaves in actions.items()
        }
        return self._map(self._inner.step(inner, active))

    def _map(self, tick: Tick) -> Tick:
        self._learn_specs(self._wrapper.spec)
        for table in tick:
            for agent in [agent for agent in table if agent is not JOINT]:
                inner, outer = self._inner.specs[agent], self.specs[agent]
                table[agent] = self._wrapper.records(table[agent], inner, outer)
        return tick


def with_observation(records: Array, inner: AgentSpec, outer: AgentSpec, observation: Any) -> Array:
    """The same records with another observation."""
    made = np.zeros(len(records), outer.dtype)
    for name in HEADER.names or ():
        made[name] = records[name]
    for name, leaf in zip(outer.observation_fields, outer.observation.leaves(observation)):
        made[name] = leaf
    for name, field in zip(inner.extras.names, inner.extra_fields):
        made[outer.extra_fields[outer.extras.names.index(name)]] = records[field]
    return made
