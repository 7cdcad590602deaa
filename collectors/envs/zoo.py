"""Adapters for PettingZoo's two kinds of environment."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.adapters import Single
from trajectory_tools.collectors.envs.masks import mask_in
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.collectors.envs.values import lost_reward, one_flag, one_reward
from trajectory_tools.schema.rows import FIRST, JOINT, LAST, MID

ByAgent = Mapping[Hashable, Any]


class _PettingZoo(Single):
    def __init__(self, env: Any, game: Any = None) -> None:
        """`game` gives PettingZoo's interface to an `env` that has another."""
        super().__init__(env)
        self.game = env if game is None else game
        self._finished: set[Hashable] = set()  # In this episode.
        self._any_truncated = False  # Likewise.

    def declare(self, agent: Hashable, infos: ByAgent) -> None:
        """In some games only the player to move has a mask; it then stands for the others' too."""
        if agent in self.copies.specs:
            return
        acted, mask = self.game.action_space(agent), mask_in(infos.get(agent))
        if mask is None and "Discrete" in class_names(acted):
            others_have_masks = any(mask_in(info) is not None for info in infos.values())
            if others_have_masks or self.copies.has_info_masks:
                mask = np.ones(acted.n, np.int8)
        observed = self.game.observation_space(agent)
        all_infos = [infos.get(agent), *infos.values()]
        self.copies.declare_spaces(agent, observed, acted, mask, all_infos)

    def start(self, infos: ByAgent) -> None:
        copies = self.copies
        if not self.game.agents:
            raise ValueError("the environment has no agent after reset()")
        if JOINT not in copies.specs:
            for agent in getattr(self.game, "possible_agents", self.game.agents):
                self.declare(agent, infos)
            observed = sum(spec.observation.row_bytes for spec in copies.specs.values())
            copies.declare_joint(copies.state.choose_spec(self.game, observed))
        self._finished, self._any_truncated = set(), False
        self.begin()


def _flags(agent: Hashable, terminated: Any, truncated: Any) -> tuple[bool, bool]:
    """Whether the agent has terminated, and whether it has finished for any reason."""
    if terminated is False and truncated is False:
        return False, False
    terminated = one_flag(agent, "terminated", terminated)
    return terminated, one_flag(agent, "truncated", truncated) or terminated


class Parallel(_PettingZoo):
    traits = Traits(several_agents=True)

    def reset(self, seeds: list[int] | None) -> None:
        observations, infos = self.game.reset(seed=seeds[0] if seeds else None)
        self.start(infos)
        self._acting: list[Hashable] = []
        self._owed: dict[Hashable, float] = {}  # Paid to agents that were not in the episode.
        for agent in self.game.agents:
            self._admit(agent, observations, infos)
        self.commit(False, self.copies.state.read(self.game))

    def step(self, actions: Actions) -> None:
        game, action, index = self.game, self.copies.action, self.index
        chosen = {agent: action(agent, actions, index) for agent in self._acting}
        outcome = game.step(chosen)
        observations, rewards, terminations, truncations, infos = outcome
        listed, acted = game.agents, self._acting
        same = listed == acted
        self._acting = []
        if not same:
            listed = set(listed)
        for agent in acted:
            terminated, is_over = _flags(agent, terminations.get(agent), truncations.get(agent))
            if is_over or not (same or agent in listed):
                step_type = LAST
                self._any_truncated |= not terminated
                self._finished.add(agent)
            else:
                step_type = MID
                self._acting.append(agent)
            observation, reward = _observation(observations, agent), rewards.get(agent, 0.0)
            self.put(agent, step_type, reward, not terminated, observation, infos.get(agent))
        if not same or rewards.keys() != chosen.keys():
            self._see_to_others(set(acted), *outcome)
        if self._owed and not self._acting:
            raise lost_reward(*self._owed.popitem())
        state = self.copies.state.read(game, not self._acting and not self._any_truncated)
        self.commit(not self._acting, state)

    def _see_to_others(
        self,
        acted: set[Hashable],
        observations: ByAgent,
        rewards: ByAgent,
        terminations: ByAgent,
        truncations: ByAgent,
        infos: ByAgent,
    ) -> None:
        """The agents that did not act may be paid, join, or come back."""
        listed = dict.fromkeys(self.game.agents)
        for agent in {**listed, **rewards}:
            if agent in acted:
                continue
            if reward := one_reward(agent, rewards.get(agent, 0.0)):
                self._owed[agent] = self._owed.get(agent, 0.0) + reward
            terminated, is_over = _flags(agent, terminations.get(agent), truncations.get(agent))
            if agent in self._finished:  # Some environments go on listing such an agent.
                if agent in listed and agent in observations and not is_over:
                    self._admit(agent, observations, infos)
            elif agent in listed and not is_over:
                self._admit(agent, observations, infos)
            elif is_over and agent in observations and (agent in listed or reward):
                self.declare(agent, infos)  # It finishes as it joins.
                self._finished.add(agent)
                reward, observation = self._owed.pop(agent, 0.0), observations[agent]
                self.put(agent, LAST, reward, not terminated, observation, infos.get(agent))

    def _admit(self, agent: Hashable, observations: ByAgent, infos: ByAgent) -> None:
        self.declare(agent, infos)
        reward, observation = self._owed.pop(agent, 0.0), _observation(observations, agent)
        self.put(agent, FIRST, reward, 1, observation, infos.get(agent))
        self._acting.append(agent)


