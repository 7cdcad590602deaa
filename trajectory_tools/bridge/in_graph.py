"""Reads and writes a store from inside `tf.function`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge.tensors import spec_like
from trajectory_tools.schema.specs import Layout, as_array
from trajectory_tools.store.store import Store

_DTYPES_IN_GRAPH = (tf.Tensor, tf.Variable)


def write(store: Store, method: Callable[[Any], None], rows: Any) -> None:
    """Adds an op that calls `method(rows)`. Structure and dtypes are checked while tracing."""
    try:
        layout = Layout.of(rows) if store.ring is None else store.ring.layout
        tensors = [
            leaf if isinstance(leaf, _DTYPES_IN_GRAPH) else tf.constant(as_array(leaf))
            for leaf in layout.leaves(rows)
        ]
        for index, tensor in enumerate(tensors):
            layout.check_dtype(index, np.dtype(tensor.dtype.as_numpy_dtype))
        if all(tensor.shape.is_fully_defined() for tensor in tensors):
            layout.check_shapes([tuple(tensor.shape) for tensor in tensors])
    except ValueError as error:
        store.refuse(error)
    store.declare(layout)
    tf.numpy_function(lambda *leaves: method(layout.unflatten(leaves)), tensors, [])


def update_priorities(store: Store, ids: Any, priorities: Any) -> None:
    """Eagerly or as an op, whichever the caller is doing."""

    def update(ids: Any, priorities: Any) -> None:
        store.update_priorities(np.asarray(ids), np.asarray(priorities))

    if tf.executing_eagerly():
        update(ids, priorities)
    else:
        tf.numpy_function(update, [ids, priorities], [])


def read(function: Callable[[], Any], example: Any, free_axes: int) -> Any:
    """The nest that `function` returns, as tensors shaped like `example` past the `free_axes`."""
    if tf.executing_eagerly():
        return tf.nest.map_structure(tf.convert_to_tensor, function())
    signature = [
        spec_like(leaf, (None,) * free_axes + leaf.shape[free_axes:])
        for leaf in tf.nest.flatten(example)
    ]
    tensors = call(lambda: tf.nest.flatten(function()), [], signature)
    return tf.nest.pack_sequence_as(example, tensors)


def call(function: Callable[..., Any], arguments: list[Any], signature: Sequence[Any]) -> Any:
    """Adds an op that calls `function`, and returns a tuple of tensors with this signature."""
    dtypes = [spec.dtype for spec in signature]
    tensors = tf.nest.flatten(tf.numpy_function(function, arguments, dtypes))
    for tensor, spec in zip(tensors, signature):
        tensor.set_shape(spec.shape)
    return tuple(tensors)
