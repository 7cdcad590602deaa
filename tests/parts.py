"""Small sources for the tests of `select`, `map_episodes` and `mix`."""

import numpy as np

import trajectory_tools as tt
from tests.toys import Shifts
from tests.twin import episode, stack, whole
from trajectory_tools import collectors


def numbered(count, first=0, **options):
    """Episode n observes from 100 n on, and has 1 + n % 3 actions that each earn n."""
    buffer = tt.ReplayBuffer(**options)
    for number in range(first, first + count):
        rows = stack(episode(100 * number, [number] * (1 + number % 3), number % 2 == 0))
        buffer.add_episode(rows, metadata={"number": number})
    return buffer


def numbers_in(source, **options):
    """Those of the episodes that its items come from."""
    observations = whole(source, tt.Windows(1), **options)[0].observation
    return np.unique(observations // 100).tolist()


def team(episodes=6, **options):
    """Agent "a" earns 10 in 4 steps, and "b" earns 6 in each of the middle two."""
    buffers = tt.AgentBuffers(**options)
    env = collectors.make_env(lambda: Shifts({"a": (0, 4), "b": (1, 3)}))
    collectors.MultiAgentDriver(env, buffers=buffers, seed=0).run(episodes=episodes)
    return buffers
