"""`ReplayBuffer`: one agent's experience, behind TF-Agents' interface and ours."""

import os
from collections.abc import Hashable, Mapping

import tensorflow as tf
from numpy.typing import ArrayLike

from trajectory_tools.bridge import in_graph
from trajectory_tools.bridge.tensors import tensor_specs
from trajectory_tools.buffers.stock_interface import StockInterface
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Layout, Nest, SpecNest, as_array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import MOST_VIEWS, Store
from trajectory_tools.views.reader import Info, Reader
from trajectory_tools.views.view import AnyView, Items, View


class ReplayBuffer(StockInterface):
    """Holds the newest `capacity` rows of one agent, over all its environments.

    Args:
        data_spec: The spec of one row. Without it, the first rows set it.
        capacity: Rows, boundary rows included. Memory is committed as they come.
        seed: For `sample`, and for datasets that have no seed of their own. Without it, the
            buffer takes fresh entropy.
        priorities: A `Prioritized`, for proportional prioritised replay.
        directory: Keeps the rows in a memory-mapped scratch file there, not in RAM.
        compress: Keeps fields of 1 KiB or more, such as frames, losslessly compressed.
        agent: A name for error messages and exports.
    """

    def __init__(
        self,
        data_spec: SpecNest | None = None,
        capacity: float = 100_000,
        seed: int | None = None,
        *,
        priorities: Prioritized | None = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
        agent: Hashable = None,
    ) -> None:
        if isinstance(data_spec, int | float):
            raise TypeError(f"the first argument is the spec; did you mean capacity={data_spec}?")
        rows = whole_number("capacity", capacity)
        self.store = Store(rows, seed, priorities, directory, agent, compress)
        if data_spec is not None:
            self.store.declare(Layout(data_spec))

    @property
    def data_spec(self) -> Trajectory | SpecNest | None:
        """The tensor specs of one row, or None before they are known."""
        return None if self.store.ring is None else tensor_specs(self.store.ring.layout.spec)

    @property
    def capacity(self) -> int:
        return self.store.capacity

    @property
    def priorities(self) -> Prioritized | None:
        """The settings, whose `beta` may be assigned to."""
        return self.store.settings

    def __len__(self) -> int:
        return len(self.store)

    def __bool__(self) -> bool:
        return True

    def add_batch(
        self, items: Trajectory | Nest | None = None, *, rows: Trajectory | Nest | None = None
    ) -> None:
        """Adds `[lanes, ...]`: the next row of each environment. Works inside `tf.function`.

        `items` is TF-Agents' name for them, and `rows` is ours.
        """
        if (items is None) == (rows is None):
            raise TypeError("add_batch takes one batch of rows, as in add_batch(trajectory)")
        if rows is None:
            rows = items
        if tf.executing_eagerly():
            self.store.add_batch(rows)
        else:
            in_graph.write(self.store, self.store.add_batch, rows)

    def add_row(self, row: Trajectory | Nest) -> None:
        """Adds one row with no leading axis, as `PyDriver` gives for an unbatched environment."""
        self.store.add_batch(map_leaves(lambda leaf: as_array(leaf)[None], row))

    def add_episode(
        self, rows: Trajectory | Nest, *, metadata: Mapping[str, Nest] | None = None
    ) -> None:
        """Adds `[T, ...]`: one whole episode. Works inside `tf.function`.

        `metadata` has numbers, strings and arrays about the episode, for `tt.episode_table`.
        """
        store = self.store
        if tf.executing_eagerly():
            store.add_block(store.episode_block(rows, metadata))
        else:
            in_graph.write_episode(store, store.add_block, rows, metadata)

    def clear(self) -> None:
        """Forgets every row. Open datasets carry on with the rows that come next."""
        if tf.executing_eagerly():
            self.store.clear()
        else:
            tf.numpy_function(self.store.clear, [], [])

    def sample(self, view: View[Items], batch_size: int) -> tuple[Items, Info]:
        """Draws `(items, info)` as NumPy arrays."""
        readers = self.store.readers
        reader: Reader | None = readers.get((view, batch_size))
        if reader is None:
            whole_number("batch_size", batch_size)
            if len(readers) >= MOST_VIEWS:
                readers.clear()
            reader = readers[view, batch_size] = Reader(self.store, view)
        return reader.draw(int(batch_size))

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, view: AnyView | None = None
    ) -> None:
        """Sets one priority for each item of `info.ids`. Overwritten items are ignored.

        `view` is the one that drew them. It is needed only if an error asks for it.
        """
        in_graph.update_priorities(self.store, ids, priorities, view)

    def stores(self) -> dict[Hashable, Store]:
        return {LONE_AGENT if self.store.agent is None else self.store.agent: self.store}

    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        if len(agents) != 1:
            raise ValueError(f"expected one buffer, found {agents}. Restore into AgentBuffers.")
        return [self.store]

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} of {self.capacity:,} rows>"
