"""Adapters for Gymnasium and PettingZoo."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs import spaces
from trajectory_tools.collectors.envs.local import Batched, Single
from trajectory_tools.collectors.envs.steps import MASK, Actions, Traits
from trajectory_tools.schema.nests import map_with_paths, value_at
from trajectory_tools.schema.rows import FIRST, JOINT, LAST, LONE_AGENT, MID
from trajectory_tools.schema.specs import Array


def _mask_in(info: Any, outer_rank: int = 0) -> Any:
    if not isinstance(info, Mapping) or info.get(MASK) is None:
        return None
    return spaces.mask_spec(info[MASK], outer_rank)


class Gymnasium(Single):
    traits = Traits(several_agents=False)

    def reset(self, seed: int | None) -> None:
        observation, info = self.env.reset(seed=seed)
        if LONE_AGENT not in self.copies.specs:
            observed, acted = self.env.observation_space, self.env.action_space
            self.copies.declare_spaces(LONE_AGENT, observed, acted, _mask_in(info))
        self.begin()
        self.put(LONE_AGENT, FIRST, 0.0, 1, observation, info)
        self.commit(over=False)

    def step(self, actions: Actions) -> None:
        action = self.copies.action(LONE_AGENT, actions, self.index)
        observation, reward, terminated, truncated, info = self.env.step(action)
        over = bool(terminated or truncated)
        self.put(LONE_AGENT, LAST if over else MID, reward, not terminated, observation, info)
        self.commit(over)


class _PettingZoo(Single):
    _has_state = True

    def declare(self, agents: Any, infos: Mapping[Hashable, Any]) -> None:
        """In some games only the player to move has a mask; it then stands for the others' too."""
        masks = {agent: mask for agent, info in infos.items() if (mask := _mask_in(info))}
        for agent in agents:
            if agent not in self.copies.specs:
                acted, mask = self.env.action_space(agent), masks.get(agent)
                is_discrete = hasattr(acted, "n") and np.ndim(acted.n) == 0
                if mask is None and is_discrete and (masks or self.copies.masked):
                    mask = spaces.mask_spec(np.ones(acted.n, np.int8))
                self.copies.declare_spaces(agent, self.env.observation_space(agent), acted, mask)

    def start(self, infos: Mapping[Hashable, Any]) -> None:
        if not self.env.agents:
            raise ValueError("the environment has no agent after reset()")
        if JOINT not in self.copies.specs:
            self.declare(getattr(self.env, "possible_agents", ()), infos)
        self.begin()

    def state(self) -> Any:
        if self._has_state and self.copies.wants_state:
            try:
                state = self.env.state()
                return () if state is None else state
            except (NotImplementedError, AttributeError, TypeError):
                if self.episode > 1 or self.steps:
                    raise
                self._has_state = False
        return ()


class Parallel(_PettingZoo):
    traits = Traits(several_agents=True)

    def reset(self, seed: int | None) -> None:
        observations, infos = self.env.reset(seed=seed)
        self.start(infos)
        self._acting: list[Hashable] = []
        self._finished: set[Hashable] = set()
        self._admit(observations, {}, infos)
        self.commit(False, self.state())

    def _admit(self, observations: Any, rewards: Any, infos: Any) -> None:
        for agent in self.env.agents:
            if agent not in self._acting and agent not in self._finished:
                self.declare([agent], infos)
                observation = _observation(observations, agent)
                self.put(agent, FIRST, rewards.get(agent, 0.0), 1, observation, infos.get(agent))
                self._acting.append(agent)

    def step(self, actions: Actions) -> None:
        env, action, index = self.env, self.copies.action, self.index
        chosen = {agent: action(agent, actions, index) for agent in self._acting}
        observations, rewards, terminations, truncations, infos = env.step(chosen)
        listed, acted = env.agents, self._acting
        same = listed == acted
        self._acting = []
        for agent in acted:
            terminated = terminations.get(agent)
            if terminated or truncations.get(agent) or not (same or agent in listed):
                step_type = LAST
                self._finished.add(agent)
            else:
                step_type = MID
                self._acting.append(agent)
            observation, reward = _observation(observations, agent), rewards.get(agent, 0.0)
            self.put(agent, step_type, reward, not terminated, observation, infos.get(agent))
        if not same:
            self._admit(observations, rewards, infos)
        self.commit(not self._acting, self.state())


