"""`tf.train.Example` bytes to arrays, a chunk at a time. `decoder` does the same in a graph."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from trajectory_tools.formats.tfrecord import examples, records, sidecar
from trajectory_tools.formats.tfrecord.byte_ranges import (
    JFIF_START,
    Encoding,
    LargeField,
    may_be_jpeg,
)
from trajectory_tools.formats.tfrecord.encoder import (
    COLUMNS,
    METADATA_KEY,
    NEWER,
    ROW_INFO_KEY,
    VERSION,
)
from trajectory_tools.formats.tfrecord.examples import Divided
from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema import metadata
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import HAS_METADATA
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.targets import Targets

Parsed = tuple[list[Array], dict[int, Metadata]]  # The leaves, and metadata by row.
_ROW_INFO = LargeField(ROW_INFO_KEY, (len(COLUMNS),), np.dtype(np.int64), "varints")
_MOST_JPEG_COMPRESSION = 1000
_ALIGNMENT = 64


class Parser:
    """For all shards with one sidecar."""

    def __init__(self, described: Sidecar) -> None:
        layout, self._is_ours = described.layout, described.ours
        self.fields = [
            LargeField(name, spec.shape, spec.dtype, _encoding(spec, described.ours))
            for name, spec in zip(layout.names, layout.specs)
        ]
        if described.ours:
            self.fields.append(_ROW_INFO)
        self._keys = examples.Keys.of([*(field.key for field in self.fields), METADATA_KEY])
        # No record is shorter. Checked first, it bounds what parsing allocates.
        self._least_bytes = sum(
            spec.size // _MOST_JPEG_COMPRESSION if may_be_jpeg(spec) else spec.size
            for spec in layout.specs
        )

    def parse(
        self,
        path: str,
        payloads: Payloads,
        fields: Sequence[int],
        encoded: Collection[int] = (),
        container: int = 0,
    ) -> Parsed:
        """These fields `[rows, ...]`, and for our files one more, the row info.

        Those that are to stay `encoded` are given as places in the `container`.
        """
        wanted = [*fields, len(self.fields) - 1] if self._is_ours else fields
        try:
            if (payloads.ends - payloads.starts).min() < self._least_bytes:
                raise ValueError("they are too short for the shapes in it")
            found = examples.locate(payloads, self._keys)
            leaves = {
                field: self._encoded(found, field, container)
                for field in wanted
                if field in encoded
            }
            leaves |= self._arrays(found, [field for field in wanted if field not in encoded])
            if self._is_ours and leaves[wanted[-1]][:, 0].max() > VERSION:
                raise ValueError(NEWER)
        except ValueError as error:
            raise ValueError(
                f"{path}: its records do not match its {sidecar.SUFFIX} file: {error}"
            ) from None
        told = self._metadata(path, found, leaves[wanted[-1]]) if self._is_ours else {}
        return [leaves[field] for field in wanted], told

    def _arrays(self, found: Divided, fields: list[int]) -> dict[int, Array]:
        arrays, plain = {}, []
        for field in fields:
            spec = self.fields[field].spec
            if not spec.size:
                arrays[field] = spec.zeros(found.shifts.shape)
            elif spec.is_text:
                arrays[field] = self._strings(found, field)
            elif self._is_jpeg(found, field):
                arrays[field] = images = spec.zeros(found.shifts.shape)
                stored = self._encoded(found, field, 0)["bytes"].tolist()
                self.fields[field].decode(stored, Targets.of(images))
            else:
                plain.append(field)
        return arrays | self._numbers(found, plain)

    def _numbers(self, found: Divided, fields: list[int]) -> dict[int, Array]:
        count, columns, size = len(found.shifts), [], 0
        for field in fields:
            nbytes = self.fields[field].spec.nbytes
            columns.append((field, self.fields[field].kind, nbytes, size))
            size += -(-count * nbytes // _ALIGNMENT) * _ALIGNMENT
        memory, wanted = records.chunk_memory(size), np.array(columns, examples.NUMBERS)
        misfit = examples.copy_numbers(found.data, found.features, wanted, memory)
        if misfit >= 0:
            raise self._misfit(fields[misfit])
        arrays = {}
        for field, _, _, offset in columns:
            spec = self.fields[field].spec
            array: Array = np.ndarray((count, *spec.shape), spec.dtype, memory, offset)
            arrays[field] = array.view(np.uint8) != 0 if spec.dtype == bool else array
        return arrays

    def _strings(self, found: Divided, field: int) -> Array:
        spec = self.fields[field].spec
        strings, counts = found.strings(field)
        if (counts != spec.size).any():
            raise self._misfit(field)
        return np.fromiter(strings, object, len(strings)).reshape(len(counts), *spec.shape)

    def _is_jpeg(self, found: Divided, field: int) -> bool:
        if self.fields[field].encoding != "bytes or jpeg":
            return False
        strings, _ = found._replace(features=found.features[:, :1].copy()).strings(field)
        nbytes = self.fields[field].spec.nbytes
        return any(len(value) != nbytes or value.startswith(JFIF_START) for value in strings)

    def _encoded(self, found: Divided, field: int, container: int) -> Array:
        values, counts = self.fields[field].find(found, field, container)
        if (counts != 1).any():
            raise self._misfit(field)
        return values

    def _misfit(self, field: int) -> ValueError:
        return ValueError(f"field {self.fields[field].key!r} is not {self.fields[field].spec}")

    def _metadata(self, path: str, found: Divided, row_info: Array) -> dict[int, Metadata]:
        rows = np.flatnonzero(row_info[:, COLUMNS.index("flags")] & HAS_METADATA).tolist()
        if not rows:
            return {}
        try:
            texts, counts = found._replace(features=found.features[-1:].take(rows, 1)).strings(0)
            if (counts != 1).any():
                raise ValueError("a row lacks the metadata of its episode")
            return dict(zip(rows, map(metadata.from_json, texts)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


@functools.lru_cache(maxsize=32)
def of(described: Sidecar) -> Parser:
    return Parser(described)


def _encoding(spec: Spec, is_ours: bool) -> Encoding:
    """Other dtypes than TF-Agents' are stored as the same bits."""
    stored = sidecar.portable(spec) or spec
    if stored.dtype == np.float32:
        return "floats"
    if stored.dtype == np.int64:
        return "varints"
    return "bytes or jpeg" if may_be_jpeg(spec) and not is_ours else "bytes"
