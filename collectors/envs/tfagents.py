"""Adapters for TF-Agents environments, with one agent or with dicts by agent name."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.adapters import Batched, Single
from trajectory_tools.collectors.envs.local import Adapter
from trajectory_tools.collectors.envs.masks import MASK
from trajectory_tools.collectors.envs.spaces import filler_action
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.collectors.envs.twins import layers
from trajectory_tools.collectors.envs.values import lost_reward
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT, MID


def adapt(env: Any, agents: Sequence[Hashable] | None) -> Adapter:
    if hasattr(env, "pyenv") and type(env).__name__ == "TFPyEnvironment":
        env = env.pyenv  # Spares a round trip through TensorFlow on every step.
        if type(env).__name__ == "BatchedPyEnvironment" and env.batch_size == 1:
            (env,) = env.envs
    splitter = _AgentSplitter(env, agents)
    return _Batched(env, splitter) if env.batched else _Unbatched(env, splitter)


class _AgentStep(NamedTuple):
    step_type: Any
    reward: Any
    discount: Any
    observation: Any


class _AgentSplitter:
    """Splits time steps by agent, and joins actions."""

    def __init__(self, env: Any, agents: Sequence[Hashable] | None) -> None:
        self.observed, self.acted = env.time_step_spec().observation, env.action_spec()
        self.outer: tuple[int, ...] = (int(env.batch_size),) if env.batched else ()
        by_name = all(isinstance(spec, Mapping) for spec in (self.observed, self.acted))
        by_name = by_name and set(self.observed) == set(self.acted)
        if agents and not (by_name and set(agents) == set(self.observed)):
            raise ValueError(f"agents={agents} must be the keys of both observations and actions")
        self.guessed = agents is None
        if agents is None:
            agents = list(self.observed) if by_name else []
        self.names = list(agents)  # Empty for a lone agent.
        self.agents = self.names or [LONE_AGENT]
        self._is_tf = "TFEnvironment" in class_names(env)

    def declare(self, adapter: Adapter, seeds: list[int] | None) -> None:
        for agent in self.agents:
            if agent not in adapter.copies.specs:
                if self.names:
                    adapter.copies.declare_specs(agent, self.observed[agent], self.acted[agent])
                else:
                    adapter.copies.declare_specs(agent, self.observed, self.acted)
        if seeds is not None:
            _seed(adapter.env, seeds)

    def join(self, actions: list[Any]) -> Any:
        action = dict(zip(self.names, actions)) if self.names else actions[0]
        if self._is_tf:
            import tensorflow as tf  # Already loaded: the environment is made of it.

            return map_leaves(tf.constant, action)
        return action

    def split(self, step: Any) -> list[_AgentStep]:
        step_types = self._each("step_type", step.step_type)
        discounts = self._each("discount", step.discount)
        rewards = self._each("reward", step.reward)
        shares_reward = len(self.names) > 1 and rewards[0] is rewards[1]
        if self.guessed and shares_reward and np.any(step_types[0] != FIRST):
            raise ValueError(
                f"observations and actions are dicts of {self.names}, but the reward is one "
                f"number. Pass agents={self.names} if they are agents that share it, or "
                "agents=() if they are the parts of one agent."
            )
        observations = [step.observation[agent] for agent in self.names] or [step.observation]
        return list(map(_AgentStep, step_types, rewards, discounts, observations))

    def _each(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, Mapping) and self.names:
            return [np.asarray(value[agent]).reshape(self.outer) for agent in self.names]
        value = np.asarray(value)
        if value.shape == self.outer:
            return [value] * len(self.agents)
        if value.shape != (*self.outer, len(self.agents)):
            raise ValueError(
                f"the {name} has shape {value.shape}; expected {self.outer}, or one entry for each "
                f"of the agents {self.agents} on a last axis"
            )
        return list(value.T)


def _seed(env: Any, seeds: list[int]) -> None:
    """Gives each copy its seed, if it can be seeded at all."""
    classes = class_names(env)
    members = _members(env)
    if members:
        for member, seed in zip(members, seeds):
            _seed(member, [seed])
    # A ParallelPyEnvironment's process dies if it is asked for a seed that it cannot take.
    elif hasattr(env, "seed") and "ParallelPyEnvironment" not in classes:
        with contextlib.suppress(NotImplementedError):
            env.seed(seeds[0])


def _members(env: Any) -> Sequence[Any]:
    """The copies of a BatchedPyEnvironment, which may be wrapped. Empty for any other."""
    for layer in layers(env):
        if "BatchedPyEnvironment" in class_names(layer):
            return list(layer.envs)
    return []


def _info_of(env: Any, agent: Hashable) -> Any:
    """The info of the latest step: the agent's own, if the info is a dict by agent."""
    try:
        info = env.get_info()
    except (NotImplementedError, AttributeError):
        raise ValueError(
            f"info= needs get_info(), which {type(env).__name__} does not provide. Add it, or use "
            "labels=."
        ) from None
    if not isinstance(info, Mapping):
        return info
    if isinstance(info.get(agent), Mapping) and agent != LONE_AGENT:
        info = info[agent]
    # TF-Agents has masks in the observation only.
    return {key: value for key, value in info.items() if key != MASK}


