"""The demo's loop with no library for its experience: a pool, one XLA call a tick, and NumPy."""

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import PolicyStep, TimeStep, Transition

from benchmarks import arena, demo_job, particles, tick_tables
from benchmarks.data import MID
from benchmarks.demo_job import demo
from benchmarks.peers import gymnasium_pool
from benchmarks.work import Work

STEPS, EPSILON = particles.EPISODE_STEPS, 0.15


def _transitions(tables: np.ndarray, actions: np.ndarray, starts: np.ndarray) -> Transition:
    """Of one agent, whose episodes lie end to end. They all end by a time limit."""
    steps = np.minimum(STEPS - starts % (STEPS + 1), demo.N_STEP)
    total = np.zeros(len(starts), np.float32)
    for i in range(demo.N_STEP):
        rewards = tables[starts + np.minimum(i + 1, steps), tick_tables.REWARD]
        total += demo.GAMMA**i * rewards * (i < steps)
    discount = (demo.GAMMA ** (steps - 1)).astype(np.float32)
    before, after = (
        tables.take(rows, axis=0)[:, tick_tables.OBSERVATION] for rows in (starts, starts + steps)
    )
    kinds = np.full(len(starts), MID, np.int32)
    return Transition(
        TimeStep(kinds, total, discount, before),
        PolicyStep(actions.take(starts)),
        TimeStep(kinds, total, discount, after),
    )


def job(workers: int) -> Work:
    """A round is one episode in each copy."""
    (team, update), random = demo_job.learners(), np.random.default_rng(0)
    pool = gymnasium_pool.make(demo.COPIES, workers, len(team))
    table = np.concatenate(pool.reset()[0])
    greedy = {name: agent.policy for name, agent in team.items()}
    act = tf.function(lambda table: arena.actions(greedy, table), jit_compile=True)
    call = act.get_concrete_function(tf.constant(table))
    shape = len(team), demo.CAPACITY // demo.STEPS_A_ROUND, demo.COPIES, STEPS + 1
    tables, actions = np.zeros((*shape, table.shape[-1]), np.float32), np.zeros(shape, np.int64)
    rounds, count = 0, demo.UPDATES_A_ROUND * demo.BATCH_SIZE

    def one_round() -> None:
        nonlocal table, rounds
        slot, rounds = rounds % shape[1], rounds + 1
        for step in range(STEPS + 1):
            chosen = call(tf.constant(table)).numpy()
            draws = random.random(chosen.shape) / EPSILON
            np.copyto(chosen, draws * particles.ACTIONS, "unsafe", where=draws < 1)
            tables[:, slot, :, step], actions[:, slot, :, step] = table.swapaxes(0, 1), chosen.T
            table = np.concatenate(pool.step(chosen.reshape(workers, -1, len(team)))[0])
        items = {}
        for name, own_tables, own_actions in zip(team, tables, actions, strict=True):
            episodes = random.integers(min(rounds, shape[1]) * demo.COPIES, size=count)
            starts = episodes * (STEPS + 1) + random.integers(STEPS, size=count)
            flat = own_tables.reshape(-1, table.shape[-1])
            items[name] = _transitions(flat, own_actions.ravel(), starts)
        update(items)

    return demo_job.training(one_round, team, pool.close)
