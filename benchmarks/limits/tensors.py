"""Limits of tf.data and of TFRecord files."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import data, files, reading
from benchmarks.data import Workload
from benchmarks.work import Work, whole_jobs


def constant(load: Workload, length: int, in_graph: bool, live: bool) -> Work:
    batch = data.rows(load, np.arange(load.batch_size * length).reshape(-1, length))
    batches = iter(tf.data.Dataset.from_tensors(batch).repeat())
    return Work(reading.batch_rate(batches, in_graph, add=(lambda: None) if live else None))


def write(load: Workload) -> Work:
    """The bytes of a shard that is already encoded, written a megabyte at a time."""
    shard = files.written_by_tf_agents(load)[0]
    rows = sum(1 for _ in tf.data.TFRecordDataset(shard))
    encoded = memoryview(Path(shard).read_bytes())

    def write_all(folder: Path) -> None:
        with (folder / "rows.tfrecord").open("wb") as file:
            for start in range(0, len(encoded), files.READ_BYTES):
                file.write(encoded[start : start + files.READ_BYTES])

    return files.writing(load, write_all, rows)


def read(load: Workload) -> Work:
    """The files' bytes into fresh memory, on all cores, neither checked nor parsed."""
    shards = files.written_by_tf_agents(load)

    def read_all() -> list[np.ndarray]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(lambda shard: np.fromfile(shard, np.uint8), shards))

    return Work(whole_jobs(read_all, load.capacity))
