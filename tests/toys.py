"""Awkward little environments whose observations say where they came from."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from trajectory_tools.collectors.seeding import Purpose, Seeding

_SHORT_NAMES = {
    number: seed + copy
    for seed in range(20)
    for copy, number in enumerate(Seeding(seed).numbers(Purpose.ENVIRONMENT, 64))
}


def short_name(seed):
    """For the first seed of a driver's copy, the driver's seed plus the copy's number."""
    return _SHORT_NAMES.get(seed, seed % 1000)


class Counter(gymnasium.Env):
    """Observes (seed, episode, step) in one array that it keeps changing."""

    observation_space = spaces.Box(0, 1000, (3,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(
        self, length=lambda seed, episode: 2 + (seed + episode) % 3, fail=None, reuse=True
    ):
        self.length, self.fail, self.reuse = length, fail, reuse
        self.seen, self.calls = np.zeros(3, np.float32), 0

    def observe(self):
        return self.seen if self.reuse else self.seen.copy()

    def reset(self, seed=None, options=None):
        if seed is None:
            self.seen[1:] = self.seen[1] + 1, 0
        else:
            self.seen[:] = short_name(seed), 0, 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.calls += 1
        if self.fail:
            self.fail(self.calls)
        self.seen[2] += 1
        seed, episode, step = self.seen
        over = step == self.length(seed, episode)
        return self.observe(), float(action), over and episode % 2 == 0, over, {}


class Shifts(ParallelEnv):
    """Each agent is there from one step to another. It has no `possible_agents`."""

    metadata = {}  # noqa: RUF012

    def __init__(self, shifts=None):
        self.shifts = shifts or {"a": (0, 4), "b": (0, 2), ("late", 1): (1, 3)}

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (2,), np.int32)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def state(self):
        return np.int32(self.time)

    def look(self, agents):
        self.agents = [a for a, (start, end) in self.shifts.items() if start <= self.time < end]
        return {agent: np.array([self.episode, self.time]) for agent in {*agents, *self.agents}}

    def reset(self, seed=None, options=None):
        self.time, self.episode = 0, self.episode + 1 if seed is None else 100 * short_name(seed)
        return self.look([]), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        seen = self.look(actions)
        rewards = {a: self.time * (1 + list(self.shifts).index(a)) for a in seen}
        return (
            seen,
            rewards,
            {a: a not in self.agents for a in seen},
            dict.fromkeys(seen, False),
            {},
        )


class Masked(gymnasium.Env):
    """Gives a new mask in each info, and refuses illegal actions."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(5, start=2)

    def look(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0, 0], np.int8))
        return self.np_random.uniform(-1, 1, 2), {"action_mask": self.mask}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        assert self.mask[action - 2]
        observation, info = self.look()
        return observation, 1, self.np_random.random() < 0.2, False, info


class Spaces(gymnasium.Env):
    """Observes a sample of one space, and checks actions against another."""

    def __init__(self, observed, acted):
        self.observation_space, self.action_space = observed, acted

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.action = action
        return self.observation_space.sample(), 0, False, False, {}
