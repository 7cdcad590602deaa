"""Reads an array's plain or gzipped chunks without h5py, which lets in one thread at a time."""

import itertools
import math
from typing import Any, NamedTuple

import h5py
import numpy as np
from isal import isal_zlib

from trajectory_tools.disk.ranges import read_at
from trajectory_tools.formats.hdf5.arrays import Stored
from trajectory_tools.schema.specs import Array

MOST_BYTES = 32 << 20  # Of one read.


class Chunks(NamedTuple):
    stored: Stored
    shape: tuple[int, ...]  # Of a chunk.
    is_compressed: bool
    ranges: Array  # Each chunk's start and length in the file, by its place along every axis.

    @classmethod
    def of(cls, file: Any, stored: Stored) -> "Chunks | None":
        """None if only h5py can read the array."""
        array = h5py.h5d.open(file.id, stored.name.encode())
        properties = array.get_create_plist()
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        if (
            properties.get_layout() != h5py.h5d.CHUNKED
            or filters not in ([], [h5py.h5z.FILTER_DEFLATE])
            or stored.dtype.kind not in "iuf"
            or array.get_type() != h5py.h5t.py_create(stored.dtype)
            or file.userblock_size
            or not hasattr(array, "chunk_iter")  # It is new in HDF5 1.12.3.
        ):
            return None
        shape, found = properties.get_chunk(), list[Any]()
        chunk_bytes = math.prod(shape) * stored.dtype.itemsize
        if max(chunk_bytes, shape[0] * stored.spec.nbytes) > MOST_BYTES:
            return None
        array.chunk_iter(found.append)
        starts = [range(0, size, step) for size, step in zip(stored.shape, shape)]
        is_whole = len(found) == math.prod(map(len, starts)) and all(
            chunk.chunk_offset == corner and not chunk.filter_mask and chunk.size <= 2 * MOST_BYTES
            for chunk, corner in zip(found, itertools.product(*starts))
        )
        if not is_whole:
            return None
        ranges = np.array([(chunk.byte_offset, chunk.size) for chunk in found], np.uint64)
        return cls(stored, shape, bool(filters), ranges.reshape(*map(len, starts), 2))

    def band(self, descriptor: int, number: int) -> Array:
        """The entries of all chunks that have this place along the first axis."""
        grid, sizes = self.ranges.shape[1:-1], self.shape[1:]
        padded = np.empty((self.shape[0], *np.multiply(grid, sizes)), self.stored.dtype)
        ranges = self.ranges[number].reshape(-1, 2).tolist()
        for place, (start, length) in zip(itertools.product(*map(range, grid)), ranges):
            part = (slice(at * size, (at + 1) * size) for at, size in zip(place, sizes))
            padded[:, *part] = self._chunk(descriptor, start, length)
        return padded[:, *map(slice, self.stored.shape[1:])]

    def _chunk(self, descriptor: int, start: int, length: int) -> Array:
        size = math.prod(self.shape) * self.stored.dtype.itemsize
        try:
            data, is_ended = read_at(descriptor, length, start), True
            if self.is_compressed:
                inflater = isal_zlib.decompressobj()
                data, is_ended = inflater.decompress(data, size + 1), inflater.eof
        except (OverflowError, isal_zlib.IsalError) as error:  # type: ignore[misc]
            raise ValueError(f"{self.stored.name} cannot be read ({error})") from None
        if len(data) != size or not is_ended:
            raise ValueError(f"{self.stored.name} cannot be read (a chunk has the wrong size)")
        return np.frombuffer(data, self.stored.dtype).reshape(self.shape)
