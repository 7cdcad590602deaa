"""Collecting for several agents, and the whole job, with TF-Agents alone."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.environments import ParallelPyEnvironment, PyEnvironment
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import ArraySpec
from tf_agents.system import multiprocessing
from tf_agents.trajectories import PolicyStep, TimeStep, from_transition

from benchmarks import arena, data, particles, tick_tables
from benchmarks.work import Work


def _buffers(policies: dict, copies: int, length: int) -> dict:
    return {
        agent: TFUniformReplayBuffer(policy.trajectory_spec, copies, length)
        for agent, policy in policies.items()
    }


def _store_and_act(policies: dict, buffers: dict, first: np.ndarray) -> Callable:
    """One call a tick, which stores the last transition and chooses the next actions in XLA."""
    act = tf.function(lambda table: arena.actions(policies, table), jit_compile=True)
    # Variables carry the previous tick, because every argument makes the call dearer.
    previous, actions = tf.Variable(first), tf.Variable(tf.zeros(first.shape[:2], tf.int64))

    @tf.function
    def store_and_act(table):
        steps = arena.time_steps(previous.read_value()), arena.time_steps(table)
        chosen, written = tf.unstack(actions, axis=1), []
        for buffer, action, before, after in zip(buffers.values(), chosen, *steps, strict=True):
            row = from_transition(before, PolicyStep(action), after)
            # Unchained, the buffers' critical sections can deadlock on a machine with few cores.
            with tf.control_dependencies(written):
                written = [buffer.add_batch(row)]
        previous.assign(table)
        return actions.assign(act(table))

    call = store_and_act.get_concrete_function(tf.constant(first))
    return lambda table: call(tf.constant(table)).numpy()


def fused(copies: int) -> Work:
    env = arena.FreeEnvironment(copies)
    policies = arena.dqn_policies(env)
    buffers = _buffers(policies, copies, arena.LANE_CAPACITY)
    table = tick_tables.empty(copies, len(policies), *arena.OBSERVATION.shape)
    arena.fill(table, env.reset())
    store_and_act = _store_and_act(policies, buffers, table)

    def tick() -> None:
        actions = store_and_act(table)
        arena.fill(table, env.step(dict(zip(env.agents, actions.T, strict=True))))

    return arena.collecting(env, tick, buffers, units=1)


class _Share(PyEnvironment):
    """A process's copies, whose whole table is the observation."""

    def __init__(self, copies: int, agents: int) -> None:
        super().__init__()
        self._copies = particles.Copies(copies, agents)

    def observation_spec(self):
        return ArraySpec(self._copies.shape, np.float32)

    def action_spec(self):
        return ArraySpec(self._copies.shape[:2], np.int64)

    def _reset(self) -> TimeStep:
        return TimeStep(data.MID, 0.0, 1.0, self._copies.reset())

    def _step(self, action) -> TimeStep:
        return TimeStep(data.MID, 0.0, 1.0, self._copies.step(action))


class _Pool:
    """`particles.Copies`, shared out among the processes of a `ParallelPyEnvironment`."""

    def __init__(self, copies: int, agents: int, workers: int) -> None:
        _allow_processes()
        shares = [functools.partial(_Share, copies // workers, agents)] * workers
        with particles.pinning_new_processes():
            self._pool = ParallelPyEnvironment(shares, start_serially=False)
        self._shape, self.close = (workers, copies // workers, agents), self._pool.close

    def reset(self) -> np.ndarray:
        return np.concatenate(self._pool.reset().observation)

    def step(self, actions: np.ndarray) -> np.ndarray:
        return np.concatenate(self._pool.step(actions.reshape(self._shape)).observation)


_allow_processes = functools.cache(multiprocessing.enable_interactive_mode)


def spread(copies: int, workers: int) -> Work:
    pool = _Pool(copies, particles.AGENTS, workers)
    return particles.at_random(pool.reset(), pool.step, pool.close)


def job(workers: int) -> Work:
    from benchmarks import demo_job  # Here, so that the pool's processes do not load the demo.

    demo, (team, update) = demo_job.demo, demo_job.learners()
    if workers:
        env = _Pool(demo.COPIES, len(team), workers)
    else:
        env = particles.Copies(demo.COPIES, len(team))
    policies = {name: agent.collect_policy for name, agent in team.items()}
    buffers = _buffers(policies, demo.COPIES, demo.CAPACITY // demo.COPIES)
    table = env.reset()
    store_and_act = _store_and_act(policies, buffers, table)

    size, length = demo.UPDATES_A_ROUND * demo.BATCH_SIZE, demo.N_STEP + 1
    by_agent = {
        name: buffer.as_dataset(size, length).map(lambda items, info: items)
        for name, buffer in buffers.items()
    }
    batches = iter(tf.data.Dataset.zip(by_agent).prefetch(1))  # Drawn during the updates.

    def collect() -> None:
        nonlocal table
        steps = 0
        while steps < demo.STEPS_A_ROUND:
            table = env.step(store_and_act(table))
            if table[0, 0, tick_tables.STEP_TYPE] != data.FIRST:
                steps += demo.COPIES

    def one_round() -> None:
        collect()
        update(next(batches))

    return demo_job.training(one_round, team, env.close)
