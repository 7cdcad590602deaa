"""`tf.train.Example` bytes to tensors, a block at a time, with TensorFlow ops only."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.formats.tfrecord.byte_ranges import JFIF_START, Encoding, LargeField
from trajectory_tools.formats.tfrecord.encoder import COLUMNS, METADATA_KEY, ROW_INFO_KEY, VERSION
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema import metadata
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.specs import Array, Spec


def decode(payloads: Any, described: Sidecar, fields: tuple[int, ...] | None = None) -> list[Any]:
    """The leaves `[rows, ...]`, or just these `fields`. Our files add one more, the row info."""
    names, specs = described.layout.names, described.layout.specs
    chosen = range(len(names)) if fields is None else fields
    features = {f"{i}": _feature(specs[i]) for i in chosen if specs[i].size}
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
    leaves = [_leaf(found.get(f"{i}"), specs[i], count, not described.ours) for i in chosen]
    if not described.ours:
        return leaves
    newer = f"the file's format is newer than version {VERSION}. Upgrade trajectory-tools."
    with tf.control_dependencies(
        [tf.Assert(tf.reduce_all(found["row_info"][:, 0] <= VERSION), [newer])]
    ):
        return [*leaves, tf.identity(found["row_info"])]


def _feature(spec: Spec) -> tuple[list[int], Any]:
    stored = sidecar.portable(spec)
    if stored is None:
        return list(spec.shape), tf.string
    if stored.dtype in (np.float32, np.int64):
        return list(spec.shape), tf.as_dtype(stored.dtype)
    return [], tf.string


def large_field(name: str, spec: Spec, described: Sidecar) -> LargeField:
    """How `_feature` and `_leaf` would read it. Other dtypes than TF-Agents' are the same bits."""
    _, stored = _feature(spec)
    encodings: dict[Any, Encoding] = {tf.float32: "floats", tf.int64: "varints", tf.string: "bytes"}
    may_be_jpeg = _may_be_jpeg(spec) and not described.ours
    encoding = "bytes or jpeg" if may_be_jpeg else encodings[stored]
    return LargeField(name, spec.shape, spec.dtype, encoding)


def _may_be_jpeg(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and len(spec.shape) == 3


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

    if foreign and _may_be_jpeg(spec):  # The spec does not say whether images were compressed.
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


def _least_bytes(specs: list[Spec]) -> int:
    """No record with these fields is shorter. Checked first, it bounds what parsing allocates."""
    numbers = [spec for spec in specs if not _may_be_jpeg(spec)]
    images = sum(spec.size for spec in specs if _may_be_jpeg(spec))
    return sum(spec.size for spec in numbers) + images // 1000


def metadata_of(path: str, payload: bytes) -> Metadata:
    feature = tf.train.Example.FromString(payload).features.feature[METADATA_KEY]
    try:
        return metadata.from_json(b"".join(feature.bytes_list.value))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


@functools.lru_cache(maxsize=32)
def _compiled(described: Sidecar, fields: tuple[int, ...] | None) -> Any:
    function = tf.function(lambda payloads: decode(payloads, described, fields), autograph=False)
    with tf.init_scope():
        return function.get_concrete_function(tf.TensorSpec([None], tf.string))


def to_arrays(
    path: str,
    payloads: list[bytes],
    described: Sidecar,
    fields: tuple[int, ...] | None = None,
    are_divided: bool = False,
) -> list[Array]:
    """`decode`, eagerly, with errors that name the file."""
    if not are_divided:
        check_lengths(path, payloads, described)
    try:
        with tf.init_scope(), tf.device("CPU"):
            return [
                np.asarray(leaf) for leaf in _compiled(described, fields)(tf.constant(payloads))
            ]
    except tf.errors.InvalidArgumentError as error:
        cause = error.message.split("\n\t")[0].splitlines()[-1]
        raise mismatch(path, cause) from None


def check_lengths(path: str, payloads: list[bytes], described: Sidecar) -> None:
    if min(map(len, payloads)) < _least_bytes(described.layout.specs):
        raise mismatch(path, "they are too short for the shapes in it")


def mismatch(path: str, cause: object) -> ValueError:
    return ValueError(f"{path}: its records do not match its {sidecar.SUFFIX} file: {cause}")
