"""The real environment. It has a module to itself so that workers import nothing else."""

from mpe2 import simple_spread_v4

AGENTS = 4
EPISODE_STEPS = 25


def make():
    return simple_spread_v4.parallel_env(N=AGENTS, max_cycles=EPISODE_STEPS)
