"""Episode filtering for windows that come from any pipeline."""

from typing import Any, TypeVar, overload

import tensorflow as tf

from trajectory_tools.schema.rows import FIRST, LAST, MID
from trajectory_tools.schema.trajectories import Trajectory

Extra = TypeVar("Extra")


@overload
def filter_episodes(window: Trajectory) -> Trajectory: ...


@overload
def filter_episodes(window: Trajectory, info: Extra) -> tuple[Trajectory, Extra]: ...


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def filter_episodes(
    window: Trajectory, info: Extra | None = None
) -> Trajectory | tuple[Trajectory, Extra]:
    """Keeps the last episode of a window, and fills the front with that episode's first row.

    Pass it to `Dataset.map`. The step types `[FIRST, MID, LAST, FIRST, MID, MID]` select the rows
    `[3, 3, 3, 3, 4, 5]`. It is for history inputs only: it turns `[LAST, FIRST]` into
    `[FIRST, FIRST]`, which a TD learner would take for a transition. The items of `Windows` are
    filtered already.

    Args:
        window: A `Trajectory [T]` or `[B, T]` of consecutive rows.
        info: What a replay dataset yields beside the window. It is passed through.

    Returns:
        The filtered window as tensors, or `(window, info)` if there is an `info`.
    """
    step_type = tf.convert_to_tensor(window.step_type)
    if step_type.shape.rank not in (1, 2):
        raise ValueError(
            f"expected a window shaped [T] or [B, T], found step types {step_type.shape}"
        )
    axis = step_type.shape.rank - 1
    steps = tf.range(tf.shape(step_type)[axis])
    starts = tf.equal(step_type, FIRST) | (_cannot_follow(window, step_type, axis) & (steps > 0))
    chosen = tf.maximum(steps, tf.reduce_max(tf.where(starts, steps, 0), axis, keepdims=True))

    def select(leaf: Any) -> tf.Tensor:
        leaf = tf.convert_to_tensor(leaf)
        rows = tf.gather(leaf, chosen, axis=axis, batch_dims=axis)
        rows.set_shape(leaf.shape)
        return rows

    filtered: Trajectory = tf.nest.map_structure(select, window)
    return filtered if info is None else (filtered, info)


def _cannot_follow(window: Trajectory, step_type: tf.Tensor, axis: int) -> Any:
    """Which rows the row before rules out. `datasets.rows` shows a change of stream so."""
    next_step_types = tf.nest.flatten(getattr(window, "next_step_type", ()))
    if not next_step_types:
        return False
    promised = tf.roll(tf.cast(next_step_types[0], step_type.dtype), 1, axis)
    follows_last = tf.equal(tf.roll(step_type, 1, axis), LAST)
    is_stray_mid = tf.equal(promised, LAST) | (follows_last & tf.equal(promised, FIRST))
    # Where an action promises FIRST and MID comes, the next step types were never filled in.
    is_unfilled = ~follows_last & tf.equal(promised, FIRST) & tf.equal(step_type, MID)
    is_stray_last = tf.equal(promised, FIRST) & ~tf.reduce_any(is_unfilled[..., 1:], axis, True)
    for discount in tf.nest.flatten(getattr(window, "discount", ()))[:1]:
        # `Steps` and `Episodes` pad with a boundary row of discount 0.
        inner_axes = range(axis + 1, len(discount.shape))
        is_padding = follows_last & tf.reduce_all(tf.equal(discount, 0), list(inner_axes))
        is_stray_last &= ~is_padding
    return tf.where(
        tf.equal(step_type, MID), is_stray_mid, tf.equal(step_type, LAST) & is_stray_last
    )
