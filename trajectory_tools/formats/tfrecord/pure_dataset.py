"""The records of shards as they are, with TensorFlow ops only."""

import functools
import itertools
from typing import Any, NamedTuple

import tensorflow as tf

from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.disk import filesystem
from trajectory_tools.formats.series import seam
from trajectory_tools.formats.tfrecord import decoder, foreign, records
from trajectory_tools.formats.tfrecord.shards import VANISHED, Shard
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Layout
from trajectory_tools.store import step_fields

_MOST_ROWS_A_BLOCK = 4096


class _File(NamedTuple):
    path: Any
    pattern: Any  # The glob that matches only this file.
    compression: Any
    rows: Any
    seam: Any  # The step type of a row from another stream that comes next; otherwise FIRST.


def of(shards: list[Shard], layout: Layout) -> tf.data.Dataset:
    """Blocks of rows."""
    parts = []
    pairs = zip(shards, [*shards[1:], None])
    for _, group in itertools.groupby(pairs, lambda pair: pair[0].sidecar):
        alike = list(group)
        files = [_file(shard, following) for shard, following in alike]
        parts.append(_blocks([shard for shard, _ in alike], files, layout))
    return functools.reduce(tf.data.Dataset.concatenate, parts)


def _file(shard: Shard, following: Shard | None) -> _File:
    path = shard.path
    try:
        compression, step_type = "GZIP" if records.is_gzip(path) else "", FIRST
        if following is not None and not following.follows(shard):
            path = following.path
            step_type = following.first_step_type()
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} {VANISHED}") from None
    return _File(shard.path, filesystem.escaped(shard.path), compression, shard.rows, step_type)


def _block_size(shards: list[Shard]) -> int:
    layout = shards[0].sidecar.layout
    row_bytes = layout.row_bytes
    if layout.text_fields:
        row_bytes += max(filesystem.size(shard.path) // shard.rows for shard in shards)
    return min(max(2 * records.CHUNK_BYTES // max(row_bytes, 1), 1), _MOST_ROWS_A_BLOCK)


def _blocks(shards: list[Shard], files: list[_File], layout: Layout) -> tf.data.Dataset:
    size, sidecar, stored = _block_size(shards), shards[0].sidecar, shards[0].row_layout
    has_seams = any(file.seam != FIRST for file in files)
    ending = tf.data.Dataset.from_tensors(tf.constant([], tf.string))

    def payloads_of(file: _File) -> tf.data.Dataset:
        # TensorFlow's own error would not name the file, so damage shows as a short block. Each
        # ignored error uses up a start: a missing file would otherwise be tried for ever.
        starts = tf.data.Dataset.range(0, file.rows, size)
        found = tf.data.TFRecordDataset(file.path, file.compression, 1 << 20)
        found = tf.data.Dataset.zip(starts, found.take(file.rows).batch(size)).ignore_errors()
        found = found.map(plain(lambda _, block: block)).concatenate(ending)
        return tf.data.Dataset.zip(starts, found).map(plain(lambda at, block: (file, at, block)))

    def rows_of(file: _File, before: tf.Tensor, payloads: tf.Tensor) -> Any:
        count = tf.size(payloads, tf.int64)
        is_whole = count == tf.minimum(file.rows - before, size)
        message = tf.cond(is_whole, lambda: tf.constant(""), lambda: _fault(file, before))
        with tf.control_dependencies([tf.Assert(is_whole, [message])]):
            leaves = layout.arranged(
                stored.leaves(_decoded(tf.identity(payloads), sidecar)), stored
            )
        if has_seams and (fields := step_fields.step_type_fields(layout)):
            found = tf.where(before + tf.range(count) == file.rows - 1, file.seam, FIRST)
            leaves[fields[1]] = seam(leaves[fields[0]], leaves[fields[1]], found, tf.where)
        return layout.unflatten(leaves)

    columns = _File(*map(list, zip(*files)))
    listed = tf.data.Dataset.from_tensor_slices(
        columns._replace(rows=tf.constant(columns.rows, tf.int64))
    )
    return listed.flat_map(plain(payloads_of)).map(plain(rows_of), num_parallel_calls=2)


def _decoded(payloads: tf.Tensor, sidecar: Sidecar) -> Any:
    leaves = decoder.decode(payloads, sidecar)
    rows = sidecar.layout.unflatten(leaves[: len(sidecar.layout.specs)])
    return rows if sidecar.ours else foreign.as_trajectory(rows, tf.size(payloads), tf)


def _fault(file: _File, before: tf.Tensor) -> tf.Tensor:
    template = records.damage_message("{}", "at least {}", "a bad checksum or a cut")
    start, middle, end = template.split("{}")
    damaged = tf.strings.join([start, file.path, middle, tf.strings.as_string(before), end])
    is_there = tf.size(tf.io.matching_files(file.pattern)) > 0
    return tf.where(is_there, damaged, tf.strings.join([file.path, " ", VANISHED]))
