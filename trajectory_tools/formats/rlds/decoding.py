"""Records to steps. TFDS decodes the small fields, and the large ones stay encoded."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from trajectory_tools.formats.rlds.features import Features, Steps, encoding_of
from trajectory_tools.formats.rlds.shards import Record
from trajectory_tools.formats.tfrecord import examples
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec, as_array


class Decoder:
    """For some fields of the steps, and perhaps those of the episode as a whole."""

    def __init__(self, features: Features, wanted: list[Path], with_metadata: bool) -> None:
        self._large = features.large_fields()
        self._wanted = set(wanted)
        self._small = {path: features.steps[path] for path in wanted if path not in self._large}
        self._episode = features.episode if with_metadata else {}

    def __call__(self, record: Record, container: int) -> tuple[Steps, Metadata]:
        payload, values = record.payload, {}
        if self._large:
            keys = [field.key for field in self._large.values()]
            divided = examples.divide([payload], record.position, keys)
            (payload,) = divided.rest
            for number, (path, field) in enumerate(self._large.items()):
                if path in self._wanted:
                    values[path], _ = field.find(divided, number, container)
        arrays = self._parse(payload) if self._small or self._episode else []
        for (path, feature), array in zip(self._small.items(), arrays):
            values[path] = _unpacked(array, feature, path)
        if len({len(leaf) for leaf in values.values()}) > 1:
            lengths = {path_name(path): len(leaf) for path, leaf in values.items()}
            raise ValueError(f"its fields differ in length, {lengths}")
        metadata = zip(map(path_name, self._episode), map(as_array, arrays[len(self._small) :]))
        return nests.from_paths(values), dict(metadata)

    @functools.cached_property
    def _parse(self) -> Callable[[bytes], list[Array]]:
        return _parser(self._small, self._episode)


def _parser(
    steps: Mapping[Path, Any], episode: Mapping[Path, Any]
) -> Callable[[bytes], list[Array]]:
    # TFDS would decode tensors that are stored as bytes one step at a time.
    packed = [path for path, feature in steps.items() if encoding_of(feature) != "none"]
    skipped = {"steps": nests.from_paths(dict.fromkeys(packed, tfds.decode.SkipDecoding()))}
    described = nests.from_paths(episode)
    if steps:
        described["steps"] = tfds.features.Sequence(nests.from_paths(steps))
    record = tfds.features.FeaturesDict(described)

    def parse(payload: tf.Tensor) -> list[tf.Tensor]:
        with tf.device("CPU"):
            found = record.deserialize_example(payload, decoders=skipped if packed else None)
        wanted = [("steps", *path) for path in steps] + list(episode)
        return [nests.value_at(found, path) for path in wanted]

    # Calling the function itself would warn of retracing once several datasets have been opened.
    parsed = tf.function(parse, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))

    def arrays(payload: bytes) -> list[Array]:
        try:
            return [tensor.numpy() for tensor in parsed(tf.constant(payload))]
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message) from None

    return arrays


def _unpacked(parts: Any, feature: Any, path: Path) -> Any:
    encoding = encoding_of(feature)
    if encoding == "none":
        return parts
    spec = Spec(feature.shape, np.dtype(feature.np_dtype))
    if encoding == "zlib":
        try:
            parts = [zlib.decompressobj().decompress(part, spec.nbytes + 1) for part in parts]
        except zlib.error as error:
            raise ValueError(f"field {path_name(path)!r}: {error}") from None
    raw = bytearray().join(parts)
    if len(raw) != len(parts) * spec.nbytes:
        raise ValueError(f"field {path_name(path)!r} is not {spec}")
    return np.frombuffer(raw, spec.dtype).reshape(len(parts), *spec.shape)
