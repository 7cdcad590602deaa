"""All agents' policies, acting together."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import Actions, AgentSpec, join_records
from trajectory_tools.collectors.policies import binding
from trajectory_tools.collectors.policies.compiled import CompiledCall
from trajectory_tools.collectors.policies.seats import Moment, Seats
from trajectory_tools.schema.specs import Array, Layout


@dataclasses.dataclass
class _Group:
    """Agents with the same policy and spaces, served as one batch."""

    agents: list[Hashable]
    seats: Seats
    idle: Array


class Team:
    def __init__(self, policies: Any, copies: int, seed: int | None, jit: bool | None) -> None:
        self._policies, self._copies, self._jit = policies, copies, jit
        self._seeds = np.random.SeedSequence(seed)
        self._bits = np.random.PCG64(self._seeds.spawn(1)[0])
        self._groups: list[_Group] = []
        self._calls: dict[bool, CompiledCall] = {}
        self.infos: dict[Hashable, Layout] = {}

    def admit(self, specs: Mapping[Hashable, AgentSpec]) -> None:
        alike: dict[Any, list[Hashable]] = {}
        for agent, spec in specs.items():
            alike.setdefault((id(self._policy_of(agent)), spec.signature()), []).append(agent)
        for agents in alike.values():
            spec, random = specs[agents[0]], np.random.default_rng(self._seeds.spawn(1)[0])
            try:
                seats = binding.bind(
                    self._policy_of(agents[0]), spec, len(agents) * self._copies, random
                )
            except ValueError as error:
                raise ValueError(f"agent {agents[0]!r}: {error}") from None
            self._groups.append(_Group(agents, seats, np.zeros(self._copies, spec.dtype)))
            self.infos |= dict.fromkeys(agents, seats.info)
            if seats.graph is not None:
                self._calls = {}

    def _policy_of(self, agent: Hashable) -> Any:
        if not isinstance(self._policies, Mapping):
            return self._policies
        try:
            return self._policies[agent]
        except KeyError:
            raise ValueError(
                f"agent {agent!r} has no policy; there are some for {list(self._policies)}. "
                "Give it one, or None for random actions."
            ) from None

    def act(self, acting: Mapping[Hashable, Array], moment: Moment) -> Actions:
        """The leaves of each acting agent's action, followed by those of its info."""
        due, graphs, inputs = [], [], []
        for group in self._groups:
            seats = group.seats
            if seats.graph is None and not any(agent in acting for agent in group.agents):
                continue
            steps = join_records([acting.get(agent, group.idle) for agent in group.agents])
            own = seats.inputs(steps, moment)
            due.append((group, steps))
            if seats.graph is not None:
                graphs.append(seats.graph)
                inputs.append(own)
        outputs: Any = iter(())
        if graphs:
            if moment.deterministic not in self._calls:
                self._calls[moment.deterministic] = CompiledCall(
                    graphs, moment.deterministic, self._jit
                )
            outputs = iter(self._calls[moment.deterministic](inputs, int(self._bits.random_raw())))
        chosen: Actions = {}
        for group, steps in due:
            try:
                leaves = group.seats.choose(
                    steps, next(outputs) if group.seats.graph else [], moment
                )
            except ValueError as error:
                error.args = (f"agent {group.agents[0]!r}: {error}",)
                raise
            for i, agent in enumerate(group.agents):
                if agent in acting:
                    where = slice(i * self._copies, (i + 1) * self._copies)
                    chosen[agent] = leaves if len(group.agents) == 1 else [x[where] for x in leaves]
        return chosen
