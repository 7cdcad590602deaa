"""An RLDS dataset into arrays, parsed by tf.data many episodes at a time."""

import os

import numpy as np
import tensorflow as tf

from benchmarks import episode_data, files
from benchmarks.peers.by_hand.files import without_autotuning
from benchmarks.work import Work, whole_jobs

BLOCK_STEPS = 8192


def load(episodes: int, steps: int) -> Work:
    shards = files.shards_in(episode_data.rlds(episodes, steps))
    features = {f"steps/{key}": tf.io.RaggedFeature(tf.float32) for key in episode_data.SHAPES}
    features |= {f"steps/{key}": tf.io.RaggedFeature(tf.int64) for key in episode_data.FLAGS}

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        found = tf.io.parse_example(records, features)
        return {key.removeprefix("steps/"): ragged.values for key, ragged in found.items()}

    def read_shard(path: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, buffer_size=files.READ_BYTES)
        return records.batch(BLOCK_STEPS // steps).map(parse)

    cores = os.cpu_count()
    blocks = tf.data.Dataset.from_tensor_slices(shards).interleave(
        read_shard, cycle_length=cores, num_parallel_calls=cores, deterministic=False
    )
    blocks = blocks.with_options(without_autotuning())

    def load_all() -> dict[str, np.ndarray]:
        parts = list(blocks.as_numpy_iterator())
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    delivery = episode_data.delivery(load_all()["observation"])
    return Work(whole_jobs(load_all, episodes * steps), delivery)
