"""Episodes' metadata, as the attributes that Minari keeps with each."""

import contextlib
from typing import Any

import numpy as np

from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.minari.storage import BOOKKEEPING
from trajectory_tools.schema import metadata, nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.specs import TEXT, Array

_MOST_BYTES = 16 << 10  # HDF5 refuses an attribute of 64 KiB.


def read(attributes: dict[str, Any]) -> Metadata:
    """What Minari shows wins over our string of the values that it has no room for."""
    values = dict(metadata.from_json(attributes[OURS])) if OURS in attributes else {}
    for path, value in nests.walk(attributes, lists_are_leaves=True):
        if path[0] not in (*BOOKKEEPING, OURS):
            with contextlib.suppress(ValueError):  # Such as a list of dicts, in Arrow's JSON.
                values |= metadata.flattened({nests.path_name(path): value})
    return values


def of(values: Metadata) -> dict[str, Any]:
    attributes, others = {}, {}
    for name, array in values.items():
        has_fields = any(other.startswith(f"{name}/") for other in values)
        if has_fields or not _fits(name, array):
            others[name] = array
        else:
            attributes[name] = array.item().decode() if array.dtype == TEXT else array
    if others:
        attributes[OURS] = metadata.to_json(others)
    return attributes


def _fits(name: str, array: Array) -> bool:
    keys = name.split("/")
    if not all(keys) or not name.isprintable() or keys[0] in (*BOOKKEEPING, OURS):
        return False
    if keys[0] == "seed":  # Minari makes it an int.
        return name == "seed" and array.shape == () and array.dtype == np.int64
    if array.dtype != TEXT:
        return 0 < array.nbytes <= _MOST_BYTES
    return array.shape == () and is_plain_text(array.item())


def is_plain_text(text: bytes) -> bool:
    """Whether HDF5 and Minari would give it back as it is."""
    return b"\0" not in text and text.decode(errors="replace").encode() == text
