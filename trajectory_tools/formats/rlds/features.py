"""What `features.json` describes."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from trajectory_tools.formats.format import OURS, ReadOptions, load_json
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.formats.tfrecord.byte_ranges import Encoding, LargeField
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Spec, as_spec
from trajectory_tools.store import encoded

Steps = dict[str, Any]
"""The fields of some records' steps, as arrays `[T, ...]`."""

FLAGS = ("is_first", "is_last", "is_terminal")
STANDARD_FIELDS = {*FLAGS, "observation", "action", "reward", "discount"}
_ALWAYS_DECODED = {OURS, *STANDARD_FIELDS} - {"observation"}


class Features(NamedTuple):
    """TFDS's features, by their paths."""

    file: str
    steps: dict[Path, Any]
    specs: dict[Path, Spec]  # Of those fields of the steps that are read.
    episode: dict[Path, Any]  # Those outside the steps.

    @classmethod
    def of(cls, file: str, options: ReadOptions) -> "Features":
        described = load_json(file)
        _refuse_foreign_classes(described, file)
        try:
            whole = dict(tfds.features.FeatureConnector.from_json(described).items())
            nested = dict(whole.pop("steps").feature.items())
            nested["observation"]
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
        steps = dict(sorted(_leaves(nested), key=lambda pair: pair[0]))  # TFDS' order is random.
        return cls(file, steps, _specs(file, steps, options), episode)

    def large_fields(self) -> dict[Path, LargeField]:
        """Those whose values have byte ranges of their own, whether they are read or not."""
        found = {}
        for path, feature in self.steps.items():
            is_image = isinstance(feature, tfds.features.Image)
            if path[0] in _ALWAYS_DECODED or not (
                is_image or type(feature) is tfds.features.Tensor
            ):
                continue
            shape, dtype = feature.shape, np.dtype(feature.np_dtype)
            if is_image or (None not in shape and encoded.is_large(as_spec(Spec(shape, dtype)))):
                encoding = "image" if is_image else _tensor_encoding(feature)
                found[path] = LargeField(path_name(("steps", *path)), shape, dtype, encoding)
        return found


def _tensor_encoding(feature: Any) -> Encoding:
    if encoding_of(feature) != "none":
        return "zlib" if encoding_of(feature) == "zlib" else "bytes"
    return "varints" if np.dtype(feature.np_dtype).kind in "biu" else "floats"


def _specs(file: str, steps: dict[Path, Any], options: ReadOptions) -> dict[Path, Spec]:
    """A field of no fixed shape is left out, unless it is needed or was asked for."""
    observed = [path_name(path[1:]) for path in steps if path[0] == "observation"]
    kept, specs, left_out = set(options.keeps(observed)), {}, []
    asked = kept if len(kept) == 1 else options.fields or ()
    for path, feature in steps.items():
        is_observed, name = path[0] == "observation", path_name(path)
        if is_observed and path_name(path[1:]) not in kept:
            continue
        spec = _spec(feature, options.image_size if is_observed else None)
        if spec is not None:
            if not 0 <= math.prod(max(size, 1) for size in spec.shape) <= records.MAX_RECORD_BYTES:
                raise ValueError(
                    f"{file}: field {name!r} has the shape {spec.shape}, which is over the limit "
                    "of 1 GiB a step"
                )
            specs[path] = spec
        elif is_observed and isinstance(feature, tfds.features.Image):
            raise ValueError(
                f"{file}: field {name!r} has images of no fixed shape. Pass image_size= to "
                "resize them, or fields= to leave them out."
            )
        elif path[0] in _ALWAYS_DECODED or (is_observed and path_name(path[1:]) in asked):
            raise ValueError(
                f"{file}: field {name!r} has no fixed shape, and so cannot be read. If it has one, "
                "describe it in that file as a Tensor of that shape."
            )
        else:
            left_out.append(name)
    if left_out:
        warnings.warn(f"{file}: leaving out {left_out}, for want of a fixed shape", stacklevel=2)
    return specs


def _spec(feature: Any, image_size: tuple[int, int] | None) -> Spec | None:
    info = feature.get_tensor_info()
    if isinstance(info, dict) or info.sequence_rank or info.dataset_lvl:
        return None
    shape = info.shape
    if image_size is not None and isinstance(feature, tfds.features.Image):
        shape = (*image_size, shape[2])
    return None if None in shape else as_spec(Spec(shape, np.dtype(info.np_dtype)))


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


def encoding_of(feature: Any) -> str:
    return feature.to_json_content().encoding if type(feature) is tfds.features.Tensor else "none"
