"""What `features.json` describes, and the decoding of records by it."""

import contextlib
import json
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from trajectory_tools.formats.format import load_json
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Spec, as_array, as_spec

Steps = dict[str, Any]
"""The fields of one record's steps, as arrays `[T, ...]`."""


class Features(NamedTuple):
    """TFDS's features, by their paths."""

    file: str
    steps: dict[Path, Any]
    episode: dict[Path, Any]  # Those outside the steps.

    @classmethod
    def of(cls, file: str) -> "Features":
        described = load_json(file)
        _refuse_foreign_classes(described, file)
        try:
            whole = dict(tfds.features.FeatureConnector.from_json(described).items())
            steps = dict(whole.pop("steps").feature.items())
            steps["observation"]
        except Exception as error:  # TFDS and protobuf raise many kinds.
            message = f"{file} describes no 'steps' with an 'observation': {error!r}"
            raise ValueError(message) from None
        episode = {}
        for path, feature in _leaves(whole):
            if _is_one_array(feature):
                episode[path] = feature
            else:
                message = f"{file}: the metadata {path_name(path)!r} is no array, and is left out"
                warnings.warn(message, stacklevel=2)
        return cls(file, dict(_leaves(steps)), episode)

    def step_specs(self) -> dict[Path, Spec]:
        return {path: self._spec(path, feature) for path, feature in self.steps.items()}

    def _spec(self, path: Path, feature: Any) -> Spec:
        info = feature.get_tensor_info()
        if isinstance(info, dict) or None in info.shape or info.sequence_rank or info.dataset_lvl:
            raise ValueError(
                f"{self.file}: field {path_name(path)!r} has no fixed shape. Describe it in that "
                "file as a Tensor or an Image of known size if it is one, or else remove it there."
            )
        if not 0 <= math.prod(max(size, 1) for size in info.shape) <= records.MAX_RECORD_BYTES:
            raise ValueError(
                f"{self.file}: field {path_name(path)!r} has the shape {info.shape}, which is over "
                "the limit of 1 GiB a step"
            )
        return as_spec(Spec(info.shape, np.dtype(info.np_dtype)))


def _leaves(fields: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A sequence of dicts counts as a dict of sequences, which is how it is stored."""
    for key, feature in fields.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from _leaves(feature, (*path, key))
        elif type(feature) in (tfds.features.Sequence, tfds.features.Dataset):
            length = feature.to_json_content().length
            for inner_path, inner in _leaves({key: feature.feature}, path):
                yield inner_path, tfds.features.Sequence(inner, None if length < 0 else length)
        else:
            yield (*path, key), feature


def _is_one_array(feature: Any) -> bool:
    if type(feature) is tfds.features.Sequence:
        feature = feature.feature
        if isinstance(feature, tfds.features.Tensor) and None in feature.shape:
            return False
    is_audio = isinstance(feature, tfds.features.Audio)
    return isinstance(feature, tfds.features.Tensor | tfds.features.Image) and not is_audio


def _refuse_foreign_classes(described: Any, file: str) -> None:
    """TFDS imports any class that the file names, so we look first."""
    known = {
        name
        for feature in vars(tfds.features).values()
        if isinstance(feature, type) and issubclass(feature, tfds.features.FeatureConnector)
        for name in (f"{feature.__module__}.{feature.__name__}", *getattr(feature, "ALIASES", ()))
    }
    if unknown := sorted(set(_class_names(described)) - known):
        raise ValueError(
            f"{file} names the class {unknown[0]!r}, which is not one of TFDS's features, and code "
            "that a dataset names is never imported. Replace it with the feature that it extends."
        )


def _class_names(described: Any) -> Iterator[str]:
    for path, value in nests.walk(described):
        if not isinstance(value, str):
            continue
        if path and path[-1] in ("pythonClassName", "python_class_name", "type"):
            yield value
        elif value.lstrip().startswith(("{", "[")):  # JSON within JSON.
            with contextlib.suppress(ValueError):
                yield from _class_names(json.loads(value))


def _encoding(feature: Any) -> str:
    return feature.to_json_content().encoding if type(feature) is tfds.features.Tensor else "none"


def decoder(
    steps: dict[Path, Any], episode: dict[Path, Any]
) -> Callable[[bytes], tuple[Steps, Metadata]]:
    """A function from a record to these fields of its steps, and of the episode as a whole."""
    # TFDS would decode tensors that are stored as bytes one step at a time.
    packed = {path: _encoding(feature) for path, feature in steps.items()}
    packed = {path: encoding for path, encoding in packed.items() if encoding != "none"}
    skipped = {"steps": nests.from_paths(dict.fromkeys(packed, tfds.decode.SkipDecoding()))}
    record = tfds.features.FeaturesDict(
        {"steps": tfds.features.Sequence(nests.from_paths(steps)), **nests.from_paths(episode)}
    )

    step_paths, names = list(steps), [path_name(path) for path in episode]

    def parse(payload: tf.Tensor) -> list[tf.Tensor]:
        found = record.deserialize_example(payload, decoders=skipped if packed else None)
        wanted = [("steps", *path) for path in steps] + list(episode)
        return [nests.value_at(found, path) for path in wanted]

    # Calling the function itself would warn of retracing once several datasets have been opened.
    parsed = tf.function(parse, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))

    def decode(payload: bytes) -> tuple[Steps, Metadata]:
        arrays = [tensor.numpy() for tensor in parsed(tf.constant(payload))]
        values = dict(zip(step_paths, arrays))
        for path, encoding in packed.items():
            values[path] = _unpacked(values[path], steps[path], encoding, path)
        if len({len(leaf) for leaf in values.values()}) > 1:
            lengths = {path_name(path): len(leaf) for path, leaf in values.items()}
            raise ValueError(f"its fields differ in length, {lengths}")
        metadata = dict(zip(names, map(as_array, arrays[len(step_paths) :])))
        return nests.from_paths(values), metadata

    return decode


def _unpacked(parts: Any, feature: Any, encoding: str, path: Path) -> Any:
    spec = Spec(feature.shape, np.dtype(feature.np_dtype))
    if encoding == "zlib":
        parts = [zlib.decompressobj().decompress(part, spec.nbytes + 1) for part in parts]
    raw = bytearray().join(parts)
    if len(raw) != len(parts) * spec.nbytes:
        raise ValueError(f"field {path_name(path)!r} is not {spec}")
    return np.frombuffer(raw, spec.dtype).reshape(len(parts), *spec.shape)
