"""Our specs as TensorFlow's."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trajectory_tools.bridge.internals import BoundedTensorSpec
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Array, Spec


def dtype_of(spec: Spec) -> tf.DType:
    return tf.string if spec.is_text else tf.as_dtype(spec.dtype)


def tensor_specs(specs: Any) -> Any:
    """A nest of `Spec` as the tensor specs that TF-Agents takes."""

    def convert(spec: Spec) -> tf.TensorSpec:
        if spec.minimum is None:
            return tf.TensorSpec(spec.shape, dtype_of(spec), spec.name)
        return BoundedTensorSpec(spec.shape, dtype_of(spec), spec.minimum, spec.maximum, spec.name)

    return map_leaves(convert, specs)


def spec_like(leaf: Array, shape: Sequence[int | None]) -> tf.TensorSpec:
    return tf.TensorSpec(shape, dtype_of(Spec((), leaf.dtype)))
