"""Records to steps. Large values stay encoded, and TFDS decodes what is not a plain tensor."""

import functools
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from trajectory_tools.formats.rlds.features import Features, Steps, encoding_of
from trajectory_tools.formats.rlds.shards import Run
from trajectory_tools.formats.tfrecord import examples
from trajectory_tools.formats.tfrecord.examples import Divided
from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec, as_array, as_spec

Column = tuple[Array, Array]
"""One field's values in several records, and how many each has."""


class Decoded(NamedTuple):
    """The steps of consecutive records, one after another."""

    numbers: range
    counts: Array  # Of each record's steps.
    steps: Steps
    metadata: list[Metadata]  # Of each record.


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
        keys = [tensor.key for tensor in self._tensors.values()]
        self._keys = examples.Keys.of(keys + [field.key for field in self._large.values()])

    def __call__(self, run: Run, container: int) -> Decoded:
        divided, found = examples.locate(run.payloads, self._keys), {}
        try:
            for number, (path, tensor) in enumerate(self._tensors.items()):
                found[path] = tensor.read(divided, number)
            found |= self._other_values(run.payloads)
        except (tf.errors.InvalidArgumentError, zlib.error) as error:
            raise ValueError(getattr(error, "message", error)) from None
        for number, (path, field) in enumerate(self._large.items(), len(self._tensors)):
            if path in self._wanted:
                found["steps", *path] = field.find(divided, number, container)

        columns = {path[1:]: column for path, column in found.items() if path[0] == "steps"}
        counts = np.array([count for _, count in columns.values()])
        for record in np.flatnonzero((counts != counts[0]).any(axis=0))[:1]:
            lengths = dict(zip(map(path_name, columns), counts[:, record].tolist()))
            raise ValueError(f"its fields differ in length, {lengths}")
        steps = nests.from_paths({path: values for path, (values, _) in columns.items()})
        return Decoded(run.numbers, counts[0], steps, _metadata(found, len(run.numbers)))

    def _other_values(self, payloads: Payloads) -> dict[Path, Column]:
        if not self._others:
            return {}
        found = {}
        parsed = [self._parse_others(tf.constant(one.tobytes())) for one in payloads.arrays()]
        for path, tensors in zip(self._others, zip(*parsed)):
            arrays = [as_array(tensor.numpy()) for tensor in tensors]
            if path[0] == "steps":
                found[path] = np.concatenate(arrays), np.array(list(map(len, arrays)))
            else:  # Each record's may have its own shape.
                found[path] = np.fromiter(arrays, object), np.ones(len(arrays), np.int64)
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


def _metadata(found: dict[Path, Column], records: int) -> list[Metadata]:
    columns = {
        path_name(path): list(map(_as_own_array, values))
        for path, (values, _) in found.items()
        if path[0] != "steps"
    }
    if not columns:
        return [{}] * records
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _as_own_array(value: Any) -> Array:
    return np.array(value, object if type(value) is bytes else None)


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

    def read(self, divided: Divided, number: int) -> Column:
        spec = self.spec
        try:
            values, sizes = self._flat(divided, number)
            counts, rest = np.divmod(sizes, spec.size)
            if rest.any() or not (self.is_of_steps or (counts == 1).all()):
                raise ValueError("it has another number of values")
        except ValueError:
            raise ValueError(f"field {self.key!r} is not {spec}") from None
        return values.astype(spec.dtype, copy=False).reshape(-1, *spec.shape), counts

    def _flat(self, divided: Divided, number: int) -> Column:
        """Its numbers or strings."""
        spec = self.spec
        if self.encoding == "zlib":
            parts, counts = divided.strings(number)
            parts = [zlib.decompressobj().decompress(part, spec.nbytes + 1) for part in parts]
            if set(map(len, parts)) - {spec.nbytes}:
                raise ValueError("a value has another size")
            return np.frombuffer(bytearray().join(parts), spec.dtype), counts * spec.size
        if spec.is_text and self.encoding == "none":
            parts, counts = divided.strings(number)
            return np.fromiter(parts, object, len(parts)), counts
        dtype: np.dtype[Any]
        if self.encoding == "bytes":
            kind, dtype = examples.BYTES_LIST, spec.dtype
        elif spec.dtype.kind in "biu":
            kind, dtype = examples.INT64_LIST, np.dtype(np.int64)
        else:
            kind, dtype = examples.FLOAT_LIST, np.dtype(np.float32)
        data, sizes = examples.joined(divided.data, divided.features[number], kind, spec.nbytes)
        if (sizes % dtype.itemsize).any():
            raise ValueError("a number is cut short")
        return np.frombuffer(data, dtype), sizes // dtype.itemsize