def _observation(observations: ByAgent, agent: Hashable) -> Any:
    if agent not in observations:
        raise ValueError(
            f"agent {agent!r}: the environment returned no observation. It must give one to every "
            "agent that has just acted, on its last step too."
        )
    return observations[agent]


class TurnBased(_PettingZoo):
    traits = Traits(several_agents=True, turn_based=True)

    def reset(self, seeds: list[int] | None) -> None:
        self.env.reset(seed=seeds[0] if seeds else None)
        self.start(self.env.infos)
        self._started: set[Hashable] = set()
        self._advance()

    def step(self, actions: Actions) -> None:
        env = self.env
        env.step(self.copies.action(env.agent_selection, actions, self.index))
        rewards = getattr(env, "rewards", {})
        for agent in rewards.keys() - env.agents:  # These get no turn in which to be told.
            if one_reward(agent, rewards[agent]):
                raise lost_reward(agent, rewards[agent])
        self._advance()

    def _advance(self) -> None:
        """Sees off the agents that have finished, up to the next one that can act."""
        env = self.env
        flags = getattr(env, "terminations", {})
        have_terminated = all(np.all(flags.get(agent, False)) for agent in env.agents)
        state = self.copies.state.read(env, have_terminated and not self._any_truncated)
        is_over = True
        while is_over and env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            terminated, is_over = _flags(agent, terminated, truncated)
            if agent not in self.copies.specs:
                self.declare(agent, {agent: info})
            if is_over:
                self._see_off(agent, reward, terminated, observation, info)
                env.step(None)
            else:
                step_type = MID if agent in self._started else FIRST
                self.put(agent, step_type, reward, 1, observation, info)
                self._started.add(agent)
        if is_over and not self.steps:
            raise ValueError("the game ended at reset(), before any agent could act")
        if is_over and self._started:
            raise ValueError(
                f"agent {self._started.pop()!r}: it left the game without a last turn, so its last "
                "action has no outcome. Set its flag, and remove it when it is stepped with None."
            )
        self.commit(is_over, state)

    def _see_off(
        self, agent: Hashable, reward: Any, terminated: bool, observation: Any, info: Any
    ) -> None:
        if agent in self._started or agent not in self._finished:
            self.put(agent, LAST, reward, not terminated, observation, info)
            self._any_truncated |= not terminated
            self._started.discard(agent)
            self._finished.add(agent)
        elif one_reward(agent, reward):
            raise lost_reward(agent, reward)
