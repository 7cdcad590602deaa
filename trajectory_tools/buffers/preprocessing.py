"""`as_dataset` with a `sequence_preprocess_fn`, which sees an episode before windows are cut.

Windows are drawn as they always are. With each batch come the episodes that its windows lie in. The
function is applied to each of those in tf.data, and the windows are taken from its results.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf

from trajectory_tools.bridge import pipeline, sized
from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.buffers.gathering import rows_at
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import grids
from trajectory_tools.store.index import AFTER, BEFORE
from trajectory_tools.store.native import kernel
from trajectory_tools.views.feeds import Feed
from trajectory_tools.views.reader import Batch, Reader

_OTHER_LENGTH = "sequence_preprocess_fn must return as many rows as it is given, in every field"


class _Drawn(NamedTuple):
    """A batch of B windows. As in any feed, every array has B entries."""

    places: Array  # Where each row of the windows is among the episodes' rows.
    stops: Array  # Where each episode ends among them; 0 after the last episode.
    rows: Any  # The episodes end to end, filled up and folded into B lines.
    step_types: dict[str, Any]  # The windows' own step types, which their padding keeps.


class EpisodeReader(Reader):
    """Gives `_Drawn` in place of the items."""

    def read(
        self, anchors: Array, probabilities: Array, weights: Array, random: Array | None = None
    ) -> Batch:
        windows, info = super().read(anchors, probabilities, weights, random)
        index, count = self.store.known_ring().index, len(anchors)
        ids, stops = _episodes_of(anchors, index.links, index.oldest)
        order = np.argsort(ids)
        places = order[np.searchsorted(ids, grids.rows_of(info.ids), sorter=order)]
        width = -(-len(ids) // max(count, 1))
        rows = optree.tree_map(
            lambda leaf: leaf.reshape(count, width, *leaf.shape[1:]),
            rows_at(self.store, np.resize(ids, count * width)),
        )
        step_types = {}
        if isinstance(windows, Trajectory):
            step_types = {"step_type": windows.step_type, "next_step_type": windows.next_step_type}
        return _Drawn(places, stops, rows, step_types), info


@kernel
def _episodes_of(anchors: Array, links: Array, oldest: int) -> tuple[Array, Array]:
    """The ids of all that is held of the anchors' episodes, each once, and where each one stops."""
    capacity, starts = len(links), anchors.copy()
    for i in range(len(starts)):
        while 0 < links[starts[i] % capacity, BEFORE] <= starts[i] - oldest:
            starts[i] -= links[starts[i] % capacity, BEFORE]
    ids, stops = [], np.zeros(len(anchors), np.int64)
    for number, row in enumerate(np.unique(starts)):
        ids.append(row)
        while links[row % capacity, AFTER] > 0:
            row += links[row % capacity, AFTER]
            ids.append(row)
        stops[number] = len(ids)
    return np.array(ids, np.int64), stops


def dataset(feed: Feed, batch_size: int | None, function: Callable[[Any], Any]) -> tf.data.Dataset:
    """The `(items, info)` of a feed over an `EpisodeReader`."""
    is_endless, size = feed.count is None, 1 if batch_size is None else batch_size
    drawn_batches = pipeline.dataset(dataclasses.replace(feed, is_ragged=True), size)

    def with_shape(leaf: tf.Tensor, example: Array) -> tf.Tensor:
        return tf.ensure_shape(leaf, (leaf.shape[0], *example.shape[1:]))

    def windows(drawn: _Drawn, info: Any) -> tf.data.Dataset:
        example, example_info = feed.empty
        places, step_types, info = tf.nest.map_structure(
            with_shape,
            (drawn.places, drawn.step_types, info),
            (example.places, example.step_types, example_info),
        )

        def cut(rows: Any) -> Any:
            items = tf.nest.map_structure(lambda leaf: tf.gather(leaf, places), rows)
            return _with_padding(items, step_types, info.mask), info

        return _processed(drawn, function).map(plain(lambda whole: cut(whole["rows"])))

    batches = drawn_batches.flat_map(plain(windows))
    return sized.finished(
        batches.unbatch() if batch_size is None else batches,
        int(tf.data.INFINITE_CARDINALITY) if is_endless else lambda: len(drawn_batches),
        is_live=True,
    )


def _processed(drawn: _Drawn, function: Callable[[Any], Any]) -> tf.data.Dataset:
    """One element, whose "rows" are the function's results end to end."""
    rows = tf.nest.map_structure(_unfolded, drawn.rows)
    stops = drawn.stops[drawn.stops > 0]
    starts = tf.pad(stops[:-1], [[1, 0]])

    def process(start: tf.Tensor, stop: tf.Tensor) -> Any:
        result = function(tf.nest.map_structure(lambda leaf: leaf[start:stop], rows))
        checks = [
            tf.debugging.assert_equal(tf.shape(leaf, tf.int64)[0], stop - start, _OTHER_LENGTH)
            for leaf in tf.nest.flatten(result)
        ]
        with tf.control_dependencies(checks):
            return {"rows": tf.nest.map_structure(tf.identity, result)}

    return tf.data.Dataset.from_tensor_slices((starts, stops)).map(process).rebatch(stops[-1])


def _unfolded(leaf: tf.Tensor) -> tf.Tensor:
    return tf.reshape(leaf, (tf.shape(leaf)[0] * tf.shape(leaf)[1], *leaf.shape[2:]))


def _with_padding(items: Any, step_types: dict[str, Any], mask: tf.Tensor) -> Any:
    """Padding repeats a processed row, with the view's step types and no reward or discount."""
    if not step_types or not isinstance(items, Trajectory):
        return items

    def padded(leaf: tf.Tensor, padding: Any = None) -> tf.Tensor:
        is_real = mask[(..., *[None] * (leaf.shape.rank - mask.shape.rank))]
        return tf.where(is_real, leaf, tf.zeros_like(leaf) if padding is None else padding)

    return items._replace(
        step_type=padded(items.step_type, step_types["step_type"]),
        next_step_type=padded(items.next_step_type, step_types["next_step_type"]),
        reward=tf.nest.map_structure(padded, items.reward),
        discount=tf.nest.map_structure(padded, items.discount),
    )
