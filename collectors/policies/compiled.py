"""The one compiled call of a tick.

What acting costs is the call into TensorFlow, not the arithmetic. So all policies' inputs travel as
one tensor of bytes, and so do their outputs.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from trajectory_tools.collectors.policies.rewriting import seeded, without_replaced_ops
from trajectory_tools.collectors.policies.seats import Graph
from trajectory_tools.schema.specs import Array


def _typed(raw: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if dtype.kind == "b":
        return tf.reshape(raw, shape) != 0
    wide = (dtype.itemsize,) * (dtype.itemsize > 1)
    return tf.bitcast(tf.reshape(raw, shape + wide), dtype)


def _unpack(raw: Any, like: Array) -> Any:
    """A tensor, or for records a dict of tensors."""
    if like.dtype.fields is None:
        return _typed(raw, like.dtype, like.shape)
    table = tf.reshape(raw, (len(like), like.itemsize))
    return {
        name: _typed(table[:, at : at + field.itemsize], field.base, (len(like), *field.shape))
        for name, (field, at, *_) in like.dtype.fields.items()
    }


class CompiledCall:
    """Traced at its first call, after which inputs keep their shapes. Reads weights as they are."""

    def __init__(self, graphs: Sequence[Graph], deterministic: bool, jit: bool | None) -> None:
        self._graphs, self._deterministic, self._jit = graphs, deterministic, jit
        self._function: Any = None
        self._outputs: list[list[tuple[tuple[int, ...], Any, int]]] = []

    def __call__(self, inputs: list[list[Array]], seed: int) -> list[list[Array]]:
        parts = [seed.to_bytes(8, "little"), *[array.tobytes() for own in inputs for array in own]]
        packed = np.frombuffer(b"".join(parts), np.uint8)
        raw = self._first_call(inputs, packed) if self._function is None else self._run(packed)
        return [[np.ndarray(s, dtype, raw, at) for s, dtype, at in own] for own in self._outputs]

    def _run(self, packed: Array) -> Array:
        # The public call spends longer on its arguments than small policies take to run.
        inputs = [tf.constant(packed), *self._captured]
        (output,) = execute.execute(self._name, 1, inputs, None, context.context())
        return output.numpy()  # type: ignore[no-any-return]

    def _first_call(self, inputs: list[list[Array]], packed: Array) -> Array:
        def attempt(jit: bool) -> Array:
            function = tf.function(
                lambda x: self._trace(x, inputs), jit_compile=jit, autograph=False
            )
            self._function = function.get_concrete_function(tf.TensorSpec(packed.shape, tf.uint8))
            definition = without_replaced_ops(self._function.function_def)
            self._name, self._captured = definition.signature.name, self._function.captured_inputs
            context.context().add_function_def(definition)
            weakref.finalize(self._function, context.remove_function, self._name).atexit = False
            try:
                return self._run(packed)
            except BaseException:
                self._function = None
                raise

        if self._jit is None:
            with contextlib.suppress(tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                return attempt(True)
        return attempt(bool(self._jit))  # Some op has no XLA form; real faults recur here.

    def _trace(self, raw: Any, inputs: list[list[Array]]) -> Any:
        pieces = iter(tf.split(raw, [8, *(array.nbytes for own in inputs for array in own)]))
        seed = _typed(next(pieces), np.dtype(np.uint64), ())
        tensors = [[_unpack(next(pieces), array) for array in own] for own in inputs]
        with seeded(seed):
            results = [graph(own, self._deterministic) for graph, own in zip(self._graphs, tensors)]
        self._outputs, parts, at = [], [], 0
        for own in results:
            self._outputs.append([])
            for tensor in map(tf.convert_to_tensor, own):
                if not tensor.shape.is_fully_defined():
                    raise ValueError(
                        f"a policy's output must have a known shape, found {tensor.shape}"
                    )
                self._outputs[-1].append(
                    (tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype), at)
                )
                size = tensor.shape.num_elements() * tensor.dtype.size
                convert = tf.cast if tensor.dtype == tf.bool else tf.bitcast
                parts += [
                    tf.reshape(convert(tensor, tf.uint8), [size]),
                    tf.zeros([-size % 8], tf.uint8),
                ]
                at += size + -size % 8
        return tf.concat(parts, 0)
