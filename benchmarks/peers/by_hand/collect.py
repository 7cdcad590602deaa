"""Collecting with no library: one XLA call a tick, and rows assigned into NumPy arrays."""

import numpy as np
import tensorflow as tf

from benchmarks import arena, tick_tables
from benchmarks.work import Work


def one_call(copies: int) -> Work:
    """The call is greedy, and NumPy explores: TF-Agents' own exploration is slower."""
    env = arena.FreeEnvironment(copies)
    policies = {agent: one.wrapped_policy for agent, one in arena.dqn_policies(env).items()}
    table = tick_tables.empty(copies, len(policies), *arena.OBSERVATION.shape)
    arena.fill(table, env.reset())
    act = tf.function(lambda table: arena.actions(policies, table), jit_compile=True)
    call = act.get_concrete_function(tf.constant(table))
    rows, random = tick_tables.Rows(arena.LANE_CAPACITY, table), np.random.default_rng(0)

    def tick() -> None:
        actions = call(tf.constant(table)).numpy()
        draws = random.random(actions.shape) / arena.EPSILON
        np.copyto(actions, draws * (arena.ACTION.maximum + 1), "unsafe", where=draws < 1)
        rows.add(table, actions)
        arena.fill(table, env.step(dict(zip(env.agents, actions.T, strict=True))))

    return arena.collecting(env, tick, {"all": rows}, units=1)
