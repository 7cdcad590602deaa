"""Collection on Ray: what a second actor adds, and how much one learner takes in.

Run it alone on a quiet machine: `python -m benchmarks.scaling`.
"""

import argparse
import contextlib
import os
import statistics
import time
from typing import Any

import gymnasium
import numpy as np

import trajectory_tools as tt
from trajectory_tools import collectors

PARTICLES = 8
# The shape and dtype of an observation, copies in an actor, and the buffer's capacity.
ROWS = {
    "small": ((16,), np.float32, 1024, 1_000_000),
    "image": ((84, 84, 4), np.uint8, 32, 10_000),
}


class Free(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Costs next to nothing, so that few actors can load a learner."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, copies: int) -> None:
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.num_envs = copies
        self.single_observation_space = gymnasium.spaces.Box(0, 255, shape, dtype)
        self.single_action_space = gymnasium.spaces.Discrete(4)
        self._seen = np.random.default_rng(0).integers(256, size=(copies, *shape)).astype(dtype)
        self._rewards, self._never = np.ones(copies), np.zeros(copies, bool)

    def reset(self, **_: Any) -> Any:
        return self._seen, {}

    def step(self, actions: Any) -> Any:
        return self._seen, self._rewards, self._never, self._never, {}


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.perf_counter() + seconds

    def is_set(self) -> bool:
        return time.perf_counter() > self._end


def rates(driver: collectors.RayDriver, seconds: float) -> tuple[float, float]:
    """Steps for each second on the clock, and for each second of the learner's processor time."""
    clock, processor = time.perf_counter(), time.process_time()
    steps = driver.run(stop=Deadline(seconds), progress=False).steps
    return steps / (time.perf_counter() - clock), steps / (time.process_time() - processor)


def summary(values: Any, style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def speed_up(drivers: contextlib.ExitStack, rounds: int, seconds: float) -> None:
    pair = []
    for actors in (1, 2):
        env = collectors.make_env("mpe2.simple_spread_v4", 2, env_kwargs={"N": PARTICLES})
        driver = collectors.RayDriver(env, None, tt.AgentBuffers(), actors=actors, seed=0)
        pair.append(drivers.enter_context(driver))
        rates(driver, seconds)
    found: list[list[float]] = [[], []]
    for turn in range(rounds):
        for i in (turn % 2, 1 - turn % 2):
            found[i].append(rates(pair[i], seconds)[0])
    print(f"simple_spread with {PARTICLES} agents, random actions")
    print(f"  one actor    {summary(found[0])} steps/s")
    print(f"  two actors   {summary(found[1])} steps/s")
    print(f"  ratio        {summary([two / one for one, two in zip(*found)], '.2f')}", flush=True)


def intake(name: str, actors: int, rounds: int, seconds: float) -> None:
    shape, dtype, copies, capacity = ROWS[name]
    env, buffers = collectors.make_env(Free(shape, dtype, copies)), tt.AgentBuffers(capacity)
    with collectors.RayDriver(env, None, buffers, actors=actors, seed=0) as driver:
        driver.run(steps=capacity, progress=False)  # Touches every page of the buffer.
        found = np.array([rates(driver, seconds) for _ in range(rounds)])
    size = buffers["agent"].store.known_ring().layout.row_bytes
    print(f"{name} rows of {size:,} bytes into one learner, from {actors} actor(s)")
    for label, rows in zip(("taken in   ", "a busy core"), found.T):
        print(f"  {label}  {summary(rows)} rows/s, {summary(rows * size / 1e6)} MB/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each run of the pair")
    options, cores = parser.parse_args(), os.cpu_count() or 1
    print(f"{cores} cores. Median (lowest to highest) of {options.rounds} runs.")
    print('"a busy core" is rows for each second of processor time that the learner spent.')
    with contextlib.ExitStack() as drivers:  # The idle pair keeps Ray up for what follows.
        speed_up(drivers, options.rounds, options.seconds)
        for name in ROWS:
            intake(name, min(max(cores - 1, 1), 4), options.rounds, options.seconds / 2)


if __name__ == "__main__":
    main()
