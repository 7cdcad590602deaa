"""The time and memory that the index of 50 million rows takes."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

import trajectory_tools as tt
from benchmarks import venvs
from benchmarks.robot_work import peak_bytes
from trajectory_tools import datasets

ROWS, EPISODE = 50_000_000, 1000
BATCH_SIZE, BATCHES = 256, 4000


def write(folder: str) -> None:
    """Each observation is its row's number, so that every window can be checked."""
    step_type = np.int32([0] + [1] * (EPISODE - 2) + [2])
    ones = np.ones(EPISODE, np.float32)
    with tt.TFRecordWriter(folder) as writer:
        for first in range(0, ROWS, EPISODE):
            seen, following = np.arange(first, first + EPISODE), np.roll(step_type, -1)
            writer.add_episode(tt.Trajectory(step_type, seen, ones, (), following, ones, ones))


def sample(folder: str, title: str) -> None:
    imports, began = psutil.Process().memory_info().rss, time.perf_counter()
    batches = datasets.sample(folder, tt.Windows(4), BATCH_SIZE, seed=0).as_numpy_iterator()
    next(batches)
    opened = time.perf_counter()
    seen = np.concatenate([next(batches)[0].observation for _ in range(BATCHES)])
    rate = len(seen) / (time.perf_counter() - opened)
    last = seen[:, -1:]
    np.testing.assert_array_equal(seen, np.maximum(last + np.arange(-3, 1), last - last % EPISODE))
    peak = (peak_bytes() - imports) / ROWS
    print(f"| {title} | {opened - began:.1f} | {peak:.0f} | {rate:,.0f} |", flush=True)


def main() -> None:
    print(f"| {ROWS:,} rows | Seconds to the first batch | Peak bytes a row | Windows a second |")
    print("|---|---|---|---|", flush=True)
    venvs.OUTPUT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=venvs.OUTPUT) as folder:
        write(f"{folder}/run")
        for title in ("Building the index", "With the index cached"):
            command = [sys.executable, "-m", "benchmarks.many_rows", f"{folder}/run", title]
            variables = os.environ | {"TRAJECTORY_TOOLS_CACHE": f"{folder}/cache"}
            subprocess.run(command, cwd=venvs.ROOT, env=variables, check=True)


if __name__ == "__main__":
    sample(*sys.argv[1:]) if sys.argv[1:] else main()
