"""Minari's Arrow and Parquet storages: a folder for each episode, with one table."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import natsort
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodic
from trajectory_tools.formats.format import load_json
from trajectory_tools.formats.hdf5.arrays import Stored
from trajectory_tools.formats.minari.storage import Storage, StoredEpisode
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, as_array

_PADDED = ("actions", "rewards", "terminations", "truncations")  # To the observations' length.


class ArrowStorage(Storage):
    def __init__(self, data: str, suffix: str, spaces: Mapping[Path, Any]) -> None:
        """Tables hold flat vectors, whose shapes are those of their `spaces`."""
        self.path, self._suffix = data, suffix
        self.check = episodic.unchanged(paths.join(data, "metadata.json"))
        self._shapes = {self.place(path): space.shape for path, space in spaces.items()}

    def place(self, path: Path) -> Path:
        return tuple(map(str, path))

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in filesystem.names(self.path) if name.isdecimal())

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[int], StoredEpisode]]:
        self.check()
        yield self._episode

    def _episode(self, number: int) -> StoredEpisode:
        folder = paths.join(self.path, str(number))
        names = [
            name
            for name in natsort.natsorted(filesystem.names(folder))
            if name.endswith(f".{self._suffix}") and not name.startswith((".", "_"))
        ]
        if not names:
            raise ValueError(f"{folder} has no .{self._suffix} file")
        try:
            table = pa.concat_tables(self._table(paths.join(folder, name)) for name in names)
            table.validate(full=True)
            return _ArrowEpisode(folder, table, self._shapes)
        except pa.ArrowException as error:
            raise ValueError(f"its table is damaged ({error})") from None

    def _table(self, file: str) -> Any:
        if self._suffix == "parquet":
            return pyarrow.parquet.ParquetFile(file).read(use_threads=False)
        with pa.memory_map(file) as mapped:  # Only the columns that are used get read.
            return pa.ipc.open_file(mapped).read_all()


class _ArrowEpisode(StoredEpisode):
    def __init__(self, folder: str, table: Any, shapes: Mapping[Path, Any]) -> None:
        self._folder, self.arrays = folder, {}
        self._values: dict[Path, Any] = {}
        for field, column in zip(table.schema, table.columns):
            if field.name in _PADDED:
                column = column[:-1]
            self._add((field.name,), field, column, shapes)

    def _add(self, place: Path, field: Any, column: Any, shapes: Mapping[Path, Any]) -> None:
        if pa.types.is_struct(field.type):
            for child, values in zip(field.type, column.flatten()):
                self._add((*place, child.name), child, values, shapes)
            return
        name = path_name(place)
        try:
            self._values[place], shape = _flattened(column)
        except ValueError as error:
            self.arrays[place] = Stored(name, fault=str(error))
            return
        declared = shapes.get(place)
        if b"shape" in (field.metadata or {}):
            declared = [int(size) for size in field.metadata[b"shape"].split(b",") if size]
        if declared is not None and math.prod(declared) == math.prod(shape):
            shape = tuple(declared)
        dtype = self._values[place].slice(0, 0).to_numpy().dtype
        self.arrays[place] = Stored(name, (len(column), *shape), dtype)

    def read(self, place: Path) -> Array:
        values = as_array(self._values[place].to_numpy())
        return np.array(values).reshape(self.arrays[place].shape)

    def attributes(self) -> dict[str, Any]:
        return dict(load_json(paths.join(self._folder, "metadata.json")))


def _flattened(column: Any) -> tuple[Any, tuple[int, ...]]:
    """The numbers or strings in a column of lists, and the shape of one entry."""
    if column.null_count:
        raise ValueError("lacks some values")
    kind, types = column.type, pa.types
    if types.is_fixed_size_list(kind):
        sizes = {kind.list_size}
    elif types.is_list(kind) or types.is_large_list(kind):
        sizes = {size for chunk in column.chunks for size in chunk.value_lengths().to_pylist()}
    elif any(test(kind) for test in _PLAIN_TYPES):
        return column, ()
    else:
        raise ValueError(f"has the type {kind}, and not numbers or strings")
    if len(sizes) != 1:
        raise ValueError("has no fixed shape a step")
    inner = pa.chunked_array([chunk.flatten() for chunk in column.chunks], kind.value_type)
    values, shape = _flattened(inner)
    return values, (sizes.pop(), *shape)


_PLAIN_TYPES = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
)
