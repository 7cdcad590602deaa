"""The environment alone, in one process: nothing is chosen and nothing is stored."""

from benchmarks import particles
from benchmarks.work import Work


def spread(copies: int) -> Work:
    episodes = particles.bare_episodes(copies, particles.AGENTS)
    return Work(particles.steady_rate(episodes, copies * particles.EPISODE_STEPS))
