"""How files are drawn from: loaded into memory, through an index, or else streamed."""

from collections.abc import Hashable, Mapping

from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.formats.series import Series
from trajectory_tools.sources import loading
from trajectory_tools.sources.file_series import FileSeries
from trajectory_tools.sources.mapped_files import UncachedSeries
from trajectory_tools.store import encoded
from trajectory_tools.store.store import Store

OnDisk = FileSeries | UncachedSeries
ROW_OVERHEAD = 64  # The row index, and the ids of the items waiting.
_MOST_DECODED_AT_FIRST = 256 << 20  # About a second's worth of JPEG images.


def bytes_in_memory(series: Series) -> int:
    return series.rows * (series.layout.row_bytes + ROW_OVERHEAD) + series.most_text_bytes()


def stores(found: Mapping[Hashable, OnDisk], budget: float) -> dict[Hashable, Store] | None:
    """Stores of all the rows, whose values take no more than `budget`. None if they must stream.

    The rows get the same ids whether they are loaded or indexed, and so a seed the same batches.
    """
    fits = sum(map(bytes_in_memory, found.values())) <= budget
    is_quick = sum(map(_slow_bytes, found.values())) <= _MOST_DECODED_AT_FIRST
    if not (fits and is_quick) and all(map(_can_be_indexed, found.values())):
        return {agent: _indexed(agent, series) for agent, series in found.items()}
    if not fits:
        return None
    buffers = AgentBuffers(loading.rows_needed(found), seed=None)
    loading.fill(buffers, found)
    return buffers.stores()


def _can_be_indexed(series: Series) -> bool:
    """Frames that have no place in their files would all be copied to the cache, decoded."""
    layout = series.layout
    copied = [field for field in layout.under("observation") if field not in series.containers]
    return series.can_seek() and not any(encoded.is_large(layout.specs[i]) for i in copied)


def _slow_bytes(series: Series) -> int:
    return series.rows * sum(
        series.layout.specs[field].nbytes
        for field, containers in series.containers.items()
        if any(container.is_slow_to_load for container in containers)
    )


def _indexed(agent: Hashable, series: OnDisk) -> Store:
    ring = series.indexed()
    store = Store(ring.index.capacity, seed=None, agent=agent)
    store.adopt(ring)
    return store
