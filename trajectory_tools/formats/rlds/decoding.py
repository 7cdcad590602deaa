"""Records to steps. Large values stay encoded, and TFDS decodes what is not a plain tensor."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from trajectory_tools.formats.rlds.features import Features, Steps, encoding_of
from trajectory_tools.formats.rlds.shards import Record
from trajectory_tools.formats.tfrecord import examples
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec, as_array, as_spec


class Decoder:
    """For some fields of the steps, and perhaps those of the episode as a whole."""

    def __init__(self, features: Features, wanted: list[Path], with_metadata: bool) -> None:
        self._large = features.large_fields()
        self._wanted = set(wanted)
        small = {
            ("steps", *path): features.steps[path] for path in wanted if path not in self._large
        }
        small |= features.episode if with_metadata else {}
        self._tensors = {
            path: _Tensor.of(path, feature) for path, feature in small.items() if _is_plain(feature)
        }
        self._others = {path: small[path] for path in small if path not in self._tensors}

    def __call__(self, record: Record, container: int) -> tuple[Steps, Metadata]:
        values = {}
        if self._large:
            keys = [field.key for field in self._large.values()]
            divided = examples.divide(record.payload, [len(record.payload)], record.position, keys)
            (payload,) = divided.rest
            for number, (path, field) in enumerate(self._large.items()):
                if path in self._wanted:
                    values[path], _ = field.find(divided, number, container)
        else:
            payload = record.payload.tobytes()
        metadata = {}
        for path, array in self._small_values(payload).items():
            if path[0] == "steps":
                values[path[1:]] = array
            else:
                metadata[path_name(path)] = array
        if len({len(leaf) for leaf in values.values()}) > 1:
            lengths = {path_name(path): len(leaf) for path, leaf in values.items()}
            raise ValueError(f"its fields differ in length, {lengths}")
        return nests.from_paths(values), metadata

    def _small_values(self, payload: bytes) -> dict[Path, Array]:
        try:
            stored = tf.train.Example.FromString(payload).features.feature
            found = {path: one.read(stored[one.key]) for path, one in self._tensors.items()}
            if self._others:
                tensors = self._parse_others(tf.constant(payload))
                found |= {path: as_array(one.numpy()) for path, one in zip(self._others, tensors)}
        except (DecodeError, tf.errors.InvalidArgumentError, zlib.error) as error:
            raise ValueError(getattr(error, "message", error)) from None
        return found

    @functools.cached_property
    def _parse_others(self) -> Any:
        described = nests.from_paths(self._others)
        if "steps" in described:
            described["steps"] = tfds.features.Sequence(described["steps"])
        record = tfds.features.FeaturesDict(described)

        def parse(payload: tf.Tensor) -> list[tf.Tensor]:
            with tf.device("CPU"):
                found = record.deserialize_example(payload)
            return [nests.value_at(found, path) for path in self._others]

        # The function itself would warn of retracing once several datasets have been opened.
        function = tf.function(parse, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([], tf.string))


def _is_plain(feature: Any) -> bool:
    """Whether TFDS would only reshape and cast it. A call to TensorFlow takes far longer."""
    kinds = tfds.features.Tensor, tfds.features.Scalar, tfds.features.Text
    is_optional = getattr(feature.get_tensor_info(), "optional", False)
    return type(feature) in kinds and all(feature.shape) and not is_optional


class _Tensor(NamedTuple):
    key: str
    spec: Spec
    encoding: str
    is_of_steps: bool

    @classmethod
    def of(cls, path: Path, feature: Any) -> "_Tensor":
        spec = as_spec(Spec(feature.shape, np.dtype(feature.np_dtype)))
        return cls(path_name(path), spec, encoding_of(feature), path[0] == "steps")

    def read(self, feature: Any) -> Array:
        spec = self.spec
        if self.encoding != "none":
            kind, values = "bytes_list", self._unpacked(feature.bytes_list.value)
        elif spec.is_text:
            kind, values = "bytes_list", np.fromiter(feature.bytes_list.value, object)
        elif spec.dtype.kind in "biu":
            kind, values = "int64_list", np.fromiter(feature.int64_list.value, np.int64)
        else:  # Serialised, the list ends with its values' own bytes.
            kind, packed = "float_list", feature.float_list.SerializeToString()
            count = len(feature.float_list.value)
            values = np.frombuffer(packed, np.float32, count, len(packed) - 4 * count)
        count, rest = divmod(len(values), spec.size)
        is_counted = self.is_of_steps or len(values) == spec.size
        if rest or not is_counted or feature.WhichOneof("kind") not in (kind, None):
            raise ValueError(f"field {self.key!r} is not {spec}")
        shape = (count, *spec.shape) if self.is_of_steps else spec.shape
        return values.astype(spec.dtype).reshape(shape)

    def _unpacked(self, parts: Sequence[bytes]) -> Array:
        size = self.spec.nbytes
        if self.encoding == "zlib":
            parts = [zlib.decompressobj().decompress(part, size + 1) for part in parts]
        if any(len(part) != size for part in parts):
            raise ValueError(f"field {self.key!r} is not {self.spec}")
        return np.frombuffer(b"".join(parts), self.spec.dtype)
