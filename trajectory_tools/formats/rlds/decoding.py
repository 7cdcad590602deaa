"""Records to steps. Large values stay encoded, and TFDS decodes what is not a plain tensor."""

import functools
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from trajectory_tools.formats.rlds.features import Features, Steps, encoding_of
from trajectory_tools.formats.rlds.shards import Run
from trajectory_tools.formats.tfrecord import examples
from trajectory_tools.formats.tfrecord.examples import Divided
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec, as_array, as_spec
from trajectory_tools.store.native import address, copy, long_kernel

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

    def __call__(self, run: Run, container: int) -> Decoded:
        keys = [one.key for one in (*self._tensors.values(), *self._large.values())]
        data = run.payloads[0] if len(run.payloads) == 1 else np.concatenate(run.payloads)
        data.flags.writeable = False  # One kind of array is compiled for.
        divided = examples.divide(data, list(map(len, run.payloads)), run.position, keys)
        try:
            found = self._plain_values(divided, run) | self._other_values(divided.rest)
        except (DecodeError, tf.errors.InvalidArgumentError, zlib.error) as error:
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

    def _plain_values(self, divided: Divided, run: Run) -> dict[Path, Column]:
        def read(divided: Divided) -> dict[Path, Column]:
            numbered = enumerate(self._tensors.items())
            return {path: tensor.read(divided, number) for number, (path, tensor) in numbered}

        try:
            return read(divided)
        except ValueError:  # Numbers need not be packed, but are once protobuf has written them.
            parsed = map(tf.train.Example.FromString, map(bytes, run.payloads))
            payloads = [example.SerializeToString() for example in parsed]
        data, keys = b"".join(payloads), [tensor.key for tensor in self._tensors.values()]
        return read(examples.divide(np.frombuffer(data, np.uint8), [*map(len, payloads)], 0, keys))

    def _other_values(self, payloads: list[bytes]) -> dict[Path, Column]:
        if not self._others:
            return {}
        found = {}
        parsed = [self._parse_others(tf.constant(payload)) for payload in payloads]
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
        spec, kind = self.spec, examples.BYTES_LIST
        if self.encoding == "none" and not spec.is_text:
            kind = examples.INT64_LIST if spec.dtype.kind in "biu" else examples.FLOAT_LIST
        try:
            spans, counts = divided.spans(number, kind, spec.size)
            values = self._values(_joined(divided.data, spans), spans[:, 1] - spans[:, 0], kind)
        except ValueError:
            raise ValueError(f"field {self.key!r} is not {spec}") from None
        counts, rest = np.divmod(counts, spec.size if spec.is_text else 1)
        if rest.any() or not (self.is_of_steps or (counts == 1).all()):
            raise ValueError(f"field {self.key!r} is not {spec}")
        return values.astype(spec.dtype, copy=False).reshape(-1, *spec.shape), counts

    def _values(self, data: Array, lengths: Array, kind: int) -> Array:
        """`data` has values of these lengths, one after another."""
        size = self.spec.nbytes
        if kind == examples.FLOAT_LIST:
            return data.view(np.float32)
        if kind == examples.INT64_LIST:
            data.flags.writeable = False
            return examples.varints(data, len(lengths) * self.spec.size)
        if self.encoding == "bytes" and (lengths == size).all():
            return data.view(self.spec.dtype)
        joined, ends = data.tobytes(), np.cumsum(lengths).tolist()
        parts = [joined[start:stop] for start, stop in zip([0, *ends], ends)]
        if self.encoding == "none":
            return np.fromiter(parts, object, len(parts))
        if self.encoding == "zlib":
            parts = [zlib.decompressobj().decompress(part, size + 1) for part in parts]
        if set(map(len, parts)) - {size}:
            raise ValueError("a value has another size")
        return np.frombuffer(bytearray().join(parts), self.spec.dtype)


@long_kernel
def _joined(data: Array, spans: Array) -> Array:
    joined, at = np.empty((spans[:, 1] - spans[:, 0]).sum(), np.uint8), 0
    for i in range(len(spans)):
        size = spans[i, 1] - spans[i, 0]
        copy(address(joined) + at, address(data) + spans[i, 0], size)
        at += size
    return joined
