"""Changes what a policy's ops do while it is traced, without its knowing."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import internals

_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", ["shape"]),
    "RandomStandardNormal": ("StatelessRandomNormal", ["shape"]),
    "TruncatedNormal": ("StatelessTruncatedNormal", ["shape"]),
    "Multinomial": ("StatelessMultinomial", ["logits", "num_samples"]),
}
RANDOM_OPS = {*_STATELESS, "RandomUniformInt"}


def rewriting(replace: Callable[[str, Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
    """While tracing, lets `replace(op_type, inputs, output)` stand in for ops of this graph."""
    graph = tf.compat.v1.get_default_graph()

    def callback(op_type: str, inputs: Any, _: Any, outputs: Any, *__: Any, **where: Any) -> Any:
        if where.get("graph") is not graph or len(outputs) != 1:
            return list(outputs)  # An op of several outputs would return a tuple as it is.
        replacement = replace(tf.compat.as_str(op_type), inputs, outputs[0])
        return [outputs[0] if replacement is None else replacement]

    return internals.op_callback(callback)


def inlined(function: Any) -> Any:
    """The body of a `tf.function`, to be traced into this graph, where `rewriting` reaches it."""
    return internals.traceable_body(function) if hasattr(function, "python_function") else function


def seeded(seed: Any) -> contextlib.AbstractContextManager[None]:
    """Makes random ops a function of one random uint64. XLA ignores the seeds that they have."""
    count = 0

    def replace(op_type: str, inputs: Any, output: Any) -> Any:
        nonlocal count
        if op_type not in RANDOM_OPS:
            return None
        count += 1
        if op_type == "RandomUniformInt":
            shape, low, high = inputs
            span = tf.cast(high, tf.uint64) - tf.cast(low, tf.uint64)
            made = low + tf.cast(_bits(seed, count, shape) % span, low.dtype)
        elif op_type == "RandomUniform" and output.dtype == tf.float32:
            top = tf.bitwise.right_shift(_bits(seed, count, inputs[0]), np.uint64(40))
            made = tf.cast(top, tf.float32) * 2.0**-24
        else:
            name, keys = _STATELESS[op_type]
            arguments = dict(zip(keys, inputs))
            arguments["output_dtype" if op_type == "Multinomial" else "dtype"] = output.dtype
            made = getattr(tf.raw_ops, name)(
                seed=tf.cast(_bits(seed, count, [2]), tf.int32), **arguments
            )
        made.set_shape(output.shape)
        return made

    return rewriting(replace)


def _bits(seed: Any, stream: int, shape: Any) -> Any:
    """SplitMix64, which XLA fuses. Its own generator costs more than a small network does."""
    places = tf.cast(tf.range(tf.reduce_prod(shape)), tf.uint64) + np.uint64(stream << 32)
    bits = seed + places * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = tf.bitwise.right_shift(bits, np.uint64(shift))
        bits = tf.bitwise.bitwise_xor(bits, shifted) * np.uint64(factor)
    return tf.reshape(bits, shape)
