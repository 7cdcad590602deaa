"""The one compiled call of a tick.

What acting costs is the call into TensorFlow, not the arithmetic. So all policies' inputs travel as
one tensor of bytes, and so do their outputs.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import internals
from trajectory_tools.collectors.policies import determinism, toolchain
from trajectory_tools.collectors.policies.bound import BoundPolicy
from trajectory_tools.collectors.policies.contents import Part
from trajectory_tools.collectors.policies.rewriting import RANDOM_OPS, seeded
from trajectory_tools.collectors.policies.watch import Watch, tracing
from trajectory_tools.schema.rows import naming
from trajectory_tools.schema.specs import Array

_SEED_BYTES = 8
_ALIGNMENT = 8
_MANY_RETRACES = 10


class _Output(NamedTuple):
    """Where one array lies in the bytes that the call returns."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


def _typed(raw: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if dtype.kind == "b":
        return tf.reshape(raw, shape) != 0
    if dtype.itemsize > 1:
        shape = (*shape, dtype.itemsize)
    return tf.bitcast(tf.reshape(raw, shape), dtype)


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

    def __init__(
        self,
        policies: list[BoundPolicy],
        agents: Callable[[], list[Hashable]],
        deterministic: bool,
        jit: bool | None,
    ) -> None:
        """`agents` gives one for each policy, which errors name."""
        self._agents = agents
        self._policies, self._deterministic, self._jit = policies, deterministic, jit
        self._call: Callable[[Array], tf.Tensor] | None = None
        self._outputs: list[list[_Output]] = []
        self._watch, self._retraces = Watch([]), 0

    @property
    def is_traced(self) -> bool:
        return self._call is not None

    def refresh(self) -> None:
        """Has it traced again if a Python value that the trace holds has changed."""
        if self._call is not None and (changes := self._watch.changes()):
            self._call, self._retraces = None, self._retraces + 1
            if self._retraces == _MANY_RETRACES:
                warnings.warn(
                    f"{changes[0].path} keeps changing, and each change traces the policy again, "
                    "which is slow. Hold the value in a variable.",
                    stacklevel=1,
                )

    def __call__(self, inputs: list[list[Array]], seed: int) -> list[list[Array]]:
        """`inputs` and the result hold a list of arrays for each policy."""
        parts = [array.tobytes() for arrays in inputs for array in arrays]
        joined = b"".join([seed.to_bytes(_SEED_BYTES, "little"), *parts])
        packed = np.frombuffer(joined, np.uint8)
        result = self._first_call(inputs, packed) if self._call is None else self._call(packed)
        raw = result.numpy()
        return [
            [np.ndarray(shape, dtype, raw, offset) for shape, dtype, offset in outputs]
            for outputs in self._outputs
        ]

    def _first_call(self, inputs: list[list[Array]], packed: Array) -> tf.Tensor:
        def attempt(jit: bool, device: str) -> tf.Tensor:
            def trace(raw: tf.Tensor) -> tf.Tensor:
                with tf.device(device):
                    return self._trace(raw, inputs)

            function = tf.function(trace, jit_compile=jit, autograph=False)
            traced = function.get_concrete_function(tf.TensorSpec(packed.shape, tf.uint8))
            call = internals.direct_call(traced, unwanted=RANDOM_OPS)
            result = call(packed)
            self._call = call  # Only once it is known to work.
            return result

        return toolchain.run_first_that_works(attempt, self._jit)

    def _trace(self, raw: tf.Tensor, inputs: list[list[Array]]) -> tf.Tensor:
        sizes = [array.nbytes for arrays in inputs for array in arrays]
        pieces = iter(tf.split(raw, [_SEED_BYTES, *sizes]))
        seed = _typed(next(pieces), np.dtype(np.uint64), ())
        arguments = [[_unpack(next(pieces), array) for array in arrays] for arrays in inputs]
        with seeded(seed):
            results, watched = [], list[Part]()
            for agent, policy, tensors in zip(self._agents(), self._policies, arguments):
                with naming(agent), tracing(policy.traced, watched):
                    results.append(self._trace_one(policy, tensors, seed))
        self._watch = Watch(watched)
        packed, self._outputs = _pack(results)
        return packed

    def _trace_one(self, policy: BoundPolicy, tensors: list[Any], seed: tf.Tensor) -> list[Any]:
        assert policy.graph is not None
        sources = determinism.RandomSources(policy.traced)
        with sources.unused(determinism.FROZEN):
            outputs = [*map(tf.convert_to_tensor, policy.graph(tensors, self._deterministic))]
        if self._deterministic and not policy.is_baseline:
            policy.is_always_random = determinism.is_random(outputs, seed, sources)
        return outputs


def _pack(results: list[list[Any]]) -> tuple[tf.Tensor, list[list[_Output]]]:
    """All tensors as one of bytes, and where each lies in it."""
    parts, places, offset = [], [], 0
    for tensors in results:
        outputs = []
        for tensor in tensors:
            if not tensor.shape.is_fully_defined():
                raise ValueError(f"a policy's output must have a known shape, found {tensor.shape}")
            dtype = np.dtype(tensor.dtype.as_numpy_dtype)
            outputs.append(_Output(tuple(tensor.shape), dtype, offset))
            size = tensor.shape.num_elements() * dtype.itemsize
            padding = -size % _ALIGNMENT
            convert = tf.cast if tensor.dtype == tf.bool else tf.bitcast
            parts += [tf.reshape(convert(tensor, tf.uint8), [size]), tf.zeros([padding], tf.uint8)]
            offset += size + padding
        places.append(outputs)
    return tf.concat(parts, 0), places
