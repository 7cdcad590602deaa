"""Datasets whose elements come from Python, that checkpoints can hold, and that let a process exit.

After each element Python hands TensorFlow a *bookmark*, from which a cursor can be opened again.
TensorFlow carries it to the next call, and so writes it to checkpoints.

A tf.data thread that is waiting for the GIL when the interpreter shuts down never returns, and its
iterator then waits for it for ever. So every iterator looks at a flag before it calls Python. The
flag is in memory that both sides share, and is cleared before the shutdown begins.
"""

import atexit
import collections
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import in_graph
from trajectory_tools.schema.specs import Array

Bookmark = list[int]
_SETTLE_SECONDS = 0.1  # For a thread that has passed its flag to arrive in Python, or to leave.
_WAITING_MICROSECONDS = 10_000_000


class Cursor(Protocol):
    def advance(self) -> tuple[list[Array], Bookmark]:
        """The next element's arrays, and the bookmark of the element after it."""


OpenAt = Callable[[Bookmark], Cursor]


class _Open(NamedTuple):
    cursor: Cursor
    is_open: Array
    caller: object  # TensorFlow holds it weakly, and a traced function may outlive the dataset.


_cursors: dict[int, _Open] = {}  # By the ticket that TensorFlow holds for each.
_calls_under_way: list[None] = []
_closing = threading.Event()


def dataset(open_at: OpenAt, signature: Sequence[Any], shape: Callable[[Any], Any]) -> Any:
    """Each iterator opens a cursor, at first with an empty bookmark, and calls it again and again.

    `shape` makes the final dataset from that endless one. It is applied where tf.data's optimiser
    does not reach, which would run maps in parallel and so hold elements that go stale.
    """
    carried = [tf.TensorSpec([], tf.bool), tf.TensorSpec([None], tf.int64)]
    # Debug mode runs these functions eagerly, and keeps nothing that they make alive.
    states, inner_datasets = collections.deque[Array](maxlen=4), []

    def call(state: Array) -> list[Array]:
        _calls_under_way.append(None)
        try:
            return _advance(open_at, state, call)
        finally:
            _calls_under_way.pop()

    def step(flag_and_state: Any, _: Any) -> Any:
        is_open, state = flag_and_state
        if tf.executing_eagerly():
            arrays = call(state.numpy())
            states.append(arrays[1])
            outputs = tuple(map(tf.convert_to_tensor, arrays))
        else:
            outputs = tf.cond(
                is_open,
                lambda: in_graph.call(call, [state], [*carried, *signature], stateful=False),
                lambda: (is_open, state, *map(_blank, signature)),
            )
        return outputs[:2], (is_open, *outputs[2:])

    def elements(_: Any) -> Any:
        unopened = tf.constant(True), tf.zeros([0], tf.int64)
        turns = tf.data.Dataset.from_tensors(0).repeat().scan(unopened, plain(step))
        made = turns.take_while(first).concatenate(_waiting(turns))
        made = shape(made.map(plain(lambda _, *outputs: outputs)))
        if tf.executing_eagerly():
            inner_datasets.append(made)
        return made

    return tf.data.Dataset.from_tensors(0).flat_map(plain(elements))


def plain(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(function)


# tf.data runs functions that only select arguments without entering the executor.
first = plain(lambda flag, *_: flag)


def _blank(spec: Any) -> Any:
    return tf.zeros([size or 0 for size in spec.shape], spec.dtype)


def _waiting(like: Any) -> Any:
    """A dataset that waits without Python until its iterator is deleted, or else fails.

    After an end `repeat` would open another iterator. An immediate error would be printed, and
    `ignore_errors` would try again for ever.
    """

    def fail(is_open: Any) -> Any:
        refusal = tf.raw_ops.Assert(condition=is_open, data=["the process is exiting"])
        with tf.control_dependencies([refusal]):
            return tuple(map(_blank, like.element_spec))

    closed = tf.data.Dataset.from_tensors(False).repeat()
    slowed = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(closed),
        sleep_microseconds=_WAITING_MICROSECONDS,
        output_types=[tf.bool],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(slowed, closed.element_spec).map(plain(fail))


def shared(shape: tuple[int, ...], value: bool | int | list[int]) -> Array:
    """An array filled with `value`, aligned so that TensorFlow will use it in place."""
    dtype = np.dtype(bool if isinstance(value, bool) else np.int64)
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    array: Array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
    array[...] = value
    return array


def _advance(open_at: OpenAt, state: Array, caller: object) -> list[Array]:
    """The state is a ticket and a bookmark. A ticket is good for one call, so a state that comes
    from a checkpoint finds no cursor, and opens one. A cursor goes when its ticket does."""
    ticket, *bookmark = state.tolist() or [0]
    found = _cursors.get(ticket)
    if found is None or found.caller is not caller:
        found, ticket = _Open(open_at(bookmark), shared((), True), caller), 0
    arrays, bookmark = found.cursor.advance()
    _cursors.pop(ticket, None)
    ticket = secrets.randbits(63)
    state = shared((1 + len(bookmark),), [ticket, *bookmark])
    _cursors[ticket] = found
    weakref.finalize(state.base, _cursors.pop, ticket, None).atexit = False
    if _closing.is_set():
        found.is_open[...] = False
    return [found.is_open, state, *arrays]


@atexit.register
def _close_all() -> None:
    """Waits even if none is open: `repeat` may be between one iterator and the next."""
    _closing.set()
    for each in _cursors.copy().values():
        each.is_open[...] = False
    is_busy = True
    while is_busy:
        is_busy = bool(_calls_under_way)
        time.sleep(_SETTLE_SECONDS)
        is_busy |= bool(_calls_under_way)
    _closing.clear()  # Later exit handlers may read datasets of their own.
