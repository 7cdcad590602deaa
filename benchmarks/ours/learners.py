"""Views with goals, and many agents stacked."""

import functools
import operator

import numpy as np
import optree

import trajectory_tools as tt
from benchmarks import arena
from benchmarks.work import Delivery, Work, rate
from trajectory_tools import collectors, datasets

LANES, EPISODE, BATCH_SIZE = 16, 200, 256


@functools.cache
def _goal_buffer(rows: int) -> tt.ReplayBuffer:
    """Small rows: 17 floats of observation and 6 of action."""
    buffer, random = tt.ReplayBuffer(capacity=rows), np.random.default_rng(0)
    sizes = {"observation": 11, "achieved_goal": 3, "desired_goal": 3}
    step_types = np.int32([0] + [1] * (EPISODE - 1) + [2, 0])
    ones = np.ones(LANES, np.float32)
    for tick in range(rows // LANES + 1000):
        now, following = (np.full(LANES, step_types[tick % (EPISODE + 1) + i]) for i in (0, 1))
        seen = {name: random.random((LANES, size), np.float32) for name, size in sizes.items()}
        action = random.random((LANES, 6), np.float32)
        buffer.add_batch(tt.Trajectory(now, seen, action, (), following, ones, ones))
    return buffer


def _sparse_reward(achieved, desired):
    return (np.square(achieved - desired).sum(axis=-1) < 0.01) - 1.0


def _batches(dataset) -> Work:
    batches = iter(dataset)
    return Work(rate(batches.__next__), Delivery(np.size(next(batches)[1].mask)))


def goals(rows: int, extra: str | None = None) -> Work:
    options = {
        None: {},
        "`Goal`": {"goal": tt.Goal()},
        "`Hindsight`": {"goal": tt.Hindsight(_sparse_reward)},
    }[extra]
    return _batches(datasets.sample(_goal_buffer(rows), tt.Transitions(**options), BATCH_SIZE))


@functools.cache
def _team(agents: int) -> tt.AgentBuffers:
    buffers = tt.AgentBuffers()
    env = collectors.make_env(arena.FreeEnvironment(4, agents))
    collectors.MultiAgentDriver(env, None, buffers, seed=0).run(steps=4000, progress=False)
    return buffers


def stacked(agents: int, batch_size: int, in_one_buffer: bool = False) -> Work:
    buffers, view = _team(agents), tt.Transitions()
    if not in_one_buffer:
        return _batches(datasets.sample(buffers, view, batch_size, aligned=True, stack=True))
    alone = tt.ReplayBuffer(capacity=sum(map(len, buffers.values())))
    for buffer in buffers.values():
        for items, info in datasets.single_pass(buffer, tt.Episodes(), 1).as_numpy_iterator():
            alone.add_episode(optree.tree_map(operator.itemgetter(info.mask), items))
    return _batches(datasets.sample(alone, view, batch_size * agents))
