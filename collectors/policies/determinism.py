"""Finds out whether a policy draws random numbers, where a run has asked that it should not."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajectory_tools.collectors.policies import contents

REFUSAL = (
    "deterministic=True cannot be honoured: the policy draws random numbers of its own. Pass its "
    "greedy form (for a SavedModel, save agent.policy), return a distribution for an Actor to "
    "draw from, or pass deterministic=False."
)
_RANDOM_WORDS = ("Random", "Multinomial", "TruncatedNormal", "RngReadAndSkip", "StatelessShuffle")


class RandomSources:
    """The generators that a Python function can use: the global ones, and those that it holds."""

    def __init__(self, function: object) -> None:
        self._function = function
        self._generators: list[Any] | None = None

    def _states(self) -> list[Any]:
        if self._generators is None:
            kinds = np.random.Generator | np.random.RandomState | random.Random
            found = [part.value for part in contents.parts(self._function)]
            found += [getattr(value, "__self__", None) for value in found]
            found += [value.np_random for value in found if hasattr(type(value), "np_random")]
            self._generators = [np.random, random, *(v for v in found if isinstance(v, kinds))]
        return [_state(generator) for generator in self._generators]

    @contextlib.contextmanager
    def unused_if(self, deterministic: bool) -> Iterator[None]:
        before = self._states() if deterministic else None
        yield
        if deterministic and self._states() != before:
            raise ValueError(REFUSAL)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    _, keys, *position = generator.get_state()
    return keys.tobytes(), position


def is_random(tensors: list[Any], seed: Any) -> bool:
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
    return seed.op in seen or any(word in kind for kind in kinds for word in _RANDOM_WORDS)


def _functions_of(node: Any) -> list[str]:
    """Those that an operation calls, such as the branches of a `tf.cond`."""
    functions = [one for value in node.attr.values() for one in [value.func, *value.list.func]]
    return [function.name for function in functions if function.name]
