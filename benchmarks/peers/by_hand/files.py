"""TFRecord files in TF-Agents' encoding, written and read as an expert would with TensorFlow."""

import collections
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import data, files
from benchmarks.data import Workload
from benchmarks.work import Work, whole_jobs

Rows = collections.namedtuple("Rows", data.example(data.SMALL))
GATHER_BYTES = 4 << 20  # Small batches are gathered several at a time.


def write(load: Workload) -> Work:
    """Refills one `Example`, which is several times as fast as making one for each row."""
    episodes = data.episode_ids(load, min(load.capacity, 20_000))
    ticks = [tick for ids in episodes for tick in data.split(data.rows(load, ids))]
    example = tf.train.Example()
    lists = {}
    for name, leaf in data.example(load).items():
        feature = example.features.feature[name]
        kinds = {"float32": feature.float_list, "int64": feature.int64_list}
        lists[name] = kinds.get(leaf.dtype.name, feature.bytes_list).value

    def entries(leaf: np.ndarray) -> list:
        flat = leaf.reshape(len(leaf), -1)
        if leaf.dtype in (np.float32, np.int64):
            return flat.tolist()
        return flat.view(f"V{flat[0].nbytes}").tolist()

    def write_all(folder: Path) -> None:
        with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
            for tick in ticks:
                for row in zip(*map(entries, tick.values()), strict=True):
                    for held, values in zip(lists.values(), row, strict=True):
                        held[:] = values
                    writer.write(example.SerializeToString())

    return files.writing(load, write_all, len(ticks) * load.lanes)


def without_autotuning() -> tf.data.Options:
    """It times every record, which takes a quarter of the time."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return options


def _numbered_blocks(load: Workload) -> tf.data.Dataset:
    """Blocks of rows with the number of their shard, from one shard on each core."""
    leaves = data.example(load)
    features = {
        name: tf.io.FixedLenFeature(leaf.shape, leaf.dtype)
        if leaf.dtype in (np.float32, np.int64)
        else tf.io.FixedLenFeature([], tf.string)
        for name, leaf in leaves.items()
    }

    def parse(records: tf.Tensor) -> Rows:
        found = tf.io.parse_example(records, features)
        for name, leaf in leaves.items():
            if found[name].dtype == tf.string:
                values = tf.io.decode_raw(found[name], leaf.dtype)
                found[name] = tf.reshape(values, [-1, *leaf.shape])
        return Rows(**found)

    def read_shard(number: tf.Tensor, path: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, buffer_size=files.READ_BYTES)
        return records.batch(files.block_rows(load)).map(lambda block: (number, parse(block)))

    shards = tf.data.Dataset.from_tensor_slices(files.written_by_tf_agents(load)).enumerate()
    cores = os.cpu_count()
    numbered = shards.interleave(read_shard, cores, num_parallel_calls=cores, deterministic=False)
    return numbered.with_options(without_autotuning())


def blocks(load: Workload) -> Work:
    return files.streaming(load, _numbered_blocks(load).map(lambda _, rows: rows))


def read(load: Workload) -> Work:
    """Keeps the blocks as they come. Joining them, and tracing, are left out of the time."""
    numbered = _numbered_blocks(load)
    delivery = data.check_pass(load, (rows for _, rows in numbered))
    return Work(whole_jobs(lambda: list(numbered), delivery.amount), delivery)


def _loaded(numbered: tf.data.Dataset) -> tuple[Rows, np.ndarray, np.ndarray]:
    """All rows, the actions in a random order, and the first row of each one's episode."""
    in_order = [rows for _, rows in sorted(numbered, key=lambda block: int(block[0]))]
    rows = Rows(*(tf.concat(parts, 0) for parts in zip(*in_order, strict=True)))
    step_type = np.asarray(rows.step_type)
    ids = np.arange(len(step_type), dtype=np.int32)
    firsts = np.maximum.accumulate(np.where(step_type == data.FIRST, ids, 0))
    ends = np.random.default_rng().permutation(ids[step_type != data.LAST])
    return rows, ends, firsts[ends]


def windows(load: Workload, length: int, in_graph: bool) -> Work:
    """The window that ends on each action, filled at the front with its episode's first row."""
    numbered, size = _numbered_blocks(load), load.batch_size
    at_once = size * max(GATHER_BYTES // (size * length * data.row_bytes(load)), 1)

    def start() -> tf.data.Dataset:
        rows, ends, firsts = tf.nest.map_structure(tf.convert_to_tensor, _loaded(numbered))

        def gather(at: tf.Tensor) -> Rows:
            grid = ends[at : at + at_once, None] + tf.range(1 - length, 1)
            grid = tf.maximum(grid, firsts[at : at + at_once, None])
            return Rows(*(tf.gather(leaf, grid) for leaf in rows))

        places = tf.data.Dataset.range(0, len(ends), at_once)
        gathered = places.map(gather, num_parallel_calls=os.cpu_count())
        return gathered if at_once == size else gathered.rebatch(size)

    return files.shuffled_pass(load, start, in_graph)


def windows_in_numpy(load: Workload, length: int) -> Work:
    """The same, as arrays for a loop in Python."""
    numbered, size = _numbered_blocks(load), load.batch_size

    def start() -> Iterator[Rows]:
        rows, ends, firsts = tf.nest.map_structure(np.asarray, _loaded(numbered))
        grids = np.maximum(ends[:, None] + np.arange(1 - length, 1), firsts[:, None])
        for at in range(0, len(grids), size):
            yield Rows(*(leaf.take(grids[at : at + size], axis=0) for leaf in rows))

    return files.shuffled_pass(load, start, in_graph=False)
