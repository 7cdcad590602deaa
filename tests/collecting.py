"""Helpers for the tests of drivers and policies."""

import keras
import numpy as np
import optree

import trajectory_tools as tt
from tests.twin import whole
from trajectory_tools.collectors import MultiAgentDriver


def collect(env, policies=None, seed=0, **limit):
    buffers = tt.AgentBuffers()
    result = MultiAgentDriver(env, policies, buffers, seed=seed).run(**limit)
    return buffers, result


def steps_of(env, policy, steps=60, seed=0, **options):
    """The rows of the first agent's actions."""
    buffers = tt.AgentBuffers()
    MultiAgentDriver(env, policy, buffers, seed=seed, **options).run(steps)
    rows = whole(next(iter(buffers.values())), tt.Steps())[0]
    assert len(rows.reward) == steps
    return rows


def constant(*values):
    return lambda observation: np.tile(
        np.float32(values), (len(optree.tree_leaves(observation)[0]), 1)
    )


def head(inputs, values, activation=None, library=keras, **options):
    """A dense layer that gives `activation(values)` for any input."""
    bias = library.initializers.Constant(list(values))
    return library.layers.Dense(len(values), activation, True, "zeros", bias, **options)(inputs)


def episodes_of(buffers, agent="agent"):
    return whole(buffers[agent], tt.Episodes())[0]


def assert_unbroken(buffers):
    """Every transition of a `Counter` goes to the next step of the same episode."""
    step, _, after = whole(buffers, tt.Transitions())[0]
    assert len(step.observation)
    assert (after.observation - step.observation == [0, 0, 1]).all()
    assert tt.check(buffers) == []