class _Unbatched(Single):
    def __init__(self, env: Any, splitter: _AgentSplitter) -> None:
        super().__init__(env)
        self._splitter, self.traits = splitter, Traits(several_agents=bool(splitter.names))

    def reset(self, seeds: list[int] | None) -> None:
        self._splitter.declare(self, seeds)
        self._live: set[Hashable] = set()
        self.begin()
        self._take(self.env.reset())

    def step(self, actions: Actions) -> None:
        chosen = [
            map_leaves(np.asarray, self.copies.action(agent, actions, self.index))
            if agent in self._live
            else filler_action(self.copies.specs[agent].action, ())
            for agent in self._splitter.agents
        ]
        self._take(self.env.step(self._splitter.join(chosen)))

    def _take(self, time_step: Any) -> None:
        for agent, step in zip(self._splitter.agents, self._splitter.split(time_step)):
            step_type = int(step.step_type)
            if agent in self._live and step_type == FIRST:
                raise ValueError(f"agent {agent!r}: the environment restarted without a LAST step")
            # After a reset, get_info() may still give the info of the last step before it.
            info = _info_of(self.env, agent) if self.copies.kept_info and self.steps else None
            if agent in self._live:
                self.put(agent, step_type, step.reward, step.discount, step.observation, info)
            elif step_type != LAST:
                reward = step.reward if self.steps else 0.0
                self.put(agent, FIRST, reward, 1, step.observation, info)
            elif self.steps and step.reward:
                raise lost_reward(agent, float(step.reward))
            if step_type == LAST:
                self._live.discard(agent)
            else:
                self._live.add(agent)
        if not self._live and not self.steps:
            raise ValueError("the environment's reset() returned a LAST step")
        self.commit(not self._live)


class _Batched(Batched):
    """A copy that has ended rests for a tick, in which the environment restarts it."""

    def __init__(self, env: Any, splitter: _AgentSplitter) -> None:
        super().__init__(env, splitter.outer[0])
        self._splitter = splitter
        self.traits = Traits(several_agents=bool(splitter.names), pausable=False)
        self._live = np.zeros((len(splitter.agents), self.size), bool)
        self._all = np.ones(self.size, bool)

    def reset(self, seeds: list[int] | None) -> None:
        if self.copies.kept_info is not None and not _members(self.env):
            raise ValueError(
                f"info= cannot tell the copies of a {type(self.env).__name__} apart. Pass a "
                "factory for one unbatched environment, with num_envs and workers."
            )
        self._splitter.declare(self, seeds)
        self._live[:] = False
        self._take(self.env.reset())

    def step(self, actions: Actions) -> None:
        chosen = [
            self.copies.action(agent, actions, self.where)
            if agent in actions
            else filler_action(self.copies.specs[agent].action, (self.size,))
            for agent in self._splitter.agents
        ]
        self._take(self.env.step(self._splitter.join(chosen)))
        if not self._live.any():
            self._take(self.env.reset())

    def _take(self, time_step: Any) -> None:
        agents, steps = self._splitter.agents, self._splitter.split(time_step)
        step_types = np.array([step.step_type for step in steps])
        was_live = self._live
        if (was_live & (step_types == MID)).all():  # By far the most common tick.
            for agent, step in zip(agents, steps):
                self._put(agent, self._all, MID, step)
            self.commit(self._all, over=False)
            return
        resting: Any = ~was_live.any(axis=0)
        self._live = step_types != LAST
        starts = step_types == FIRST
        if (was_live & starts).any() or not starts.any(axis=0)[resting].all():
            raise ValueError(
                "a batched environment must return FIRST from the step after LAST, and only then. "
                "Make each copy restart itself, as with handle_auto_reset=True."
            )
        self.begin(resting)
        for agent, step, acted, live in zip(agents, steps, was_live, self._live):
            if len(paid := np.extract(~acted & ~live & ~resting & (step.reward != 0), step.reward)):
                raise lost_reward(agent, float(paid[0]))
            if (ends := acted & ~live).any():
                self._put(agent, ends, LAST, step)
            if live.any():
                step_type = np.where(acted, MID, FIRST)
                reward = np.where(resting, 0, step.reward)
                discount = np.where(acted, step.discount, 1)
                self._put(agent, live, step_type, step._replace(reward=reward, discount=discount))
        going: Any = self._live.any(axis=0)
        if not going.all():
            self.commit(~going, over=True)
        if going.any():
            self.commit(going, over=False)

    def _put(self, agent: Hashable, which: Any, step_type: Any, step: _AgentStep) -> None:
        infos = []
        if self.copies.kept_info is not None:
            members = zip(_members(self.env), self.steps)
            infos = [_info_of(member, agent) if steps else None for member, steps in members]
        observation = self.copies.formats[agent].fitted(agent, step.observation)
        self.put(agent, which, step_type, step.reward, step.discount, observation, infos)
