"""All agents' policies, acting together."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from trajectory_tools.collectors.envs.steps import Actions, AgentSpec, join_records
from trajectory_tools.collectors.policies import binding
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Graph
from trajectory_tools.collectors.policies.compiled import CompiledCall
from trajectory_tools.schema.specs import Array, Layout

Policies: TypeAlias = binding.PolicyLike | Mapping[Any, binding.PolicyLike]
"""One policy that all agents share, or one for each."""


@dataclasses.dataclass
class _Group:
    """Agents with the same policy and spaces, served as one batch."""

    agents: list[Hashable]
    policy: BoundPolicy
    idle: Array  # Stands in for the records of an agent that has none.


class MultiAgentPolicy:
    def __init__(self, policies: Policies, copies: int, seed: int | None, jit: bool | None) -> None:
        self._policies, self._copies, self._jit = policies, copies, jit
        self._seeds = np.random.SeedSequence(seed)
        self._bits = np.random.PCG64(self._seeds.spawn(1)[0])
        self._groups: list[_Group] = []
        self._calls: dict[bool, CompiledCall] = {}
        self.infos: dict[Hashable, Layout] = {}

    def add_agents(self, specs: Mapping[Hashable, AgentSpec]) -> None:
        alike: dict[Any, list[Hashable]] = {}
        for agent, spec in specs.items():
            alike.setdefault((id(self._policy_of(agent)), spec.signature()), []).append(agent)
        for agents in alike.values():
            spec, random = specs[agents[0]], np.random.default_rng(self._seeds.spawn(1)[0])
            try:
                policy = binding.bind(
                    self._policy_of(agents[0]), spec, len(agents) * self._copies, random
                )
            except ValueError as error:
                raise ValueError(f"agent {agents[0]!r}: {error}") from None
            self._groups.append(_Group(agents, policy, np.zeros(self._copies, spec.dtype)))
            self.infos |= dict.fromkeys(agents, policy.info)
            if policy.graph is not None:
                self._calls = {}

    def _policy_of(self, agent: Hashable) -> binding.PolicyLike:
        if not isinstance(self._policies, Mapping):
            return self._policies
        try:
            return self._policies[agent]
        except KeyError:
            raise ValueError(
                f"agent {agent!r} has no policy; there are some for {list(self._policies)}. "
                "Give it one, or None for random actions."
            ) from None

    def act(self, acting: Mapping[Hashable, Array], context: ActingContext) -> Actions:
        """The leaves of each acting agent's action, followed by those of its info."""
        due, graphs, inputs = [], [], []
        for group in self._groups:
            policy = group.policy
            if policy.graph is None and not any(agent in acting for agent in group.agents):
                continue
            steps = join_records([acting.get(agent, group.idle) for agent in group.agents])
            arrays = policy.inputs(steps, context)
            due.append((group, steps))
            if policy.graph is not None:
                graphs.append(policy.graph)
                inputs.append(arrays)
        results = iter(self._run(graphs, inputs, context.deterministic) if graphs else ())
        chosen: Actions = {}
        for group, steps in due:
            outputs = next(results) if group.policy.graph else []
            try:
                leaves = group.policy.choose(steps, outputs, context)
            except ValueError as error:
                error.args = (f"agent {group.agents[0]!r}: {error}",)
                raise
            for i, agent in enumerate(group.agents):
                if agent not in acting:
                    continue
                if len(group.agents) == 1:
                    chosen[agent] = leaves
                else:
                    streams = slice(i * self._copies, (i + 1) * self._copies)
                    chosen[agent] = [leaf[streams] for leaf in leaves]
        return chosen

    def _run(
        self, graphs: list[Graph], inputs: list[list[Array]], deterministic: bool
    ) -> list[list[Array]]:
        if deterministic not in self._calls:
            self._calls[deterministic] = CompiledCall(graphs, deterministic, self._jit)
        return self._calls[deterministic](inputs, int(self._bits.random_raw()))
