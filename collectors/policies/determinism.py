"""Finds out whether a policy draws random numbers, where a run has asked that it should not."""

import contextlib
import functools
import inspect
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trajectory_tools.bridge import internals
from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.policies.contents import Contents

REFUSAL = (
    "deterministic=True cannot be honoured: the policy draws random numbers of its own. Pass its "
    "greedy form (for a SavedModel, save agent.policy), return a distribution for an Actor to "
    "draw from, or pass deterministic=False."
)
FROZEN = (
    "the policy draws random numbers in Python, which a compiled policy would do only once. Draw "
    "with tf.random or use our exploration, or pass compile=False."
)
_TORCH_DRAWS = {"sample", "rsample", "multinomial", "bernoulli", "normal"}
_TORCH_DRAWS |= {"rand", "randn", "randint", "rand_like", "randn_like"}
_RANDOM_WORDS = ("Random", "Multinomial", "TruncatedNormal", "RngReadAndSkip", "StatelessShuffle")


class RandomSources:
    """The generators that a policy's Python code holds, or reaches through a module."""

    def __init__(self, function: object) -> None:
        self._function = function

    @functools.cached_property
    def generators(self) -> list[Any]:
        found = Contents(self._function)
        values = [part.value for part in found.parts]
        values += [value.__self__ for value in values if inspect.isbuiltin(value)]
        values += [value.np_random for value in values if "Space" in class_names(value)]
        modules = {value.__name__: value for value in values if inspect.ismodule(value)}
        kinds = np.random.Generator | np.random.RandomState | random.Random
        generators: list[Any] = [value for value in values if isinstance(value, kinds)]
        if "numpy.random" in modules or ("numpy" in modules and "random" in found.attributes):
            generators.append(np.random)
        if "torch" in modules and found.attributes & _TORCH_DRAWS:
            generators.append(modules["torch"])
        return generators + ([random] if "random" in modules else [])

    @contextlib.contextmanager
    def unused(self, refusal: str) -> Iterator[None]:
        before = list(map(_state, self.generators))
        yield
        if list(map(_state, self.generators)) != before:
            raise ValueError(refusal)

    def unused_if(self, deterministic: bool) -> contextlib.AbstractContextManager[None]:
        """For a call that is not traced. It may also draw with TensorFlow."""
        return self._unused_eagerly() if deterministic else contextlib.nullcontext()

    @contextlib.contextmanager
    def _unused_eagerly(self) -> Iterator[None]:
        kinds: list[str] = []
        with self.unused(REFUSAL), internals.op_callback(lambda kind, *_, **__: kinds.append(kind)):
            yield
        is_building = any("VarHandleOp" in str(kind) for kind in kinds)  # First weights are random.
        if _any_draws(kinds) and not is_building:
            raise ValueError(REFUSAL)


def _any_draws(kinds: Iterable[str]) -> bool:
    return any(word in str(kind) for kind in kinds for word in _RANDOM_WORDS)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "get_rng_state"):
        return generator.get_rng_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    _, keys, *position = generator.get_state()
    return keys.tobytes(), position


def is_random(tensors: list[Any], seed: Any, sources: RandomSources) -> bool:
    """Whether traced tensors depend on the tick's seed, or on any other random operation."""
    waiting, seen, called = [tensor.op for tensor in tensors], set(), []
    while waiting:
        operation = waiting.pop()
        if operation not in seen:
            seen.add(operation)
            waiting += [tensor.op for tensor in operation.inputs]
            called += _functions_of(operation.node_def)
    kinds = {operation.type for operation in seen}
    if called:
        library = seed.graph.as_graph_def().library.function
        bodies = {function.signature.name: function.node_def for function in library}
        while called:
            for node in bodies.pop(called.pop(), ()):
                kinds.add(node.op)
                called += _functions_of(node)
    calls_python = any("PyFunc" in kind for kind in kinds)
    return seed.op in seen or _any_draws(kinds) or (calls_python and bool(sources.generators))


def _functions_of(node: Any) -> list[str]:
    """Those that an operation calls, such as the branches of a `tf.cond`."""
    functions = [one for value in node.attr.values() for one in [value.func, *value.list.func]]
    return [function.name for function in functions if function.name]
