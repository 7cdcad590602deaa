"""`ReplayBuffer`: one agent's experience, behind TF-Agents' interface and ours."""

import os
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import in_graph, pipeline
from trajectory_tools.bridge.tensors import tensor_specs
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.schema import display
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT
from trajectory_tools.schema.specs import Layout, as_array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.gather import Plan
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import Store
from trajectory_tools.views import feeds
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import Rollouts, Steps, View


class ReplayBuffer(Saveable):
    """Holds the newest `capacity` rows of one agent, over all its environments.

    Args:
        data_spec: The spec of one row. Without it, the first rows set it.
        capacity: Rows, boundary rows included. Memory is committed as they come.
        seed: For `sample`, and for datasets that have no seed of their own.
        priorities: A `Prioritized`, for proportional prioritised replay.
        directory: Keeps the rows in a memory-mapped scratch file there, not in RAM.
        agent: A name for error messages and exports.
    """

    def __init__(
        self,
        data_spec: Any = None,
        capacity: float = 100_000,
        seed: int | None = 0,
        *,
        priorities: Prioritized | None = None,
        directory: str | os.PathLike[str] | None = None,
        agent: Hashable = None,
    ) -> None:
        if isinstance(data_spec, int | float):
            raise TypeError(f"the first argument is the spec; did you mean capacity={data_spec}?")
        whole = isinstance(capacity, float) and capacity.is_integer()  # As in 1e6.
        whole_number("capacity", int(capacity) if whole else capacity)
        self.store = Store(int(capacity), seed, priorities, directory, agent)
        if data_spec is not None:
            self.store.declare(Layout(data_spec))

    @property
    def data_spec(self) -> Any:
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

    def num_frames(self) -> Any:
        """The number of rows as a tensor; `len(buffer)` gives an int."""
        return in_graph.read(lambda: np.int64(len(self)), np.int64(0), 0)

    def add_batch(self, rows: Any) -> None:
        """Adds `[lanes, ...]`: the next row of each environment. Works inside `tf.function`."""
        if tf.executing_eagerly():
            return self.store.add_batch(rows)
        return in_graph.write(self.store, self.store.add_batch, rows)

    def add_row(self, row: Any) -> None:
        """Adds one row with no leading axis, as `PyDriver` gives for an unbatched environment."""
        self.store.add_batch(map_leaves(lambda leaf: as_array(leaf)[None], row))

    def add_episode(self, rows: Any) -> None:
        """Adds `[T, ...]`: one whole episode. Works inside `tf.function`."""
        if tf.executing_eagerly():
            return self.store.add_episode(rows)
        return in_graph.write(self.store, self.store.add_episode, rows)

    def clear(self) -> None:
        """Forgets every row. Open datasets carry on with the rows that come next."""
        if tf.executing_eagerly():
            self.store.clear()
        else:
            tf.numpy_function(self.store.clear, [], [])

    def sample(self, view: View, batch_size: int) -> Batch:
        """Draws `(items, info)` as NumPy arrays."""
        readers = self.store.readers
        reader: Reader | None = readers.get((view, batch_size))
        if reader is None:
            whole_number("batch_size", batch_size)
            if len(readers) > 64:
                readers.clear()
            reader = readers[view, batch_size] = Reader(self.store, view)
        return reader.draw(batch_size)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Sets one priority for each item of `info.ids`. Overwritten items are ignored."""
        return in_graph.update_priorities(self.store, ids, priorities)

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
    ) -> Any:
        """TF-Agents' dataset of `(items, info)`, over the `Steps(num_steps)` view.

        `num_parallel_calls` is accepted for its sake; batches are drawn in order.
        """
        reader = Reader(self.store, Steps(num_steps))
        if single_deterministic_pass:
            return pipeline.dataset(feeds.each_once(reader, False, 0), sample_batch_size, False)
        return pipeline.dataset(feeds.endless(reader, None), sample_batch_size, True)

    def get_next(self, sample_batch_size: int | None = None, num_steps: int | None = None) -> Any:
        """One batch of `as_dataset`, as tensors."""
        reader = Reader(self.store, Steps(num_steps))
        size = sample_batch_size or 1
        batch = in_graph.read(lambda: reader.draw(size), reader.fetch(feeds.NO_IDS, 0), 1)
        if sample_batch_size is None:
            return tf.nest.map_structure(lambda leaf: leaf[0], batch)
        return tf.nest.map_structure(lambda x: tf.ensure_shape(x, (size, *x.shape[1:])), batch)

    def gather_all(self) -> Any:
        """Every row as tensors `[streams, T, ...]`, oldest first.

        Shorter streams are padded in front with boundary rows of reward 0 and discount 0, which
        PPO and REINFORCE give no weight.
        """
        example = Reader(self.store, Rollouts(1)).fetch(feeds.NO_IDS, 0)[0]
        return in_graph.read(self._gather_all, example, 2)

    def _gather_all(self) -> Any:
        with self.store.lock:
            ring = self.store.known_ring()
            if not len(ring):
                self.store.refuse("the buffer is empty. Collect first.")
            ids = ring.in_stream_order(np.arange(ring.oldest, ring.written))
            lengths = np.unique(ring.books(ids)["lane"], return_counts=True)[1]
            width = int(lengths.max())
            real = np.arange(width) >= width - lengths[:, None]
            grid = np.repeat(~ids[np.cumsum(lengths) - lengths, None], width, axis=1)
            grid[real] = ids
            rows = Plan(ring, Rollouts(width).picks(ring.layout, width), len(grid)).run(ring, grid)
        if isinstance(rows, Trajectory):
            rows.step_type[~real], rows.next_step_type[~real] = LAST, FIRST
        return rows

    def stores(self) -> dict[Hashable, Store]:
        return {LONE_AGENT if self.store.agent is None else self.store.agent: self.store}

    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        if len(agents) != 1:
            raise ValueError(f"expected one buffer, found {agents}. Restore into AgentBuffers.")
        return [self.store]

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} of {self.capacity:,} rows>"

    def _repr_html_(self) -> str:
        return display.stores_table(self.stores())
