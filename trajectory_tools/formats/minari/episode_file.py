"""Writes episodes into Minari's HDF5 file, laid out as Minari itself does.

h5py's low-level calls are used, as its wrappers cost several times more than a short array does.
"""

import functools
import math
from typing import Any

import h5py
import numpy as np

_CHUNK_BYTES = 1 << 20


def add_episode(
    file: Any, number: int, members: dict[str, Any], attributes: dict[str, Any]
) -> None:
    """`members` is a nest of dicts, tuples and arrays."""
    group = _add_group(file.id, f"episode_{number}", members)
    for name, value in ((b"id", number), (b"total_steps", len(members["rewards"]))):
        attribute = h5py.h5a.create(group, name, h5py.h5t.NATIVE_INT64, _scalar())
        attribute.write(np.array(value, np.int64), h5py.h5t.NATIVE_INT64)
    if attributes:
        h5py.Group(group).attrs.update(attributes)


def _add_group(parent: Any, name: str, members: Any) -> Any:
    group = h5py.h5g.create(parent, name.encode(), gcpl=_without_times(h5py.h5p.GROUP_CREATE))
    if isinstance(members, tuple):
        members = {f"_index_{i}": member for i, member in enumerate(members)}
    for key, member in members.items():
        if not isinstance(member, np.ndarray):
            _add_group(group, key, member)
            continue
        stored_type, own_type, space, properties = _description(member.shape, member.dtype)
        array = h5py.h5d.create(group, key.encode(), stored_type, space, properties)
        array.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(member), own_type)
    return group


@functools.lru_cache(maxsize=4096)
def _description(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, Any, Any, Any]:
    """The types in the file and in memory, the space and the properties of an array.

    It is in chunks, so that Minari can append to it.
    """
    if dtype.hasobject:
        dtype = h5py.string_dtype()
    entry_bytes = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    chunks = -(-shape[0] // max(_CHUNK_BYTES // entry_bytes, 1))
    properties = _without_times(h5py.h5p.DATASET_CREATE).copy()
    properties.set_chunk((-(-shape[0] // chunks), *shape[1:]))
    space = h5py.h5s.create_simple(shape, (h5py.h5s.UNLIMITED, *shape[1:]))
    return h5py.h5t.py_create(dtype, logical=True), h5py.h5t.py_create(dtype), space, properties


@functools.cache
def _without_times(kind: Any) -> Any:
    properties = h5py.h5p.create(kind)
    properties.set_obj_track_times(False)
    return properties


@functools.cache
def _scalar() -> Any:
    return h5py.h5s.create(h5py.h5s.SCALAR)
