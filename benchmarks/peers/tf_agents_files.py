"""TF-Agents' TFRecord writer. As a program, it writes the files that all sides read."""

import pickle
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tf_agents.utils import example_encoding_dataset

from benchmarks import data, files
from benchmarks.data import Workload
from benchmarks.peers.tf_agents_common import spec, trajectory
from benchmarks.work import Work


def _observe(load: Workload, path: Path, rows: Iterable) -> None:
    observer = example_encoding_dataset.TFRecordObserver(str(path), spec(load), py_mode=True)
    for row in rows:
        observer(row)
    observer.close()


def _rows(load: Workload, episodes: Iterable[np.ndarray]) -> Iterable:
    for ids in episodes:
        yield from map(trajectory, data.split(data.rows(load, ids.ravel())))


def write_shards(load: Workload, folder: Path) -> None:
    episodes = np.stack(list(data.episode_ids(load, load.capacity)))
    for index, shard in enumerate(np.array_split(episodes, min(files.SHARDS, len(episodes)))):
        _observe(load, folder / f"{index}.tfrecord", _rows(load, shard))


def write(load: Workload) -> Work:
    load = load.one_lane()
    rows = list(_rows(load, data.episode_ids(load, 4000)))
    return files.writing(load, lambda to: _observe(load, to / "rows.tfrecord", rows), len(rows))


if __name__ == "__main__":
    write_shards(*pickle.load(sys.stdin.buffer))
