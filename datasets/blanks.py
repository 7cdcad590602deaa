"""Which rows of a batch are blank: zero padding or an absent agent, which normalising leaves zero.

Padding that repeats a real row is not blank, since it must stay equal to that row.
"""

from typing import Any

import tensorflow as tf

from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import FIRST, LAST


def zeroed(values: tf.Tensor, is_blank: tf.Tensor) -> tf.Tensor:
    """`is_blank` has the first axes of the values."""
    is_blank = is_blank[(..., *[None] * (values.shape.rank - is_blank.shape.rank))]
    return tf.where(is_blank, tf.zeros_like(values), values)


def are_zero(nest: Any, outer_rank: int) -> tf.Tensor:
    """Which rows are zero in every numeric field."""
    found = tf.constant(True)
    for _, leaf in nests.walk(nest):
        values = tf.convert_to_tensor(leaf)
        if values.dtype != tf.string:
            inner = list(range(outer_rank, values.shape.rank))
            found &= tf.reduce_all(values == tf.zeros((), values.dtype), inner)
    return found


def of_trajectory(rows: Any, mask: Any) -> tf.Tensor:
    """A blank row is zero but for its step type. A real one leads on, or has discount 1."""
    leads_nowhere = tf.equal(rows.next_step_type, FIRST)
    others = rows.observation, rows.action, rows.reward, rows.discount
    is_blank = leads_nowhere & are_zero(others, leads_nowhere.shape.rank)
    return is_blank if mask is None else is_blank & tf.logical_not(mask)


def of_transition(transition: Any) -> tf.Tensor:
    """Only an absent agent's starts on LAST."""
    return tf.equal(transition.time_step.step_type, LAST)


def of_frames(history: Any, time_axis: int) -> tf.Tensor:
    """The zeros in front of the newest frame, in a history whose real frames are never zero."""
    is_zero = are_zero(history, time_axis + 1)
    is_in_front = tf.cumsum(tf.cast(~is_zero, tf.int32), time_axis) == 0
    length = tf.shape(is_zero)[time_axis]
    return is_in_front & (tf.range(length) < length - 1)


def of_chunk_history(chunk: Any) -> tf.Tensor:
    """Zeros in front of a first frame that is itself zero count as repeats of it."""
    is_real = tf.convert_to_tensor(chunk.history_mask)
    is_zero, axis = are_zero(chunk.observation, is_real.shape.rank), _time_axis(is_real)
    is_first = is_real & (tf.cumsum(tf.cast(is_real, tf.int32), axis) == 1)
    return ~is_real & is_zero & ~tf.reduce_any(is_first & is_zero, axis, keepdims=True)


def of_chunk_horizon(chunk: Any) -> tf.Tensor:
    """Padding repeats the last action, so only an absent agent's actions are blank."""
    is_present = tf.reduce_any(chunk.horizon_mask, _time_axis(chunk.horizon_mask), keepdims=True)
    return ~tf.broadcast_to(is_present, tf.shape(chunk.horizon_mask))


def _time_axis(mask: Any) -> int:
    """A chunk that was unbatched has no other."""
    return 0 if len(mask.shape) == 1 else 1