def _observation(observations: Mapping[Hashable, Any], agent: Hashable) -> Any:
    if agent not in observations:
        raise ValueError(
            f"agent {agent!r}: the environment returned no observation. It must give one to every "
            "agent that has just acted, on its last step too."
        )
    return observations[agent]


class TurnBased(_PettingZoo):
    traits = Traits(several_agents=True, turn_based=True)

    def reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.start(self.env.infos)
        self._started: set[Hashable] = set()
        self._advance()

    def step(self, actions: Actions) -> None:
        self.env.step(self.copies.action(self.env.agent_selection, actions, self.index))
        self._advance()

    def _advance(self) -> None:
        """Sees off the agents that have finished, up to the next one that can act."""
        env, state = self.env, self.state()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent not in self.copies.specs:
                self.declare([agent], {agent: info})
            if not (terminated or truncated):
                step_type = MID if agent in self._started else FIRST
                self.put(agent, step_type, reward, 1, observation, info)
                self._started.add(agent)
                break
            self.put(agent, LAST, reward, not terminated, observation, info)
            self._started.discard(agent)
            env.step(None)
        if not env.agents and not self.steps:
            raise ValueError("the game ended at reset(), before any agent could act")
        self.commit(not env.agents, state)


class Vector(Batched):
    """A Gymnasium vector environment, in any of its three autoreset modes."""

    traits = Traits(several_agents=False, pausable=False)

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.num_envs)
        # The metadata may be shared with another vector environment, so it comes second.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        mode = getattr(mode, "value", mode) or "NextStep"
        self._same_step = mode == "SameStep"
        # Where a copy can be reset alone, no tick is spent on it, and all modes give the same rows.
        plain = type(env).__name__ in ("SyncVectorEnv", "AsyncVectorEnv")
        self._resets = mode == "Disabled" or (plain and not self._same_step)
        self._resting = np.zeros(self.size, bool)

    def reset(self, seed: int | None) -> None:
        observation, info = self.env.reset(seed=seed)
        if LONE_AGENT not in self.copies.specs:
            observed, acted = self.env.single_observation_space, self.env.single_action_space
            self.copies.declare_spaces(LONE_AGENT, observed, acted, _mask_in(info, 1))
        self._resting[:] = False
        self._start(~self._resting, observation, info)

    def _record(
        self, which: Array, step_type: Any, reward: Any, discount: Any, observation: Any, info: Any
    ) -> None:
        if which.any():
            observation = self.copies.with_mask(LONE_AGENT, observation, info, (self.size,))
            self.put(LONE_AGENT, which, step_type, reward, discount, observation)
            self.commit(which, step_type is LAST)

    def _start(self, which: Array, observation: Any, info: Any) -> None:
        self.begin(which)
        self._record(which, FIRST, 0, 1, observation, info)

    def step(self, actions: Actions) -> None:
        if LONE_AGENT not in actions:  # Every copy is between episodes.
            specs = self.copies.specs[LONE_AGENT].action.specs
            actions = {
                LONE_AGENT: [
                    np.zeros((self.copies.size, *spec.shape), spec.dtype) for spec in specs
                ]
            }
        action = self.copies.action(LONE_AGENT, actions, self.where)
        observation, reward, terminated, truncated, info = self.env.step(action)
        rested, over = self._resting, np.asarray(terminated | truncated, bool) & ~self._resting
        self._record(~over & ~rested, MID, reward, 1, observation, info)
        if rested.any():
            self._start(rested, observation, info)
        restarts_at_once = self._resets or self._same_step
        self._resting = np.zeros_like(over) if restarts_at_once else over
        if not over.any():
            return
        final, final_info = observation, info
        if self._same_step:
            any_final = info["final_obs"][over][0]
            finals = [one if ended else any_final for one, ended in zip(info["final_obs"], over)]
            final = map_with_paths(
                lambda path, _: np.stack([value_at(one, path) for one in finals]), any_final
            )
            final_info = info.get("final_info")
        self._record(over, LAST, reward, np.logical_not(terminated), final, final_info)
        if self._resets:
            observation, info = self.env.reset(options={"reset_mask": over.copy()})
        if restarts_at_once:
            self._start(over, observation, info)
