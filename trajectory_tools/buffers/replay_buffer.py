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

    It also has the methods of TF-Agents' `TFUniformReplayBuffer`, and goes in a
    `tf.train.Checkpoint`. `len(buffer)` is its number of rows. One thread may add rows while others
    sample.

    Args:
        data_spec: The spec of one row, such as `agent.collect_data_spec`. Without it, the first
            rows set it.
        capacity: The most rows to hold, boundary rows included. Memory is committed as they come.
        seed: For `sample`, and for datasets that have no seed of their own. Without it, each buffer
            draws differently.
        priorities: A `Prioritized`, for prioritised replay.
        directory: Keeps the rows in a memory-mapped scratch file in this folder, and not in RAM.
        compress: Keeps fields of 1 KiB a row or more, such as frames, losslessly compressed.
        agent: A name for error messages and exports.

    Attributes:
        device, scope, stateful_dataset: Constants, for programs that read them from TF-Agents'
            buffers.

    Example:
        >>> buffer = tt.ReplayBuffer(capacity=10_000)
        >>> result = collectors.MultiAgentDriver("CartPole-v1", None, {"agent": buffer}).run(100)
        >>> items, info = buffer.sample(tt.Transitions(), batch_size=32)
        >>> items.time_step.observation.shape
        (32, 4)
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
        """The most rows that the buffer holds."""
        return self.store.capacity

    @property
    def priorities(self) -> Prioritized | None:
        """The `Prioritized` settings, whose `beta` may be assigned to, or None."""
        return self.store.settings

    def __len__(self) -> int:
        return len(self.store)

    def __bool__(self) -> bool:
        return True

    def add_batch(
        self, items: Trajectory | Nest | None = None, *, rows: Trajectory | Nest | None = None
    ) -> None:
        """Adds the next row of each environment. It works inside `tf.function`.

        Pass this method to a TF-Agents driver as an observer.

        Args:
            items: A `Trajectory [environments, ...]`, or another nest of such arrays. Each
                environment keeps its place in the batch from call to call.
            rows: Another name for `items`. Give one of the two.

        Raises:
            ValueError: A field does not fit `data_spec`, or a step type is illegal. Nothing is
                written.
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
        """Adds the next row of a single environment, as `PyDriver` gives for an unbatched one.

        Args:
            row: A `Trajectory`, or another nest of arrays, with no batch axis.
        """
        self.store.add_batch(map_leaves(lambda leaf: as_array(leaf)[None], row))

    def add_episode(
        self, rows: Trajectory | Nest, *, metadata: Mapping[str, Nest] | None = None
    ) -> None:
        """Adds one whole episode. It works inside `tf.function`.

        Args:
            rows: A `Trajectory [T, ...]`, or another nest of such arrays.
            metadata: Numbers, strings and arrays about the episode, which `tt.episode_table` shows.

        Raises:
            ValueError: A field does not fit `data_spec`, or the step types contradict each other.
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
        """Draws one random batch, with replacement. For tf.data, see `datasets.sample`.

        Args:
            view: What an item is, such as `tt.Transitions()`.
            batch_size: The number of items.

        Returns:
            `(items, info)` as NumPy arrays. `info` is an `Info`, or a `FutureInfo` if the view has
            `goal=` or `returns=`.

        Raises:
            ValueError: The buffer holds no complete item of this view yet.
        """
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
        """Sets the priorities of items that were drawn. It works inside `tf.function`.

        Args:
            ids: A batch's `info.ids`, as they came. Those of overwritten rows are ignored.
            priorities: One number for each item, such as its absolute TD error. An item of priority
                0 is never drawn.
            view: The view that drew the items. It is needed only if an error asks for it.

        Raises:
            ValueError: The buffer was made without `priorities=`, or a priority is negative,
                infinite or NaN.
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
