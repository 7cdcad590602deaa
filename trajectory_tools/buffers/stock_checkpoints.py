"""Reads the rows in a checkpoint of TF-Agents' `TFUniformReplayBuffer`.

Its tables have a stretch of equal length for each environment, in which step n is at n modulo that
length. The number of stretches is not saved, but the highest id is in each once.
"""

import numpy as np

from trajectory_tools.bridge.internals import ReadVariable
from trajectory_tools.schema.rows import unnumbered
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.store import Store


def is_stock_buffer(read: ReadVariable) -> bool:
    return read("_last_id") is not None and read("_id_table", "_storage") is not None


def restore(read: ReadVariable, store: Store) -> None:
    """Replaces the store's rows, once all have been read. Its spec says which fields there are."""
    layout = store.known_ring().layout
    tables = [read("_data_table", "_storage", *map(str, path)) for path in layout.paths]
    try:
        if missing := [name for name, table in zip(layout.names, tables) if table is None]:
            raise ValueError(f"it has no field {missing[0]!r}")
        leaves = layout.flatten(layout.unflatten(tables))
        rows, lanes = _written(read("_id_table", "_storage"), int(read("_last_id")), layout, leaves)
        if rows.size > store.capacity:
            raise ValueError(f"it has {rows.size:,} rows, and the capacity is {store.capacity:,}")
        ring = store.new_ring(layout)
        row_info = unnumbered(np.arange(rows.size) % lanes)
        ring.append(
            [leaf[rows] for leaf in leaves], row_info, ring.index.first_lane("stock", lanes)
        )
    except ValueError as error:
        store.refuse(f"the checkpoint of TF-Agents' buffer does not fit this one: {error}")
    with store.lock:
        store.adopt(ring)


def _written(ids: Array, newest: int, layout: Layout, leaves: list[Array]) -> tuple[Array, int]:
    """The rows that hold steps, oldest first, and the number of environments."""
    if (highest := max(newest, ids.max())) > 0:  # Rows from before a `clear` keep their ids.
        lanes = int((ids == highest).sum())
    else:  # The id 0 is also that of unwritten rows. No written row has two step types of 0.
        step_types = layout.under("step_type") + layout.under("next_step_type")
        lanes = max(int(np.any([leaves[field] for field in step_types], axis=0).sum()), 1)
    if not lanes or len(ids) % lanes:
        raise ValueError("its ids are damaged")
    length = len(ids) // lanes
    steps = np.arange(max(newest + 1 - length, 0), newest + 1)
    return (steps[:, None] % length + length * np.arange(lanes)).ravel(), lanes
