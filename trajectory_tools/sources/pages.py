"""Columns that read their rows from the pages of a cached index."""

from typing import NoReturn

import numpy as np

from trajectory_tools.formats import cache
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.specs import TEXT, Array, Spec
from trajectory_tools.store import encoded, grids
from trajectory_tools.store.columns import Column, Columns, EncodedColumn, packed_offsets
from trajectory_tools.store.encoded import ENCODED, PLACE, Containers
from trajectory_tools.store.targets import Targets

_PAGE_BYTES = 1024  # Reading this much costs little more than reading one byte.


class PageFormat:
    """A row starts as a ring would pack it, and ends with the places of its other values."""

    def __init__(self, series: Series) -> None:
        offsets = packed_offsets(series.layout, series.containers)
        self.spans = [slice(start, stop) for start, stop in zip(offsets, offsets[1:])]
        size = offsets[-1]
        for field, spec in enumerate(series.layout.specs):
            if spec.is_text or field in series.containers:
                places = spec.size if spec.is_text else 1
                self.spans[field] = slice(size, size + places * PLACE.itemsize)
                size = self.spans[field].stop
        self.row_bytes = max(size, 1)
        self.rows_a_page = max(_PAGE_BYTES // self.row_bytes, 1)
        self.page_bytes = self.rows_a_page * self.row_bytes


class _Pages:
    def __init__(self, format: PageFormat, entry: cache.Entry, places: Array) -> None:
        self.format, self.entry, self._places = format, entry, places

    def rows(self, ids: Array) -> tuple[Array, Array]:
        """The rows of the pages that hold these, and where among them each is."""
        numbers, within = np.divmod(ids.ravel(), self.format.rows_a_page)
        distinct, which = np.unique(numbers, return_inverse=True)
        pages = bytearray().join(self.entry.read(self._places.take(distinct, mode="clip")))
        rows = np.frombuffer(pages, np.uint8).reshape(-1, self.format.row_bytes)
        return rows, which * self.format.rows_a_page + within

    def places(self, ids: Array, field: int) -> Array:
        rows, slots = self.rows(ids)
        return rows[slots, self.format.spans[field]].reshape(-1).view(PLACE)


class PagedColumns(Columns):
    def __init__(self, series: Series, entry: cache.Entry, places: Array) -> None:
        self._pages, layout = _Pages(PageFormat(series), entry, places), series.layout
        given: dict[int, Column] = {
            field: _Strings(self._pages, field, layout.specs[field]) for field in layout.text_fields
        }
        for field, containers in series.containers.items():
            given[field] = _Large(self._pages, field, layout.specs[field], containers)
        super().__init__(layout, capacity=0, given=given)

    def packed_for(self, grid: Array) -> tuple[Array, Array]:
        rows, slots = self._pages.rows(grids.rows_of(grid))
        return rows, slots * rows.shape[1]

    def _packed_rows(self, ids: Array) -> tuple[Array, Array]:
        return self._pages.rows(ids)


class _OnDisk(Column):
    def __init__(self, pages: _Pages, field: int, spec: Spec) -> None:
        self._pages, self._field, self.spec = pages, field, spec

    def write(self, first_id: int, values: Array) -> NoReturn:
        raise TypeError("rows cannot be added to an index of files")

    def release(self, oldest: int) -> None:
        """It holds nothing in memory."""

    def nbytes(self, oldest: int, written: int) -> int:
        return 0


class _Strings(_OnDisk):
    def gather(self, ids: Array) -> Array:
        places = self._pages.places(ids, self._field)
        # An empty string has the offset of the one after it.
        keys = 2 * places["offset"] + (places["length"] > 0)
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        strings = np.fromiter(self._pages.entry.read(places[firsts]), TEXT, len(firsts))
        return strings[which].reshape(*ids.shape, *self.spec.shape)


class _Large(_OnDisk, EncodedColumn):
    def __init__(self, pages: _Pages, field: int, spec: Spec, containers: Containers) -> None:
        super().__init__(pages, field, spec)
        self._containers = containers

    def decode(self, ids: Array, targets: Targets) -> None:
        places, values = self._pages.places(ids, self._field), np.empty(len(ids), ENCODED)
        for name in PLACE.names or ():
            values[name] = places[name]
        encoded.decode(self._containers, values, targets)
