"""What is known of an episode as a whole, such as whether it succeeded."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajectory_tools.schema import nests
from trajectory_tools.schema.specs import TEXT, Array, Nest, as_array

Metadata = Mapping[str, Array]
"""Arrays by name. A slash in a name stands for a level of nesting."""


def flattened(values: Mapping[str, Nest]) -> Metadata:
    """A checked copy of nested values. Lists are arrays, and None is left out."""
    if not isinstance(values, Mapping):
        raise TypeError(f"an episode's metadata must be a dict, found {values!r}")
    flat = {}
    for path, value in nests.walk(values, lists_are_leaves=True):
        name = nests.path_name(path)
        try:
            array = as_array(value)
            array = array.astype(array.dtype.newbyteorder("="))
            if array.dtype.kind not in "biufcO":
                raise ValueError(f"expected numbers or strings, found {array.dtype}")
            if name in flat:
                raise ValueError("two values have this name. Rename one.")
        except ValueError as error:
            raise ValueError(f"metadata {name!r}: {error}") from None
        flat[name] = array
    return flat


def to_json(metadata: Metadata) -> str:
    """Lossless, whatever the dtypes."""

    def entry(array: Array) -> dict[str, Any]:
        parts = array.ravel().tolist() if array.dtype == TEXT else [array.tobytes()]
        values = [base64.b64encode(part).decode() for part in parts]
        return {"dtype": array.dtype.name, "shape": array.shape, "values": values}

    return json.dumps({name: entry(array) for name, array in metadata.items()})


def from_json(text: str | bytes) -> Metadata:
    def array(entry: dict[str, Any]) -> Array:
        parts = [base64.b64decode(value) for value in entry["values"]]
        if entry["dtype"] == TEXT.name:
            return np.array(parts, TEXT).reshape(entry["shape"])
        return np.frombuffer(parts[0], entry["dtype"]).reshape(entry["shape"])

    try:
        return {name: array(entry) for name, entry in json.loads(text).items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"an episode's metadata is damaged: {error}") from None
