"""Limits of tf.data and of TFRecord files."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import data, files, reading
from benchmarks.data import Workload
from benchmarks.work import Work, rate


def constant(load: Workload, length: int, in_graph: bool, live: bool) -> Work:
    batch = data.rows(load, np.arange(load.batch_size * length).reshape(-1, length))
    batches = iter(tf.data.Dataset.from_tensors(batch).repeat())
    return Work(reading.batch_rate(batches, in_graph, add=(lambda: None) if live else None))


def _records(load: Workload) -> tf.data.Dataset:
    return tf.data.TFRecordDataset(files.written_by_tf_agents(load), buffer_size=files.READ_BYTES)


def write(load: Workload) -> Work:
    records = list(next(iter(_records(load.one_lane()).batch(load.capacity))).numpy())

    def write_all(folder: Path) -> None:
        with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
            for record in records:
                writer.write(record)

    return files.writing(load, write_all, len(records))


def read(load: Workload) -> Work:
    blocks = iter(_records(load).repeat().batch(reading.BLOCK_ROWS).prefetch(2))
    return Work(rate(blocks.__next__, reading.BLOCK_ROWS))
