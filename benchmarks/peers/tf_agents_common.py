"""What a user of TF-Agents has to write around its buffers and files."""

import tensorflow as tf
from tf_agents.trajectories import Trajectory

from benchmarks import data
from benchmarks.data import Workload


def trajectory(rows: dict) -> Trajectory:
    return Trajectory(policy_info=(), **rows)


def spec(load: Workload) -> Trajectory:
    leaves = data.example(load).items()
    return trajectory({name: tf.TensorSpec(leaf.shape, leaf.dtype) for name, leaf in leaves})


def filter_episodes(windows: Trajectory) -> Trajectory:
    """Fills the front of a `[T]` or `[B, T]` window with the first frame of its last episode."""
    axis = windows.step_type.shape.rank - 1
    steps = tf.range(windows.step_type.shape[axis])
    starts = tf.where(windows.step_type == data.FIRST, steps, 0)
    chosen = tf.maximum(steps, tf.reduce_max(starts, axis=axis, keepdims=True))
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, chosen, batch_dims=axis), windows)
