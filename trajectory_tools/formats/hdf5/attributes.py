"""The attributes of HDF5 groups, as metadata."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.schema import metadata
from trajectory_tools.schema.specs import TEXT, Array, text_bytes

MOST_BYTES = 16 << 10


def of(group: Any, without: Collection[str] = ()) -> dict[str, Array]:
    """Those that are numbers or strings, and small."""
    found: dict[str, Array] = {}
    for name in group.attrs:
        if name not in without:
            with contextlib.suppress(*arrays.ERRORS):
                found |= metadata.flattened({name: group.attrs[name]})
    return {name: array for name, array in found.items() if _size(array) <= MOST_BYTES}


def _size(array: Array) -> int:
    return text_bytes(array) if array.dtype == TEXT else array.nbytes


def as_json(values: Mapping[str, Array]) -> dict[str, Any]:
    """The scalars among them."""
    found = {}
    for name, array in values.items():
        if array.shape == () and array.dtype.kind in "biufO":
            value = array.item()
            found[name] = value.decode(errors="replace") if array.dtype == TEXT else value
    return found
