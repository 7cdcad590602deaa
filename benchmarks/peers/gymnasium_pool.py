"""Gymnasium's pool of processes, each with several copies behind one observation."""

import functools

import gymnasium
import numpy as np

from benchmarks import particles
from benchmarks.work import Work


class _Share(gymnasium.Env):
    """Rewards and step types travel in the observation, and so through shared memory."""

    def __init__(self, copies: int, agents: int) -> None:
        self._copies = particles.Copies(copies, agents)
        shape = self._copies.shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)
        self.action_space = gymnasium.spaces.Box(0, particles.ACTIONS - 1, shape[:2], np.int64)

    def reset(self, *, seed=None, options=None):
        return self._copies.reset(), {}

    def step(self, action):
        return self._copies.step(action), 0.0, False, False, {}


def make(copies: int, workers: int, agents: int) -> gymnasium.vector.AsyncVectorEnv:
    shares = [functools.partial(_Share, copies // workers, agents)] * workers
    with particles.pinning_new_processes():
        return gymnasium.vector.AsyncVectorEnv(shares, copy=False, context="spawn")


def spread(copies: int, workers: int) -> Work:
    pool = make(copies, workers, particles.AGENTS)
    return particles.at_random(pool.reset()[0], lambda actions: pool.step(actions)[0], pool.close)
