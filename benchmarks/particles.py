"""The real environment. It has a module to itself so that workers import little else."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator

import numpy as np
from mpe2 import simple_spread_v4

from benchmarks import tick_tables
from benchmarks.data import FIRST, LAST, MID
from benchmarks.work import Delivery, Measure, Work, rate

AGENTS, ACTIONS = 4, 5
EPISODE_STEPS = 25
_LONGER = 4


def make(agents: int = AGENTS):
    return simple_spread_v4.parallel_env(N=agents, max_cycles=EPISODE_STEPS)


@contextlib.contextmanager
def pinning_new_processes() -> Iterator[None]:
    """Gives a peer's workers what ours have: a core each, and no right to interrupt the driver."""
    before = set(multiprocessing.active_children())
    yield
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
    for process, core in zip(set(multiprocessing.active_children()) - before, cores):
        os.sched_setaffinity(process.pid, {core})
        os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))


def steady_rate(step: Callable[[], object], units: float) -> Measure:
    """`rate` in longer rounds, since one episode of every copy fills much of a short one."""
    measure = rate(step, units)
    return lambda seconds: measure(_LONGER * seconds)


def bare_episodes(copies: int, agents: int) -> Callable[[], None]:
    """A function that plays one episode in each copy, tick by tick, with actions made before."""
    envs = [make(agents) for _ in range(copies)]
    draws = np.random.default_rng(0).integers(ACTIONS, size=(EPISODE_STEPS, agents)).tolist()
    ticks = [dict(zip(envs[0].possible_agents, draw, strict=True)) for draw in draws]

    def play() -> None:
        for env in envs:
            env.reset()
        for actions in ticks:
            for env in envs:
                env.step(actions)

    return play


def at_random(table: np.ndarray, step: Callable, close: Callable[[], object]) -> Work:
    """Stores random play in NumPy arrays. `step` gives the next table of some `Copies`."""
    shape, random = table.shape[:-1], np.random.default_rng(0)
    by_copy = (-1, *table.shape[-2:])
    rows = tick_tables.Rows(2 * EPISODE_STEPS, table.reshape(by_copy))

    def episodes() -> None:
        nonlocal table
        for actions in random.integers(ACTIONS, size=(EPISODE_STEPS + 1, *shape)):
            rows.add(table.reshape(by_copy), actions.reshape(-1, AGENTS))
            table = step(actions)

    measure = steady_rate(episodes, EPISODE_STEPS * len(table.reshape(by_copy)))
    return Work(measure, Delivery(rows.num_frames()), close)


class Copies:
    """Copies whose episodes end together, as one table a tick. The tick after LAST resets."""

    def __init__(self, count: int, agents: int = AGENTS) -> None:
        self._envs = [make(agents) for _ in range(count)]
        self.agents = self._envs[0].possible_agents
        (width,) = self._envs[0].observation_space(self.agents[0]).shape
        self._table = tick_tables.empty(count, agents, width)
        self.shape = self._table.shape

    def reset(self) -> np.ndarray:
        return self._filled(FIRST, 0, [env.reset()[0] for env in self._envs])

    def step(self, actions: np.ndarray) -> np.ndarray:
        """`actions` is `[copies, agents]`."""
        if not self._envs[0].agents:
            return self.reset()
        observations, rewards = [], []
        for env, chosen in zip(self._envs, actions.tolist(), strict=True):
            observed, paid, *_ = env.step(dict(zip(self.agents, chosen, strict=True)))
            observations.append(observed)
            rewards.append([paid[agent] for agent in self.agents])
        return self._filled(MID if self._envs[0].agents else LAST, rewards, observations)

    def _filled(self, step_type: int, rewards, observations: list[dict]) -> np.ndarray:
        table = self._table
        table[..., tick_tables.STEP_TYPE] = step_type
        table[..., tick_tables.REWARD] = rewards
        table[..., tick_tables.DISCOUNT] = 1
        table[..., tick_tables.OBSERVATION] = [
            [observed[agent] for agent in self.agents] for observed in observations
        ]
        return table

    def close(self) -> None:
        for env in self._envs:
            env.close()
