"""What goals and returns add to a view, and row L: many agents, stacked, through tf.data."""

import statistics
from collections.abc import Callable

import numpy as np

import trajectory_tools as tt
from benchmarks import arena
from benchmarks.work import rate
from trajectory_tools import collectors, datasets

ROUNDS, SECONDS = 7, 0.2
ROWS, LANES, EPISODE, BATCH_SIZE = 1_000_000, 16, 200, 256


def ratio(step: Callable[[], object], base: Callable[[], object]) -> str:
    """The times of both in microseconds, and the first over the second, from alternating rounds."""
    measures = rate(step), rate(base)
    rounds = [[1e6 / measure(SECONDS) for measure in measures] for _ in range(ROUNDS)]
    ratios = [ours / theirs for ours, theirs in rounds]
    ours, theirs = map(statistics.median, zip(*rounds))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{ours:,.0f} | {theirs:,.0f} | {statistics.median(ratios):.2f}x ({spread})"


def goal_buffer() -> tt.ReplayBuffer:
    """Small rows: 17 floats of observation and 6 of action."""
    buffer, random = tt.ReplayBuffer(capacity=ROWS), np.random.default_rng(0)
    sizes = {"observation": 11, "achieved_goal": 3, "desired_goal": 3}
    step_types = np.int32([0] + [1] * (EPISODE - 1) + [2, 0])
    ones = np.ones(LANES, np.float32)
    for tick in range(ROWS // LANES + 1000):
        now, following = (np.full(LANES, step_types[tick % (EPISODE + 1) + i]) for i in (0, 1))
        seen = {name: random.random((LANES, size), np.float32) for name, size in sizes.items()}
        action = random.random((LANES, 6), np.float32)
        buffer.add_batch(tt.Trajectory(now, seen, action, (), following, ones, ones))
    return buffer


def sparse_reward(achieved, desired):
    return (np.square(achieved - desired).sum(axis=-1) < 0.01) - 1.0


def goals_and_returns() -> None:
    buffer = goal_buffer()
    print("| View | With | µs in NumPy | Without | Ratio | µs in tf.data | Without | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    views = {
        "Transitions()": tt.Transitions,
        "Windows(4)": lambda **options: tt.Windows(4, **options),
        "Chunks(2, 8)": lambda **options: tt.Chunks(2, 8, **options),
        "Sequences(16, 4)": lambda **options: tt.Sequences(16, 4, **options),
    }
    for name, make in views.items():
        extras = {"`Goal`": {"goal": tt.Goal()}, "`returns`": {"returns": 0.99}}
        if make is tt.Transitions:
            extras["`Hindsight`"] = {"goal": tt.Hindsight(sparse_reward)}
        for extra, options in extras.items():
            pair = make(**options), make()
            direct = [lambda view=view: buffer.sample(view, BATCH_SIZE) for view in pair]
            piped = [iter(datasets.sample(buffer, view, BATCH_SIZE)).__next__ for view in pair]
            print(f"| `{name}` | {extra} | {ratio(*direct)} | {ratio(*piped)} |", flush=True)


def stacked_agents() -> None:
    print("\n| Agents | Batch | µs, stacked | From one buffer | Ratio |\n|---|---|---|---|---|")
    for agents in (10, 160):
        buffers = tt.AgentBuffers()
        env = collectors.make_env(arena.FreeEnvironment(4, agents))
        collectors.MultiAgentDriver(env, None, buffers, seed=0).run(steps=4000)
        alone = tt.ReplayBuffer(capacity=sum(map(len, buffers.values())))
        for buffer in buffers.values():
            for episode in datasets.single_pass(buffer, tt.Episodes(), 1).unbatch():
                alone.add_episode(episode[0])
        for batch_size in (32, 256):
            joint = datasets.sample(buffers, tt.Transitions(), batch_size, aligned=True, stack=True)
            single = datasets.sample(alone, tt.Transitions(), batch_size * agents)
            times = ratio(iter(joint).__next__, iter(single).__next__)
            print(f"| {agents} | {batch_size} | {times} |", flush=True)


if __name__ == "__main__":
    goals_and_returns()
    stacked_agents()
