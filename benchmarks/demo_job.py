"""The demo's agents, and the check of a loop that collects and trains as the demo does."""

import functools
from collections.abc import Callable

import tensorflow as tf

import trajectory_tools as tt
from benchmarks import particles
from benchmarks.work import Delivery, Work
from examples import demo
from trajectory_tools import collectors


@functools.cache
def learners() -> tuple[dict, Callable]:
    """The agents and their update, which takes long to compile."""
    with collectors.make_env(demo.simple_spread_v4) as env:
        team = demo.make_team(env)
    return team, demo.updater(team)


def some_items() -> dict:
    """Enough for a round's updates, as tensors."""
    buffers = tt.AgentBuffers()
    with collectors.MultiAgentDriver(demo.simple_spread_v4, None, buffers) as driver:
        driver.run(episodes=2)
    view = tt.Transitions(demo.N_STEP, demo.GAMMA)
    items, _ = buffers.sample(view, demo.UPDATES_A_ROUND * demo.BATCH_SIZE)
    return tf.nest.map_structure(tf.constant, items)


def training(one_round: Callable[[], object], team: dict, close: Callable[[], object]) -> Work:
    """Environment steps a second. What a round delivers is the updates of all agents."""
    for agent in team.values():
        agent.train_step_counter.assign(0)
    measure = particles.steady_rate(one_round, demo.STEPS_A_ROUND)  # Runs one round.
    updates = sum(int(agent.train_step_counter) for agent in team.values())
    return Work(measure, Delivery(updates), close)
