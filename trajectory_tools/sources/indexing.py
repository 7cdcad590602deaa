"""A store whose values stay on disk, for drawing from files of any size.

One pass over the files makes a cache entry. It has the row index, which is held in memory, and
*pages* of rows, which are read when a batch needs them. A row in a page has its small fields, and
then the place of each other value: a large one's in the dataset, and a string's in the entry.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from trajectory_tools.disk import ranges
from trajectory_tools.formats import cache
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.sources.pages import PagedColumns, PageFormat
from trajectory_tools.store import step_fields
from trajectory_tools.store.columns import Columns
from trajectory_tools.store.encoded import PLACE
from trajectory_tools.store.episodes import EpisodeTable
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.ring import Ring


def ring_of(series: Series, key: cache.Key | None, keep: Callable[[EpisodeTable], None]) -> Ring:
    """If the files have to be read, `keep` is given their episode table."""
    whole_number("the number of rows", series.rows, least=0)
    return cache.read(
        key, lambda draft: _Builder(series, draft).write(keep), lambda entry: _read(series, entry)
    )


def row_index_of(series: Series) -> RowIndex:
    """Just the index, from a pass that keeps no values."""
    linker = _Linker(series)
    for chain in linker.linked(series.outline()):
        collections.deque(chain, maxlen=0)
    return linker.ring.index


class _Linker:
    """Fills a ring that has only the fields that the episode rule reads."""

    def __init__(self, series: Series) -> None:
        self._layout = Layout({"nothing": Spec((0,), np.dtype(np.uint8))})
        self._has_episodes = bool(step_fields.step_type_fields(series.layout))
        if self._has_episodes:
            self._layout = series.layout.only(*step_fields.NAMES, "discount")
        capacity = max(series.rows, 1)
        index = RowIndex(capacity, episode_ids.first_id())
        self.ring = Ring(index, Columns(self._layout, capacity))

    def linked(self, streams: list[Chain]) -> list[Chain]:
        """The same chains, which add their rows as they are read."""
        first_lane = self.ring.index.first_lane("files", len(streams))
        return [self._linked(chain, lane) for lane, chain in enumerate(streams, first_lane)]

    def _linked(self, chain: Chain, lane: int) -> Chain:
        for block in chain:
            leaves = [self._layout.specs[0].zeros((block.size,))]
            if self._has_episodes:
                leaves = [block.leaves[block.layout.names.index(n)] for n in self._layout.names]
            self.ring.append(leaves, block.row_info, lane)
            yield block


def _read(series: Series, entry: cache.Entry) -> Ring:
    summary = entry.summary
    index = RowIndex(max(series.rows, 1), episode_ids.first_id())
    index.set_state(summary["index"], None)
    entry.fill(index.entries[: len(index)], summary["entries"])
    entry.fill(index.links[: len(index)], summary["links"])
    places = entry.fill(np.empty(summary["page_count"], PLACE), summary["pages"])
    return Ring(index, PagedColumns(series, entry, places))


class _Builder:
    def __init__(self, series: Series, draft: cache.Draft) -> None:
        self._series, self._draft, self._format = series, draft, PageFormat(series)
        self._pages = [np.zeros(0, PLACE)]
        self._unwritten = b""  # The start of the next page.

    def write(self, keep: Callable[[EpisodeTable], None]) -> dict[str, Any]:
        series, draft, linker = self._series, self._draft, _Linker(self._series)
        streams, index = linker.linked(series.encoded_chains(whole_streams=True)), linker.ring.index
        with cache.progress("Indexing", series.rows, "rows") as advance:
            table = series.episodes_in(self._paged(chain, advance) for chain in streams)
        if index.oldest or (series.rows and not len(index)):
            raise ValueError("the files have changed since they were opened. Open them again.")
        keep(table)
        self._add_pages(bytes(-len(self._unwritten) % self._format.page_bytes))
        pages = np.concatenate(self._pages)
        return {
            "index": index.state(),
            "entries": draft.add_array(index.entries[: len(index)]),
            "links": draft.add_array(index.links[: len(index)]),
            "pages": draft.add_array(pages),
            "page_count": len(pages),
        }

    def _paged(self, chain: Chain, advance: Callable[[int], object]) -> Chain:
        for block in chain:
            self._add_pages(self._rows(block).tobytes())
            advance(block.size)
            yield block

    def _rows(self, block: Block) -> Array:
        rows = np.empty((block.size, self._format.row_bytes), np.uint8)
        for field, leaf in enumerate(block.leaves):
            if field in self._series.containers:
                leaf = _places_of(leaf)
            elif leaf.dtype.hasobject:
                strings = leaf.ravel().tolist()
                numbers = {string: number for number, string in enumerate(set(strings))}
                leaf = self._draft.add(list(numbers))[list(map(numbers.__getitem__, strings))]
            flat = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
            rows[:, self._format.spans[field]] = flat.reshape(block.size, -1)
        return rows

    def _add_pages(self, rows: bytes) -> None:
        rows, size = self._unwritten + rows, self._format.page_bytes
        pages = [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]
        self._unwritten = rows[len(pages) * size :]
        if pages:
            self._pages.append(self._draft.add(pages))


def _places_of(values: Array) -> Array:
    """The checksum of each value is taken from bytes that the file's own has just covered."""
    places = np.zeros(len(values), PLACE)
    places["container"], places["offset"] = values["container"], values["offset"]
    held = values["bytes"].tolist()
    if held[0] is not None:
        places["length"], places["checksum"] = (
            list(map(len, held)),
            list(map(ranges.checksum, held)),
        )
    return places
