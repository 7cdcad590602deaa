"""`ReplayBuffer`: one agent's experience, behind TF-Agents' interface and ours."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, overload

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from trajectory_tools.bridge import in_graph, pipeline
from trajectory_tools.bridge.internals import ReadVariable
from trajectory_tools.bridge.tensors import tensor_specs
from trajectory_tools.buffers import gathering, preprocessing, stock_checkpoints
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Layout, Nest, SpecNest, as_array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import MOST_VIEWS, Store
from trajectory_tools.views import feeds
from trajectory_tools.views.reader import Info, Reader
from trajectory_tools.views.rollouts import Rollouts
from trajectory_tools.views.steps import Steps
from trajectory_tools.views.view import AnyView, Items, View


class ReplayBuffer(Saveable):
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

    # What programs read of TF-Agents' buffers.
    device = "cpu:*"
    scope = "ReplayBuffer"
    stateful_dataset = True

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

    def num_frames(self) -> tf.Tensor:
        """The number of rows as a tensor; `len(buffer)` gives an int."""
        return in_graph.read(lambda: np.int64(len(self)), np.int64(0), free_axes=0)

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

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Callable[[Trajectory], Trajectory | Nest] | bool | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """TF-Agents' dataset of `(items, info)`, over the `Steps(num_steps)` view.

        `sequence_preprocess_fn` gets all that is held of an episode, as tensors `[T, ...]`, and
        returns as many rows. The windows are cut from those. A bool in its place is
        `single_deterministic_pass`, as in `TFUniformReplayBuffer`. `num_parallel_calls` is accepted
        for TF-Agents' sake; batches are drawn in order.
        """
        function = sequence_preprocess_fn
        if isinstance(function, bool):
            function, single_deterministic_pass = None, function or single_deterministic_pass
        if function is not None and not callable(function):
            raise TypeError(
                "the fourth argument is sequence_preprocess_fn: expected a function or None, "
                f"found {function!r}. Pass single_deterministic_pass by its name."
            )
        reader_type = Reader if function is None else preprocessing.EpisodeReader
        reader = reader_type(self.store, Steps(num_steps))
        if single_deterministic_pass:
            feed = feeds.each_once(reader, shuffle=False)
        else:
            feed = feeds.endless(reader, is_seeded=False)
        if function is None:
            return pipeline.dataset(feed, sample_batch_size)
        return preprocessing.dataset(feed, sample_batch_size, function)

    @overload
    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: Literal[True] = True,
    ) -> tuple[Trajectory, Info]: ...

    @overload
    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> tuple[Trajectory | tuple[Trajectory, ...], Info]: ...

    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> tuple[Trajectory | tuple[Trajectory, ...], Info]:
        """One batch of `as_dataset`, as tensors.

        Unless `time_stacked`, the items, `info.ids` and `info.mask` are tuples of `num_steps`.
        """
        view = Steps(num_steps)
        reader = Reader(self.store, view)
        size = 1 if sample_batch_size is None else whole_number("batch_size", sample_batch_size)

        def shaped(leaf: tf.Tensor) -> tf.Tensor:
            if sample_batch_size is None:
                return leaf[0]
            return tf.ensure_shape(leaf, (size, *leaf.shape[1:]))

        batch = in_graph.read(lambda: reader.draw(size), reader.fetch(feeds.NO_IDS, 0), free_axes=1)
        items, info = batch
        if not time_stacked and view.length is not None:
            items, ids, mask = (_by_step(nest) for nest in (items, info.ids, info.mask))
            info = info._replace(ids=ids, mask=mask)
        items, info = tf.nest.map_structure(shaped, (items, info))
        return items, info

    def gather_all(self) -> Trajectory:
        """The rows as tensors `[lines, T, ...]` with no padding, for an on-policy agent's `train`.

        Streams that are equally long and uncut are a line each, oldest row first. Otherwise the
        episodes are laid end to end, and each unfinished one ends a line. If several such lines
        cannot be made equally long, they lose boundary rows and then, with a warning, their front.
        """
        example, _ = Reader(self.store, Rollouts(1)).fetch(feeds.NO_IDS, 0)
        rows: Trajectory = in_graph.read(
            lambda: gathering.gather_all(self.store), example, free_axes=2
        )
        return rows

    def stores(self) -> dict[Hashable, Store]:
        return {LONE_AGENT if self.store.agent is None else self.store.agent: self.store}

    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        if len(agents) != 1:
            raise ValueError(f"expected one buffer, found {agents}. Restore into AgentBuffers.")
        return [self.store]

    def _restore_other_object(self, read: ReadVariable) -> None:
        if self.store.ring is not None and stock_checkpoints.is_stock_buffer(read):
            stock_checkpoints.restore(read, self.store)
        else:
            super()._restore_other_object(read)

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} of {self.capacity:,} rows>"


def _by_step(nest: Any) -> tuple[Any, ...]:
    """A nest of `[B, T, ...]` as T nests of `[B, ...]`."""
    columns = [tf.unstack(leaf, axis=1) for leaf in tf.nest.flatten(nest)]
    return tuple(tf.nest.pack_sequence_as(nest, leaves) for leaves in zip(*columns))
