"""Peak memory while saving a large buffer, and while streaming files ten times the budget."""

import contextlib
import gc
import tempfile
import threading

import numpy as np
import optree
import psutil
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import datasets

ROWS, EPISODE, BUDGET = 700_000, 1000, 500_000_000


@contextlib.contextmanager
def peak(title):
    gc.collect()
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    print(f"| {title} | {(max(seen) - seen[0]) / 1e6:,.0f} |", flush=True)


def save_and_export(folder):
    episode = optree.tree_map(lambda leaf: leaf[0], tt.testing.dummy_trajectory(1, EPISODE))
    random, buffer = np.random.default_rng(0), tt.ReplayBuffer(capacity=ROWS)
    for _ in range(ROWS // EPISODE):
        frames = random.integers(255, size=(EPISODE, 84, 84), dtype=np.uint8)
        buffer.add_episode(episode._replace(observation=frames))
    print(
        f"| With {ROWS * frames[0].nbytes / 1e9:.1f} GB of frames | Extra memory, MB |\n|---|---|"
    )
    with tempfile.TemporaryDirectory(dir=folder) as saves:
        with peak("`save`"):
            buffer.save(f"{saves}/buffer.zip")
        with peak("`tf.train.Checkpoint.save`"):
            checkpoint = tf.train.Checkpoint(replay=buffer).save(f"{saves}/checkpoint")
        expected = buffer.sample(tt.Windows(2), 1000)[0].observation
        for restore in (
            lambda own: own.restore(f"{saves}/buffer.zip"),
            lambda own: tf.train.Checkpoint(replay=own).restore(checkpoint),
        ):
            restore(restored := tt.ReplayBuffer(capacity=ROWS))
            np.testing.assert_array_equal(
                restored.sample(tt.Windows(2), 1000)[0].observation, expected
            )
    with peak("`export`"):
        tt.export(buffer, f"{folder}/run")


def main():
    with tempfile.TemporaryDirectory() as folder:
        save_and_export(folder)
        with peak(f"A shuffled pass with a budget of {BUDGET / 1e6:.0f} MB"):
            view = tt.Windows(4)
            batches = datasets.single_pass(f"{folder}/run", view, 32, True, memory_budget=BUDGET)
            count = sum(len(info.ids) for _, info in batches)
    if count != ROWS - ROWS // EPISODE:
        raise AssertionError(f"the pass gave {count:,} windows")


if __name__ == "__main__":
    main()
