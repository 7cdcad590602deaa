"""The batches of `single_pass` as NumPy, for tests that are about the items and not about tf.data.

Building a tf.data pipeline takes far longer than reading a small source. So one agent's plain
numbers are taken from the cursor that tf.data would call, and checked as it would check them.
Several agents, text and rarer dtypes go through tf.data.
"""

from unittest import mock

import optree
import tensorflow as tf

from trajectory_tools import datasets
from trajectory_tools.bridge import callbacks, pipeline, sized
from trajectory_tools.views.feeds import Feed

PLAIN = {"bool", "uint8", "int32", "int64", "float32", "float64"}


def batches(source, view, batch_size, tf_data=False, **options):
    if tf_data or options.get("aligned"):
        return list(datasets.single_pass(source, view, batch_size, **options).as_numpy_iterator())
    with mock.patch.object(pipeline, "dataset") as asked:
        datasets.single_pass(source, view, batch_size, **options)
    feed, *arguments = asked.call_args.args
    if isinstance(feed, Feed) and all(map(_is_plain, optree.tree_leaves(feed.empty))):
        return _from_the_cursor(feed, *arguments)
    return list(pipeline.dataset(feed, *arguments).as_numpy_iterator())


def _is_plain(leaf):
    return leaf.dtype.name in PLAIN and all(leaf.shape[2:]) and leaf.dtype.isnative


def _from_the_cursor(feed, *arguments):
    with (
        mock.patch.object(callbacks, "dataset") as bridged,
        mock.patch.object(sized, "finished") as finished,
    ):
        pipeline.dataset(feed, *arguments)
    (open_at, signature, _), (_, length) = bridged.call_args.args, finished.call_args.args
    empties, structure = optree.tree_flatten(feed.empty)
    cursor, found = open_at([]), []
    while True:
        arrays, _ = cursor.advance()
        for array, spec in zip(arrays, signature, strict=True):
            assert spec.is_compatible_with(tf.TensorSpec(array.shape, array.dtype))
        alive, *leaves = arrays
        if not len(alive):
            break
        is_one_batch = leaves[0].ndim == empties[0].ndim
        found += map(structure.unflatten, [leaves] if is_one_batch else zip(*leaves))
    assert callable(length) or len(found) == length
    return found
