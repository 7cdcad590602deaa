"""Collecting with MultiAgentDriver."""

import functools

import trajectory_tools as tt
from benchmarks import arena, data, particles
from benchmarks.work import Work, rate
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
    env = arena.FreeEnvironment(copies=8, agents=agents)
    driver, buffers = _driver(env, None)
    return arena.collecting(env, driver.collect_step, buffers, units=agents * env.batch_size)


def spread(copies: int, workers: int, state: bool) -> Work:
    env = collectors.make_env(particles.make, num_envs=copies, workers=workers, state=state)
    buffers = tt.AgentBuffers(capacity=2 * particles.EPISODE_STEPS * copies)
    driver = collectors.MultiAgentDriver(env, None, buffers, seed=0)
    steps = particles.EPISODE_STEPS * max(copies, 4)
    run = functools.partial(driver.run, steps=steps, progress=False)
    driver.run(steps=particles.EPISODE_STEPS * copies, progress=False)
    rows = sum(int(buffer.num_frames()) for buffer in buffers.values())
    if rows < particles.AGENTS * particles.EPISODE_STEPS * copies:
        raise ValueError(f"One episode in each of {copies} environments stored only {rows} rows.")
    return Work(rate(run, steps), close=env.close)
