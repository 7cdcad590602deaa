"""`tf.train.Example` bytes to tensors, a block at a time, with TensorFlow ops only."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.formats.tfrecord.byte_ranges import JFIF_START, may_be_jpeg
from trajectory_tools.formats.tfrecord.encoder import COLUMNS, NEWER, ROW_INFO_KEY, VERSION
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema.specs import Spec


def decode(payloads: Any, described: Sidecar) -> list[Any]:
    """The leaves `[rows, ...]`. Our files add one more, the row info."""
    names, specs = described.layout.names, described.layout.specs
    features = {f"{i}": _feature(spec) for i, spec in enumerate(specs) if spec.size}
    keys = [names[int(i)] for i in features]
    if described.ours:
        features["row_info"] = ([len(COLUMNS)], tf.int64)
        keys.append(ROW_INFO_KEY)
    parsed = tf.raw_ops.ParseExampleV2(  # tf.io.parse_example refuses some names that files use.
        serialized=payloads,
        names=tf.constant([], tf.string),
        sparse_keys=tf.constant([], tf.string),
        ragged_keys=tf.constant([], tf.string),
        dense_keys=keys,
        dense_defaults=[tf.constant([], dtype) for _, dtype in features.values()],
        dense_shapes=[shape for shape, _ in features.values()],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=[],
        ragged_split_types=[],
    )
    found = dict(zip(features, parsed.dense_values))
    count = tf.shape(payloads)[0]
    is_foreign = not described.ours
    leaves = [_leaf(found.get(f"{i}"), spec, count, is_foreign) for i, spec in enumerate(specs)]
    if is_foreign:
        return leaves
    with tf.control_dependencies(
        [tf.Assert(tf.reduce_all(found["row_info"][:, 0] <= VERSION), [NEWER])]
    ):
        return [*leaves, tf.identity(found["row_info"])]


def _feature(spec: Spec) -> tuple[list[int], Any]:
    stored = sidecar.portable(spec)
    if stored is None:
        return list(spec.shape), tf.string
    if stored.dtype in (np.float32, np.int64):
        return list(spec.shape), tf.as_dtype(stored.dtype)
    return [], tf.string


def _leaf(values: Any, spec: Spec, count: Any, foreign: bool) -> Any:
    dtype = tf.string if spec.is_text else tf.as_dtype(spec.dtype)
    if values is None:
        return tf.zeros([count, *spec.shape], dtype)
    stored = sidecar.portable(spec)
    if stored is None:
        return values

    def raw() -> Any:
        return tf.reshape(tf.io.decode_raw(values, stored.dtype), [count, *spec.shape])

    def jpeg() -> Any:
        return tf.map_fn(_jpeg(spec), values, fn_output_signature=tf.TensorSpec(spec.shape, dtype))

    if foreign and may_be_jpeg(spec):  # The spec does not say whether images were compressed.
        start = tf.strings.substr(values[0], 0, len(JFIF_START))
        compressed = (tf.strings.length(values[0]) != spec.nbytes) | (start == JFIF_START)
        values = tf.cond(compressed, jpeg, raw)
    elif values.dtype == tf.string:
        values = raw()
    if values.dtype != dtype:
        values = tf.cast(values, dtype) if dtype == tf.bool else tf.bitcast(values, dtype)
    return tf.ensure_shape(values, [None, *spec.shape])


def _jpeg(spec: Spec) -> Callable[[Any], Any]:
    def image(payload: Any) -> Any:
        fits = tf.reduce_all(tf.image.extract_jpeg_shape(payload) == spec.shape)
        with tf.control_dependencies([tf.Assert(fits, [f"an image is not {spec}"])]):
            return tf.ensure_shape(tf.io.decode_jpeg(payload), spec.shape)

    return image
