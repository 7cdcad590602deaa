"""Reads Parquet files, and turns their columns into arrays."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema.specs import TEXT, Array, Spec

INTEGER = Spec((), np.dtype(np.int64))
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


@contextlib.contextmanager
def opened(file: StoredFile, metadata: Any = None) -> Iterator[Any]:
    """A `ParquetFile`. pyarrow's errors inside the block come out with the file's name."""
    file.check()
    try:
        with pq.ParquetFile(file.path, metadata=metadata, page_checksum_verification=True) as one:
            yield one
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        file.check()
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise  # The machine's fault, and not the file's.
        reason = str(error).strip().rstrip(".")
        raise ValueError(f"{file.path} is damaged ({reason}). Copy it again.") from None


class DataFile:
    """The frames of one or many episodes. It keeps the row groups that it read last."""

    def __init__(self, file: StoredFile, columns: Sequence[str]) -> None:
        self.path, self._file, self._columns = file.path, file, columns
        with opened(file) as parquet:
            self._metadata = parquet.metadata
            self._names: list[str] = parquet.schema_arrow.names
            if "episode_index" not in self._names:
                raise ValueError(f"{file.path} has no column 'episode_index'. Write it again.")
            column = parquet.read(["episode_index"], use_threads=False)["episode_index"]
        try:
            indices = array_of(column, INTEGER)
        except ValueError as error:
            raise ValueError(f"{file.path}, 'episode_index': {error}. Write it again.") from None
        edges = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), len(indices)]
        runs = filter(None, map(range, edges, edges[1:]))
        self._rows = {int(indices[run.start]): run for run in runs}
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._group_edges = np.cumsum([0, *(group.num_rows for group in groups)])
        self._held_rows, self._held = range(0), pa.table({})

    def rows_of(self, episode: int) -> range:
        return self._rows.get(episode, range(0))

    def table(self, rows: range) -> Any:
        """Those of the wanted columns that the file has."""
        if rows[0] not in self._held_rows or rows[-1] not in self._held_rows:
            first, last = np.searchsorted(self._group_edges, [rows[0], rows[-1]], "right") - 1
            columns = [name for name in self._columns if name in self._names]
            with opened(self._file, self._metadata) as parquet:
                groups = list(range(first, last + 1))
                self._held = parquet.read_row_groups(groups, columns, use_threads=False)
            self._held_rows = range(self._group_edges[first], self._group_edges[last + 1])
            if len(self._held) != len(self._held_rows):
                raise ValueError(f"{self.path} is damaged (it lacks rows). Copy it again.")
        return self._held.slice(rows.start - self._held_rows.start, len(rows))


def array_of(column: Any, spec: Spec) -> Array:
    """A column as a new array `[rows, *spec.shape]`. Axes of size 1 may be stored or not."""
    values, shape = _plain(column.combine_chunks()), []
    while isinstance(values, _LISTS):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            raise ValueError(f"expected {spec}, found lists of the lengths {sorted(lengths)[:5]}")
        shape += lengths
        values = _plain(values.flatten())
    if [size for size in shape if size != 1] != [size for size in spec.shape if size != 1]:
        raise ValueError(f"expected the shape {list(spec.shape)}, found {shape}")
    return _cast(values, spec).reshape(len(column), *spec.shape)


def _plain(values: Any) -> Any:
    if isinstance(values, pa.ExtensionArray):  # Once Hugging Face's `datasets` has been imported.
        values = values.storage
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    if values.null_count:
        raise ValueError(f"expected a value in every frame, found {values.null_count:,} nulls")
    return values


def _cast(values: Any, spec: Spec) -> Array:
    """Floats may be rounded to the declared precision. No other value may change."""
    kind = values.type
    if spec.is_text and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return np.array(values.cast(pa.large_binary()).to_pylist(), TEXT)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if spec.is_text or not is_number:
        raise ValueError(f"expected {spec}, found {kind}")
    stored = values.to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast: Array = stored.astype(spec.dtype)
    if stored.dtype != spec.dtype:
        if stored.dtype.kind == spec.dtype.kind == "f":
            fits = np.array_equal(np.isinf(cast), np.isinf(stored))
        else:
            fits = np.array_equal(cast, stored)
        if not fits:
            raise ValueError(f"expected {spec.dtype}, found {stored.dtype} values that do not fit")
    return cast
