"""Finds the weights of any policies, under the same names in every process."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.policies.bound import Policy
from trajectory_tools.schema.specs import Array

_DEPTH = 12


def read(policies: Any) -> dict[str, Array]:
    """A copy of the current values."""
    return {
        path: np.array(held if isinstance(held, np.ndarray) else held.numpy())
        for path, held in _find(policies, "policies", {}, _DEPTH)
    }


def assign(policies: Any, values: Mapping[str, Array]) -> None:
    """Writes in place, so that traced functions see the new values."""
    found = {
        path: held
        for path, held in _find(policies, "policies", {}, _DEPTH)
        if path in values or not isinstance(held, np.ndarray)  # Others are the actor's own state.
    }
    for path in found | dict(values):
        ours = tuple(found[path].shape) if path in found else "nothing"
        theirs = values[path].shape if path in values else "nothing"
        if ours != theirs:
            raise ValueError(
                f"at {path} the learner has {theirs} and the actor has {ours}. Both need policies "
                "of the same structure, whose weights already exist and keep their shapes."
            )
    for path, held in found.items():
        if not isinstance(held, np.ndarray):
            held.assign(values[path])
        elif held.flags.writeable:
            held[...] = values[path]


def _find(node: Any, path: str, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, Any]]:
    if id(node) in seen or not depth or isinstance(node, type | types.ModuleType):
        return
    seen[id(node)] = node  # Kept alive, so that its id is not used again.
    if isinstance(node, np.ndarray):
        if node.dtype.kind in "biuf":
            yield path, node
    elif hasattr(node, "assign") and hasattr(node, "numpy"):
        yield path, node
    else:
        for name, child in _children(node, path).items():
            yield from _find(child, f"{path}/{name}", seen, depth - 1)


def _children(node: Any, path: str) -> Mapping[Any, Any]:
    if type(node).__module__.startswith("trajectory_tools.") and not isinstance(node, Policy):
        return {}  # Buffers and environments hold arrays, but no weights.
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if hasattr(node, "built"):  # A Keras model or a TF-Agents network.
        if not node.built:
            raise ValueError(
                f"the model at {path} has no weights yet. Give it an Input, or call it once."
            )
        return dict(enumerate(node.weights))
    if hasattr(node, "variables"):
        return dict(enumerate(node.variables() if callable(node.variables) else node.variables))
    if hasattr(node, "python_function"):
        return {"function": node.python_function}
    if isinstance(node, functools.partial):
        return {"function": node.func, "args": node.args, "keywords": node.keywords}
    if inspect.ismethod(node):
        return {"self": node.__self__, "function": node.__func__}
    if inspect.isfunction(node):
        return _used_by(node)
    return getattr(node, "__dict__", {})


def _used_by(function: Any) -> dict[str, Any]:
    """What a function refers to, apart from the helpers of other modules."""
    used = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    used = {
        name: value
        for name, value in used.items()
        if not inspect.isfunction(value) or value.__module__ == function.__module__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            used[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return used | {"defaults": (function.__defaults__, function.__kwdefaults__)}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
