"""tf.data over the NumPy ring, or over a copy of it in variables."""

import functools
from collections.abc import Callable

import tensorflow as tf

from benchmarks import data, reading
from benchmarks.data import Workload
from benchmarks.peers.by_hand.arrays import filled
from benchmarks.work import Work, after, cycling, rate


@functools.cache
def _variables(load: Workload) -> tuple[dict[str, tf.Variable], tf.Variable]:
    ring = filled(load)
    return {name: tf.Variable(leaf) for name, leaf in ring.columns.items()}, tf.Variable(ring.age)


def _from_variables(load: Workload, length: int, together: int) -> tf.data.Dataset:
    (columns, ages), head = _variables(load), filled(load).head

    def draw(_):
        shape = (together, load.batch_size, 1) if together > 1 else (load.batch_size, 1)
        last = tf.random.uniform(shape, (length - 1) * load.lanes, load.capacity, tf.int32) + head
        back = tf.minimum(tf.range(length - 1, -1, -1), tf.gather(ages, last % load.capacity))
        slots = (last - back * load.lanes) % load.capacity
        return {name: tf.gather(column, slots) for name, column in columns.items()}

    drawn = tf.data.Dataset.counter().map(draw, num_parallel_calls=2, deterministic=False)
    return drawn.prefetch(2).unbatch() if together > 1 else drawn.prefetch(4)


def _from_arrays(load: Workload, length: int, together: int) -> tf.data.Dataset:
    ring = filled(load)
    dtypes = [column.dtype for column in ring.columns.values()]

    def arrays() -> list:
        rows = ring.windows(together * load.batch_size, length).values()
        return [leaf.reshape(together, load.batch_size, *leaf.shape[1:]) for leaf in rows]

    def draw(_):
        return dict(zip(ring.columns, tf.numpy_function(arrays, [], dtypes), strict=True))

    return tf.data.Dataset.counter().map(draw).unbatch().prefetch(0)


def _work(load: Workload, dataset, in_graph: bool, add: Callable[[], object] | None) -> Work:
    batches = iter(dataset)
    delivery = data.check_columns(load, next(batches))
    # A traced function does not keep the Python function of a dataset alive.
    return Work(reading.batch_rate(batches, in_graph, add), delivery, close=lambda: dataset)


def variables(load: Workload, length: int, in_graph: bool, together: int) -> Work:
    """For a buffer that stands still. Each call of the map draws `together` batches."""
    return _work(load, _from_variables(load, length, together), in_graph, None)


def arrays(load: Workload, length: int, in_graph: bool, together: int) -> Work:
    """For one that takes a tick between batches, which costs variables a call of their own."""
    add_tick = cycling(filled(load).add_with_ages, data.ticks(load))
    return _work(load, _from_arrays(load, length, together), in_graph, add_tick)


def converted(load: Workload, length: int, live: bool) -> Work:
    """For a loop in Python, tensors need no tf.data."""
    ring = filled(load)

    def draw() -> dict[str, tf.Tensor]:
        rows = ring.windows(load.batch_size, length)
        return {name: tf.convert_to_tensor(leaf) for name, leaf in rows.items()}

    step = after(cycling(ring.add_with_ages, data.ticks(load)), draw) if live else draw
    return Work(rate(step), data.check_columns(load, draw()))


def rebuilt(load: Workload, length: int) -> Work:
    def first_batch() -> data.Rows:
        return next(iter(_from_arrays(load, length, 1)))

    return Work(rate(first_batch), data.check_columns(load, first_batch()))
