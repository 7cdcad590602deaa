"""Helpers for the tests of drivers and policies."""

import trajectory_tools as tt
from tests.twin import whole
from trajectory_tools.collectors import MultiAgentDriver


def collect(env, policies=None, seed=0, **limit):
    buffers = tt.AgentBuffers()
    result = MultiAgentDriver(env, policies, buffers, seed=seed).run(**limit)
    return buffers, result


def episodes_of(buffers, agent="agent"):
    return whole(buffers[agent], tt.Episodes())[0]


def assert_unbroken(buffers):
    """Every transition of a `Counter` goes to the next step of the same episode."""
    step, _, after = whole(buffers, tt.Transitions())[0]
    assert len(step.observation)
    assert (after.observation - step.observation == [0, 0, 1]).all()
    assert tt.check(buffers) == []
