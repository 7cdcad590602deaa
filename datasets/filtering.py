"""Episode filtering for windows that come from any pipeline."""

from typing import Any

import tensorflow as tf

from trajectory_tools.schema.rows import FIRST


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def filter_episodes(window: Any, info: Any = None) -> Any:
    """Keeps the last episode of a `[T]` or `[B, T]` window, and fills the front with its first row.

    Step types `[FIRST, MID, LAST, FIRST, MID, MID]` select rows `[3, 3, 3, 3, 4, 5]`. This is for
    history inputs: it turns `[LAST, FIRST]` into `[FIRST, FIRST]`, which a TD learner would take
    for a transition. An `info`, as replay datasets yield beside the window, is passed through.
    """
    kinds = tf.convert_to_tensor(window.step_type)
    if kinds.shape.rank not in (1, 2):
        raise ValueError(f"expected a window shaped [T] or [B, T], found step types {kinds.shape}")
    axis = kinds.shape.rank - 1
    steps = tf.range(tf.shape(kinds)[axis])
    start = tf.reduce_max(tf.where(tf.equal(kinds, FIRST), steps, 0), axis, keepdims=True)
    chosen = tf.maximum(steps, start)

    def select(leaf: Any) -> Any:
        leaf = tf.convert_to_tensor(leaf)
        rows = tf.gather(leaf, chosen, axis=axis, batch_dims=axis)
        rows.set_shape(leaf.shape)
        return rows

    filtered = tf.nest.map_structure(select, window)
    return filtered if info is None else (filtered, info)
