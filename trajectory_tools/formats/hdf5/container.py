"""Large values that stay in their HDF5 array until they are drawn."""

import functools

import numpy as np

from trajectory_tools.formats import images
from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.formats.hdf5.arrays import Source, Stored
from trajectory_tools.formats.hdf5.chunks import MOST_BYTES, Chunks
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.encoded import Container
from trajectory_tools.store.targets import Targets

_PIECE_BYTES = 1 << 20
_LEAST_BYTES = 128 << 10  # A call of h5py costs as much as reading this.


class ArrayContainer(Container):
    """One array. A value's offset is its index along the first axis."""

    def __init__(self, source: Source, stored: Stored) -> None:
        self.path, self._source, self._stored = source.path, source, stored

    @functools.cached_property
    def _chunks(self) -> Chunks | None:
        with self._source.opened() as file:
            try:
                return Chunks.of(file, self._stored)
            except arrays.ERRORS:  # Reading it with h5py will say why.
                return None

    def pieces(self, values: Array, spec: Spec) -> list[slice]:
        if self._stored.start is not None:
            return super().pieces(values, spec)
        if self._chunks is None:  # h5py lets in one thread at a time.
            return [slice(None)]
        if len(values) * spec.nbytes <= _PIECE_BYTES:
            return [slice(None)]
        entries = self._stored.chunk_entries
        return _bands(values["offset"], entries * max(_PIECE_BYTES // (entries * spec.nbytes), 1))

    def decode(self, values: Array, targets: Targets) -> None:
        try:
            if self._stored.start is not None:
                self._copy(self._stored.start, values["offset"], targets.arrays())
            elif self._chunks is not None:
                self._inflate(self._chunks, values["offset"], targets.arrays())
            else:
                self._decode_chunks(values["offset"], targets.arrays())
        except ValueError as error:
            raise damaged(self.path, error) from None

    def _copy(self, start: int, offsets: Array, targets: list[Array]) -> None:
        """Plain bytes need no library, and so all cores can read them at once."""
        spec = self._stored.spec
        is_direct = (targets[0].shape, targets[0].dtype) == (spec.shape, spec.dtype)
        try:
            with open(self.path, "rb", buffering=0) as file:
                for offset, target in zip(offsets.tolist(), targets):
                    value = target if is_direct else np.empty(spec.shape, spec.dtype)
                    file.seek(start + offset * value.nbytes)
                    if file.readinto(value.data) != value.nbytes:
                        raise ValueError(f"{self._stored.name} is cut short")
                    if not is_direct:
                        _put(value, target)
        finally:
            self._source.check()

    def _inflate(self, chunks: Chunks, offsets: Array, targets: list[Array]) -> None:
        try:
            with open(self.path, "rb", buffering=0) as file:
                held = -1
                for offset, target in zip(offsets.tolist(), targets):
                    number, within = divmod(offset, self._stored.chunk_entries)
                    if number != held:
                        band, held = chunks.band(file.fileno(), number), number
                    _put(band[within], target)
        finally:
            self._source.check()

    def _decode_chunks(self, offsets: Array, targets: list[Array]) -> None:
        """Entries that share chunks are read together, so that each is decompressed once."""
        size, chunk = max(self._stored.spec.nbytes, 1), self._stored.chunk_entries
        band = min(chunk * max(_LEAST_BYTES // (chunk * size), 1), max(MOST_BYTES // size, 1))
        with self._source.opened() as file:
            for part in _bands(offsets, band):
                wanted = offsets[part].tolist()
                found = arrays.read(file, self._stored, slice(wanted[0], wanted[-1] + 1))
                for offset, target in zip(wanted, targets[part]):
                    _put(found[offset - wanted[0]], target)


def _bands(offsets: Array, size: int) -> list[slice]:
    """Divides ascending offsets at the multiples of `size`."""
    edges = [*np.flatnonzero(np.diff(offsets // size, prepend=-1)).tolist(), len(offsets)]
    return list(map(slice, edges, edges[1:]))


def _put(value: Array, target: Array) -> None:
    if value.shape == target.shape:
        target[...] = value
    else:
        images.put(value, target)


def damaged(path: str, error: Exception) -> ValueError:
    return ValueError(f"{path}: {error}. Copy the file again, or read the rest with salvage=True.")
