"""Collects, writes and samples at once for a long time, checks each item, and watches for leaks."""

import argparse
import collections
import concurrent.futures
import gc
import itertools
import shutil
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import tensorflow as tf

import trajectory_tools as tt
from benchmarks.numbered import VIEWS, Numbered, verify
from trajectory_tools import collectors, datasets
from trajectory_tools.store import helper

COPIES, CAPACITY, PHASES = 64, 50_000, 20
WRITTEN_STEPS, SMALL_BUDGET = 2000, 1_000_000  # So that files are read at random, and never held.
MOST_GROWTH = 50e6
Counts = collections.Counter[str]


def sample_until(done: threading.Event, buffer: tt.ReplayBuffer) -> int:
    count, views = 0, itertools.cycle(VIEWS)
    while not done.wait(0.002):
        view = next(views)
        items, info = buffer.sample(view, 256)
        errors = np.random.default_rng(count).uniform(0.1, 2, 256)
        buffer.update_priorities(info.ids, errors, view=view)
        count += verify(view, items, info)
    return count


def write_until(done: threading.Event, folder: str, has_rows: threading.Event) -> None:
    try:
        with tt.TFRecordWriter(folder, shard_bytes=2 << 20, flush_seconds=0.05) as writer:
            driver = collectors.MultiAgentDriver(
                collectors.make_env(Numbered, 4), observers=[writer], seed=1
            )
            driver.run(WRITTEN_STEPS, progress=False)
            writer.flush()
            has_rows.set()
            while not done.wait(0.05):
                driver.run(100, progress=False)
    finally:
        has_rows.set()


def verify_some(view, batches, count: int = 10) -> tuple[int, list]:
    taken = list(itertools.islice(batches, count))
    return sum(verify(view, *batch) for batch in taken), taken


def resume(source: str, view, checkpoint: str, is_growing: bool) -> int:
    """Over files that stand still, a restored iterator must give the very same batches."""
    batches, restored = (
        iter(datasets.sample(source, view, 64, memory_budget=SMALL_BUDGET)) for _ in range(2)
    )
    before, _ = verify_some(view, batches, 3)
    tf.train.Checkpoint(batches=batches).write(checkpoint)
    tf.train.Checkpoint(batches=restored).read(checkpoint).assert_consumed()
    (first, expected), (second, found) = verify_some(view, batches), verify_some(view, restored)
    if not is_growing:
        tf.nest.map_structure(np.testing.assert_array_equal, found, expected)
    return before + first + second


def read_everything(buffers: tt.AgentBuffers, folder: str, phase: int, verified: Counts):
    """Every view from every source, by Python or through tf.data. Returns an open iterator."""
    sources = {"live": buffers, "exported": f"{folder}/export", "growing": f"{folder}/growing"}
    for number, (view, name) in enumerate(itertools.product(VIEWS, sources), phase):
        dataset = datasets.sample(sources[name], view, 64, memory_budget=SMALL_BUDGET)
        batches = iter(dataset if number % 2 else dataset.prefetch(2))
        verified[name] += verify_some(view, batches)[0]
    for name in ("exported", "growing"):
        view = VIEWS[phase % len(VIEWS)]
        verified["resumed"] += resume(sources[name], view, f"{folder}/iterator", name == "growing")
    return iter(datasets.sample(buffers, VIEWS[0], 64).prefetch(2))


def usage() -> tuple[int, int, int]:
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def start_all_helpers() -> None:
    """The library's pool starts its few threads as needed. A late one would look like a leak."""
    count = helper.cores() + 1
    all_started = threading.Barrier(count + 1, timeout=60)
    for _ in range(count):
        helper.meanwhile(all_started.wait)
    all_started.wait()


def soak(steps: int, phases: int, folder: str):
    start_all_helpers()
    plain = tt.AgentBuffers(CAPACITY, compress=True)
    weighted = tt.AgentBuffers(CAPACITY, priorities=tt.Prioritized(), compress=True)
    env = collectors.make_env(Numbered, COPIES)
    driver = collectors.MultiAgentDriver(env, None, plain, [weighted], seed=0)
    driver.run(CAPACITY, progress=False)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=weighted), folder, 2)
    verified, history = Counts(), []
    print("| Steps | Items verified | Memory, MB | Threads | Files |\n|---|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for phase in range(phases):
            done, has_rows = threading.Event(), threading.Event()
            collecting = pool.submit(driver.run, steps // phases, progress=False)
            sampling = pool.submit(sample_until, done, weighted["agent"])
            writing = pool.submit(write_until, done, f"{folder}/growing", has_rows)
            try:
                manager.save()
                tt.export(plain, f"{folder}/export", overwrite=True)
                has_rows.wait()
                batches = read_everything(plain, folder, phase, verified)
                verified["live"] += verify_some(VIEWS[0], batches)[0]
                collecting.result()
            finally:
                done.set()
            verified["prioritised"] += sampling.result()
            writing.result()
            shutil.rmtree(f"{folder}/growing")
            history.append(usage())
            memory, threads, files = history[-1]
            counts = f"{driver.steps:,} | {verified.total():,}"
            print(f"| {counts} | {memory / 1e6:,.0f} | {threads} | {files} |", flush=True)
    print(f"\nItems by source: {dict(verified)}")
    return batches, history


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--phases", type=int, default=PHASES)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        batches, history = soak(options.steps, options.phases, folder)
    half = len(history) // 2
    growth = np.median(history[-half // 2 :], axis=0) - np.max(history[:half], axis=0)
    print(f"{time.monotonic() - began:.0f} s. Growth in bytes, threads and files: {growth}")
    return batches, bool((growth > [MOST_GROWTH, 0, 0]).any())


if __name__ == "__main__":
    still_open, leaked = main()  # The process must exit cleanly with this iterator alive.
    sys.exit(leaked)
