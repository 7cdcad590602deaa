"""Reads and writes a store from inside `tf.function`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge.tensors import spec_like
from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array, Layout, Nest, as_array
from trajectory_tools.store.store import Store
from trajectory_tools.views.reader import anchor_column
from trajectory_tools.views.view import AnyView


def write(store: Store, add: Callable[[Any], None], rows: Any) -> None:
    """Adds an op that calls `add(rows)`. Structure and dtypes are checked while tracing."""
    layout, tensors = _checked(store, rows)
    tf.numpy_function(lambda *leaves: add(layout.unflatten(leaves)), tensors, [])


def write_episode(
    store: Store, add: Callable[[Block], None], rows: Any, metadata: Mapping[str, Nest] | None
) -> None:
    layout, tensors = _checked(store, rows)
    named = dict(nests.walk(metadata, lists_are_leaves=True))

    def add_episode(*leaves: Array) -> None:
        values = nests.from_paths(dict(zip(named, leaves[len(tensors) :])))
        add(store.episode_block(layout.unflatten(leaves[: len(tensors)]), values))

    tf.numpy_function(add_episode, [*tensors, *map(_tensor, named.values())], [])


def _tensor(leaf: Any) -> tf.Tensor:
    return leaf if isinstance(leaf, tf.Tensor | tf.Variable) else tf.constant(as_array(leaf))


def _checked(store: Store, rows: Any) -> tuple[Layout, list[tf.Tensor]]:
    try:
        layout = Layout.of(rows) if store.ring is None else store.ring.layout
        tensors = [_tensor(leaf) for leaf in layout.leaves(rows)]
        for field, tensor in enumerate(tensors):
            layout.check_dtype(field, np.dtype(tensor.dtype.as_numpy_dtype))
        if all(tensor.shape.is_fully_defined() for tensor in tensors):
            layout.check_shapes([tuple(tensor.shape) for tensor in tensors])
    except ValueError as error:
        store.refuse(error)
    store.declare(layout)
    return layout, tensors


def update_priorities(store: Store, ids: Any, priorities: Any, view: AnyView | None) -> None:
    """Eagerly or as an op, whichever the caller is doing."""

    def update(ids: Any, priorities: Any) -> None:
        ids, column = np.asarray(ids), None
        if view is not None and ids.ndim == 2:
            column = anchor_column(view, ids.shape[1])
        store.update_priorities(ids, np.asarray(priorities), column)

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


def call(
    function: Callable[..., Any],
    arguments: list[Any],
    signature: Sequence[Any],
    stateful: bool = True,
) -> Any:
    """Adds an op that calls `function`, and returns a tuple of tensors with this signature."""
    dtypes = [spec.dtype for spec in signature]
    tensors = tf.nest.flatten(tf.numpy_function(function, arguments, dtypes, stateful))
    for tensor, spec in zip(tensors, signature):
        tensor.set_shape(spec.shape)
    return tuple(tensors)
