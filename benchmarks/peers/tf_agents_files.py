"""TF-Agents' TFRecord writer and readers. As a program, it writes the files that all sides read."""

import pickle
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.utils import example_encoding, example_encoding_dataset

from benchmarks import data, files, reading
from benchmarks.data import Workload
from benchmarks.peers.tf_agents_common import filter_episodes, spec, trajectory
from benchmarks.work import Work, rate_with_loading

SHUFFLED_WINDOWS = 1000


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


def read(load: Workload, parallel_reads: int | None) -> Work:
    rows = example_encoding_dataset.load_tfrecord_dataset(
        files.written_by_tf_agents(load),
        buffer_size=files.READ_BYTES,
        num_parallel_reads=parallel_reads,
        add_batch_dim=False,
    )
    return reading.passes(load, rows.batch(reading.BLOCK_ROWS))


def windows(load: Workload, length: int, tuned: bool) -> Work:
    """`Dataset.window`. If `tuned`, on all shards in parallel and with a filter for each batch."""
    paths = files.written_by_tf_agents(load)
    decode = example_encoding.get_example_decoder(spec(load))

    def cut(path):
        records = tf.data.TFRecordDataset(path, buffer_size=files.READ_BYTES).map(decode)
        spans = records.window(length, shift=1, drop_remainder=True)
        return spans.flat_map(lambda span: tf.data.Dataset.zip(_leaves(span)).batch(length, True))

    def start():
        shards = tf.data.Dataset.from_tensor_slices(paths).repeat()
        if not tuned:
            spans = shards.flat_map(cut).map(lambda rows: filter_episodes(trajectory(rows)))
            return iter(spans.shuffle(SHUFFLED_WINDOWS).batch(load.batch_size, True).prefetch(2))
        spans = shards.interleave(cut, len(paths), num_parallel_calls=2)
        batches = spans.shuffle(SHUFFLED_WINDOWS).batch(load.batch_size, drop_remainder=True)
        return iter(batches.map(lambda rows: filter_episodes(trajectory(rows))).prefetch(2))

    return Work(rate_with_loading(start, load.batch_size), reading.check(load, next(start())))


def _leaves(rows) -> dict:
    return {name: leaf for name, leaf in rows._asdict().items() if name != "policy_info"}


if __name__ == "__main__":
    write_shards(*pickle.load(sys.stdin.buffer))
