"""Collects and samples at once for a long time, checks every item, and watches for leaks."""

import argparse
import concurrent.futures
import gc
import itertools
import sys
import tempfile
import threading
import time

import gymnasium
import numpy as np
import psutil
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

COPIES, CAPACITY, PHASES = 64, 200_000, 20
VIEWS = tt.Windows(4), tt.Transitions(3, 0.5, history=2), tt.Episodes(), tt.Steps(2)
MOST_GROWTH = 50e6


def length(copy, episode):
    return 1 + (7 * copy + 13 * episode) % 40


class Numbered(gymnasium.Env):
    """Observes (copy, episode, step), earns its step's number, and terminates every other time."""

    observation_space = gymnasium.spaces.Box(0, 2**31 - 1, (3,), np.int32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.at = [self.at[0], self.at[1] + 1, 0] if seed is None else [seed % 10**6, 0, 0]
        return np.array(self.at, np.int32), {}

    def step(self, action):
        self.at[2] += 1
        copy, episode, step = self.at
        over = step == length(copy, episode)
        return np.array(self.at, np.int32), float(step), over and episode % 2 == 0, over, {}


def expected(view, anchor, width):
    """Observations, rewards and mask, worked out from each item's anchor alone."""
    copy, episode, step = anchor.T[..., None]
    end = length(copy, episode)

    def seen(steps):
        return np.stack(np.broadcast_arrays(copy, episode, np.clip(steps, 0, end)), axis=-1)

    if isinstance(view, tt.Transitions):
        ahead, past = np.arange(3), np.arange(-1, 1)
        reward = ((step + ahead + 1) * 0.5**ahead * (step + ahead < end)).sum(axis=1)
        pair = [seen(step + past), seen(np.minimum(step + 3, end) + past)]
        return np.concatenate(pair, axis=1), reward, (step < end)[:, 0]
    first = step - (width - 1) if isinstance(view, tt.Windows) else step
    steps = first + np.arange(width)
    return seen(steps), (np.maximum(steps, 0) + 1) * (steps < end), (steps >= 0) & (steps <= end)


def verify(view, items, info):
    if isinstance(view, tt.Transitions):
        step, _, after = items
        seen, reward = np.concatenate([step.observation, after.observation], 1), after.reward
        anchor = seen[:, 1]
    else:
        seen, reward = np.asarray(items.observation), items.reward
        anchor = seen[:, -1 if isinstance(view, tt.Windows) else 0]
    for found, wanted in zip((seen, reward, info.mask), expected(view, anchor, seen.shape[1])):
        if not np.array_equal(found, wanted):
            raise AssertionError(f"a wrong item from {view}")
    return len(seen)


def sample_until(buffer, done):
    count = 0
    for view in itertools.cycle(VIEWS):
        if done.wait(0.002):
            return count
        items, info = buffer.sample(view, 256)
        buffer.update_priorities(info.ids, np.random.default_rng(count).uniform(0.1, 2, 256))
        count += verify(view, items, info)


def usage():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--datasets", type=int, default=1000)
    options = parser.parse_args()
    began, folder = time.monotonic(), tempfile.TemporaryDirectory()
    plain, weighted = (
        tt.AgentBuffers(CAPACITY),
        tt.AgentBuffers(CAPACITY, priorities=tt.Prioritized()),
    )
    driver = collectors.MultiAgentDriver(
        collectors.make_env(Numbered, COPIES), None, plain, [weighted], seed=0
    )
    driver.run(CAPACITY, progress=False)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=weighted), folder.name, 2)
    verified, history = 0, []
    print("| Steps | Items verified | Memory, MB | Threads | Files |\n|---|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(PHASES):
            done = threading.Event()
            collecting = pool.submit(driver.run, options.steps // PHASES, progress=False)
            sampling = pool.submit(sample_until, weighted["agent"], done)
            try:
                manager.save()
                tt.export(plain, f"{folder.name}/export", overwrite=True)
                sources = [f"{folder.name}/export"] * len(VIEWS) + [plain] * options.datasets
                for source, view, _ in zip(
                    sources, itertools.cycle(VIEWS), range(options.datasets // PHASES)
                ):
                    batches = iter(datasets.sample(source, view, 64).prefetch(2))
                    verified += sum(verify(view, *next(batches)) for _ in range(20))
                collecting.result()
            finally:
                done.set()
            verified += sampling.result()
            history.append(usage())
            memory, threads, files = history[-1]
            print(
                f"| {driver.steps:,} | {verified:,} | {memory / 1e6:,.0f} | {threads} | {files} |",
                flush=True,
            )
    early, late = np.max(history[2 : PHASES // 2], axis=0), np.median(history[-5:], axis=0)
    print(f"\n{time.monotonic() - began:.0f} s. Growth in bytes, threads and files: {late - early}")
    folder.cleanup()
    return batches, bool(((late - early) > [MOST_GROWTH, 0, 0]).any())


if __name__ == "__main__":
    still_open, leaked = main()  # The process must exit cleanly with this iterator alive.
    sys.exit(leaked)
