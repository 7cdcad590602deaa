"""The ways in which a learner reads a tf.data iterator, the same for every contestant."""

from collections.abc import Callable

import tensorflow as tf

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Delivery, Measure, after, rate

BATCHES_PER_CALL = 50


def touch(batch) -> tf.Tensor:
    """A scalar that depends on the batch and costs next to nothing."""
    return tf.size(tf.nest.flatten(batch)[0])


def check(load: Workload, windows) -> Delivery:
    return data.check_windows(load, windows.observation, windows.action, windows.reward)


def batch_rate(batches, in_graph: bool, add: Callable[[], object] | None = None) -> Measure:
    """Batches a second. With `add`, Python gets control back to call it before every batch."""

    def read_many():
        total = 0
        for _ in tf.range(BATCHES_PER_CALL):
            total += touch(next(batches))
        return total

    read = batches.__next__
    if in_graph:
        read = tf.function(read_many if add is None else lambda: touch(next(batches)))
        read = read.get_concrete_function()
    if add is None:
        return rate(read, BATCHES_PER_CALL if in_graph else 1)
    return rate(after(add, read))
