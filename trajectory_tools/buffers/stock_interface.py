"""The calls with which programs read and restore TF-Agents' own buffers."""

from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import in_graph, pipeline
from trajectory_tools.bridge.internals import ReadVariable
from trajectory_tools.buffers import gathering, preprocessing, stock_checkpoints
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.specs import Nest
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.store import Store
from trajectory_tools.views import feeds
from trajectory_tools.views.reader import Info, Reader
from trajectory_tools.views.rollouts import Rollouts
from trajectory_tools.views.steps import Steps


class StockInterface(Saveable):
    store: Store

    # What programs read of TF-Agents' buffers.
    device = "cpu:*"
    scope = "ReplayBuffer"
    stateful_dataset = True

    def num_frames(self) -> tf.Tensor:
        """Returns the number of rows as a tensor. `len(buffer)` gives an int."""
        return in_graph.read(lambda: np.int64(len(self.store)), np.int64(0), free_axes=0)

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Callable[[Trajectory], Trajectory | Nest] | bool | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Makes a dataset over the `Steps` view, with the arguments of TF-Agents' buffers.

        Args:
            sample_batch_size: The number of items in a batch. With None there is no batch axis.
            num_steps: The number of rows in an item. With None there is no time axis.
            num_parallel_calls: Accepted for TF-Agents' sake, and ignored.
            sequence_preprocess_fn: Gets all that is held of an episode, as tensors `[T, ...]`, and
                returns as many rows. The items are cut from those. A bool in its place is
                `single_deterministic_pass`, as in `TFUniformReplayBuffer`.
            single_deterministic_pass: Gives each item once, in order, in place of endless random
                ones.

        Returns:
            A dataset of `(items, info)`, which also draws from rows that are added later.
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
        """Draws one random batch of the `Steps` view, as TF-Agents' buffers do.

        Args:
            sample_batch_size, num_steps: As for `as_dataset`.
            time_stacked: If false, the items, `info.ids` and `info.mask` are tuples with an entry
                for each of the `num_steps`, and have no time axis.

        Returns:
            `(items, info)` as tensors.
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
        """Returns the rows as tensors `[lines, T, ...]`, for an on-policy agent's `train`.

        Nothing is padded. Streams that are equally long and uncut are a line each, oldest row
        first. Otherwise the episodes are laid end to end, and each unfinished one ends a line. If
        several such lines cannot be made equally long, they lose boundary rows and then, with a
        warning, their front.
        """
        example, _ = Reader(self.store, Rollouts(1)).fetch(feeds.NO_IDS, 0)
        rows: Trajectory = in_graph.read(
            lambda: gathering.gather_all(self.store), example, free_axes=2
        )
        return rows

    def _restore_other_object(self, read: ReadVariable) -> None:
        if self.store.ring is not None and stock_checkpoints.is_stock_buffer(read):
            stock_checkpoints.restore(read, self.store)
        else:
            super()._restore_other_object(read)


def _by_step(nest: Any) -> tuple[Any, ...]:
    """A nest of `[B, T, ...]` as T nests of `[B, ...]`."""
    columns = [tf.unstack(leaf, axis=1) for leaf in tf.nest.flatten(nest)]
    return tuple(tf.nest.pack_sequence_as(nest, leaves) for leaves in zip(*columns))
