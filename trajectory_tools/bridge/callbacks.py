"""Datasets whose elements come from Python, and that let the process exit while they run.

A tf.data thread that is waiting for the GIL when the interpreter shuts down never returns, and its
iterator then waits for it for ever. So every iterator looks at a flag before it calls Python. The
flag is in memory that both sides share, and is cleared before the shutdown begins.
"""

import atexit
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import in_graph
from trajectory_tools.schema.specs import Array

Advance = Callable[[], list[Array]]
_SETTLE_SECONDS = 0.1  # For a thread that has passed its flag to arrive in Python, or to leave.


class _Iterator(NamedTuple):
    advance: Advance
    is_open: Array


_iterators: dict[int, _Iterator] = {}
_keys = itertools.count()
_calls_under_way: list[None] = []
_closing = threading.Event()


def dataset(
    start: Callable[[], Advance], signature: Sequence[Any], shape: Callable[[Any], Any]
) -> Any:
    """Each iterator calls `start`, and then its result again and again for tuples of tensors.

    `shape` makes the final dataset from that endless one. It is applied where tf.data's optimiser
    does not reach, which would run maps in parallel and so hold elements that go stale.
    """

    def element(_: Any, key: Any) -> Any:
        return in_graph.call(_advance, [key], signature)

    def elements(is_open: Any, key: Any) -> Any:
        turns = tf.data.Dataset.from_tensors((is_open, key)).repeat()
        return shape(turns.take_while(first).concatenate(turns.map(_cancel)).map(plain(element)))

    def begin(_: Any) -> Any:
        flag_and_key = [tf.TensorSpec([], tf.bool), tf.TensorSpec([], tf.int64)]
        return in_graph.call(lambda: _open(start), [], flag_and_key)

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # It would hold stale batches.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    made = tf.data.Dataset.from_tensors(0).map(plain(begin)).flat_map(plain(elements))
    return made.with_options(options)


def plain(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(function)


# tf.data runs functions that only select arguments without entering the executor.
first = plain(lambda flag, *_: flag)


@plain
def _cancel(is_open: Any, key: Any) -> tuple[Any, Any]:
    """Raises CancelledError without Python, by adding to a closed queue.

    After an end `repeat` would open another iterator, and `ignore_errors` retries any other error.
    """
    queue = tf.raw_ops.FIFOQueueV2(component_types=[tf.bool], name="the_process_is_exiting")
    with tf.control_dependencies([tf.raw_ops.QueueCloseV2(handle=queue)]):
        refused = tf.raw_ops.QueueEnqueueV2(handle=queue, components=[is_open])
    with tf.control_dependencies([refused]):
        return tf.identity(is_open), tf.identity(key)


def shared(shape: tuple[int, ...], value: bool | int) -> Array:
    """An array filled with `value`, aligned so that TensorFlow will use it in place."""
    dtype = np.dtype(type(value))
    memory = np.empty(int(np.prod(shape)) * dtype.itemsize + 64, np.uint8)
    array: Array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
    array[...] = value
    return array


def _counted(function: Callable[[Any], list[Array]]) -> Callable[[Any], list[Array]]:
    @functools.wraps(function)
    def call(argument: Any) -> list[Array]:
        _calls_under_way.append(None)
        try:
            return function(argument)
        finally:
            _calls_under_way.pop()

    return call


@_counted
def _open(start: Callable[[], Advance]) -> list[Array]:
    """A flag, and a key that keeps the iterator's state for as long as TensorFlow holds it."""
    number = next(_keys)
    is_open, key = shared((), True), shared((), number)
    _iterators[number] = _Iterator(start(), is_open)
    if _closing.is_set():
        is_open[...] = False
    weakref.finalize(key.base, _iterators.pop, number).atexit = False
    return [is_open, key]


@_counted
def _advance(key: Array) -> list[Array]:
    return _iterators[key.item()].advance()


@atexit.register
def _close_all() -> None:
    """Waits even if none is open: `repeat` may be between one iterator and the next."""
    _closing.set()
    for each in _iterators.copy().values():
        each.is_open[...] = False
    is_busy = True
    while is_busy:
        is_busy = bool(_calls_under_way)
        time.sleep(_SETTLE_SECONDS)
        is_busy |= bool(_calls_under_way)
    _closing.clear()  # Later exit handlers may read datasets of their own.
