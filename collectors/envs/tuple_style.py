"""Gymnasium environments in which each part of the Tuple spaces is an agent."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.masks import MASK, mask_in
from trajectory_tools.collectors.envs.spaces import filler_action
from trajectory_tools.collectors.envs.twins import layers
from trajectory_tools.collectors.envs.values import one_flag
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.spaces import spec_of
from trajectory_tools.schema.specs import Layout

ByAgent = dict[Hashable, Any]


def agents_of(env: Any, named: Sequence[Hashable] | None) -> list[Hashable]:
    """The agents that the user names, or that the environment declares. Empty for a lone agent."""
    observed, acted = env.observation_space, env.action_space
    are_tuples = all("Tuple" in class_names(space) for space in (observed, acted))
    count = len(acted) if are_tuples and len(observed) == len(acted) else 0
    if named is None:
        return [f"agent_{i}" for i in range(count)] if count and _declares(env, count) else []
    if named and not len(named) == len(set(named)) == count:
        raise ValueError(
            f"agents={named} must give one name to each part of Tuple observation and action "
            f"spaces, found {observed} and {acted}"
        )
    return list(named)


def _declares(env: Any, count: int) -> bool:
    names = ("n_agents", "num_agents")
    counts = [getattr(layer, name, None) for layer in layers(env) for name in names]
    return count in counts or _is_highway(env)


def _is_highway(env: Any) -> bool:
    kinds = (class_names(getattr(layer, "action_type", None)) for layer in layers(env))
    return any("MultiAgentAction" in names for names in kinds)


class TupleGame:
    """Gives such an environment the interface of a parallel PettingZoo one."""

    def __init__(self, env: Any, agents: list[Hashable]) -> None:
        self._env, self.possible_agents = env, agents
        self.agents: list[Hashable] = []
        # highway-env goes on driving and paying a vehicle after it has flagged it.
        self._end_together = _is_highway(env)

    def observation_space(self, agent: Hashable) -> Any:
        return self._env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: Hashable) -> Any:
        return self._env.action_space[self.possible_agents.index(agent)]

    def state(self) -> Any:
        return self._env.get_wrapper_attr("state")()

    def reset(self, seed: int | None) -> tuple[ByAgent, ByAgent]:
        observations, info = self._env.reset(seed=seed)
        self.agents = list(self.possible_agents)
        return self._split("the observation", observations), self._infos(info)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        everyone = self.possible_agents
        joint = [actions[agent] if agent in actions else self._filler(agent) for agent in everyone]
        observations, rewards, terminated, truncated, info = self._env.step(tuple(joint))
        terminations = self._flags("terminated", terminated)
        truncations = self._flags("truncated", truncated)
        self.agents = [
            agent for agent in everyone if not (terminations[agent] or truncations[agent])
        ]
        if self._end_together and self.agents:
            self.agents = list(everyone)
            terminations = truncations = dict.fromkeys(everyone, False)
        return (
            self._split("the observation", observations),
            self._shared_or_split("the reward", rewards),
            terminations,
            truncations,
            self._infos(info),
        )

    def _filler(self, agent: Hashable) -> Any:
        action = filler_action(Layout(spec_of(self.action_space(agent), "the action")), ())
        return map_leaves(lambda leaf: leaf[()], action)

    def _flags(self, name: str, flags: Any) -> ByAgent:
        by_agent = self._shared_or_split(f"`{name}`", flags)
        return {agent: one_flag(agent, name, flag) for agent, flag in by_agent.items()}

    def _infos(self, info: Any) -> ByAgent:
        """Every agent gets the whole info, with its own part of the mask."""
        if not isinstance(info, Mapping):
            return self._shared_or_split("the info", info)
        if mask_in(info) is None:
            return dict.fromkeys(self.possible_agents, info)
        masks = self._split(f"the {MASK}", info[MASK])
        return {agent: {**info, MASK: mask} for agent, mask in masks.items()}

    def _shared_or_split(self, what: str, value: Any) -> ByAgent:
        if isinstance(value, tuple | list | Mapping) or np.ndim(value):
            return self._split(what, value)
        return dict.fromkeys(self.possible_agents, value)

    def _split(self, what: str, values: Any) -> ByAgent:
        agents = self.possible_agents
        if isinstance(values, Mapping):
            if all(agent in values for agent in agents):
                return {agent: values[agent] for agent in agents}
        elif len(values) == len(agents):
            return dict(zip(agents, values))
        raise ValueError(
            f"{what}: expected one entry for each of the agents {agents}, found {values!r}. If "
            "they are the parts of one agent, pass agents=() to make_env."
        )
