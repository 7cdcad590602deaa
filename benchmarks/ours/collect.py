"""Collecting with MultiAgentDriver."""

import functools

import trajectory_tools as tt
from benchmarks import arena, data, demo_job, particles
from benchmarks.work import Delivery, Work
from trajectory_tools import collectors

TICKS_PER_RUN = 100


def _driver(env: arena.FreeEnvironment, policies):
    buffers = tt.AgentBuffers(capacity=arena.LANE_CAPACITY * env.batch_size)
    return collectors.MultiAgentDriver(collectors.make_env(env), policies, buffers, seed=0), buffers


def with_policies(copies: int, method: str) -> Work:
    env = arena.FreeEnvironment(copies)
    driver, buffers = _driver(env, arena.dqn_policies(env))
    if method == "collect_step":
        return arena.collecting(env, driver.collect_step, buffers, units=1)
    run = functools.partial(driver.run, steps=TICKS_PER_RUN * copies, progress=False)
    # `steps` leaves out the tick that starts each episode, which the peers count.
    ticks = TICKS_PER_RUN * data.EPISODE_ROWS / data.EPISODE_STEPS
    return arena.collecting(env, run, buffers, units=ticks)


def many_agents(agents: int) -> Work:
    env = arena.FreeEnvironment(copies=1, agents=agents)
    driver, buffers = _driver(env, None)
    return arena.collecting(env, driver.collect_step, buffers, units=agents * env.batch_size)


def spread(copies: int, workers: int) -> Work:
    # The peers do not ask for the global state either.
    env = collectors.make_env(particles.make, copies, workers, state=False)
    buffers = tt.AgentBuffers(capacity=2 * particles.EPISODE_STEPS * copies)
    driver = collectors.MultiAgentDriver(env, None, buffers, seed=0)
    steps = particles.EPISODE_STEPS * copies
    measure = particles.steady_rate(functools.partial(driver.run, steps, progress=False), steps)
    return Work(measure, Delivery(sum(map(len, buffers.values()))), env.close)


def job() -> Work:
    env = demo_job.demo.make_env()
    team = demo_job.demo.make_team(env)
    return demo_job.training(demo_job.demo.train(env, team, seed=0).__next__, team, env.close)
