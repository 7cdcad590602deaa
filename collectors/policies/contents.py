"""What a policy is made of, and whether any of it has changed.

A trace, like a pickle, copies the Python values that a policy reads. Nothing tells the copy when
one changes, so they are listed here and compared.
"""

import functools
import inspect
import numbers
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors import tf_agents_internals
from trajectory_tools.collectors.policies.bound import Policy

_LIBRARIES = {"keras", "tf_keras", "tensorflow", "tensorflow_probability", "tf_agents", "numpy"}
_LIBRARIES |= {"torch", "jax", "gymnasium", "trajectory_tools", *sys.stdlib_module_names}
_ENTRY_POINTS = {"__call__", "call", "_action", "_distribution", "_get_initial_state"}
_MOST_DEPTH = 24
_MOST_ENTRIES = 256  # Of a list or dict. A longer one is data, and is compared by identity.
_MOST_COMPARED = 1 << 22  # Likewise, the bytes of an array.
_GONE = object()


class Part(NamedTuple):
    path: str
    value: Any
    owner: Any
    read: Callable[[], Any]  # What stands in its place now.


def is_variable(value: object) -> bool:
    return hasattr(value, "assign") and hasattr(value, "numpy") and not isinstance(value, type)


def is_module(value: object) -> bool:
    """A layer, a model, a TF-Agents policy, or any `tf.Module`."""
    return isinstance(value, tf.Module) or hasattr(type(value), "non_trainable_weights")


def parts(root: Any, name: str = "policy") -> list[Part]:
    """The object, and all that calling it can read: attributes, entries, closures and globals."""
    found = [Part(name, root, None, lambda: root)]
    seen, names = set(), set(_ENTRY_POINTS)

    def visit(node: Any, path: str, depth: int) -> None:
        if id(node) in seen or depth > _MOST_DEPTH:
            return
        seen.add(id(node))
        for key, read in _children(node, names):
            value = _current(read)
            if value is not _GONE:
                found.append(Part(f"{path}/{key}", value, node, read))
                visit(value, f"{path}/{key}", depth + 1)

    visit(root, name, 0)
    return found


def _current(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (LookupError, ValueError):  # Deleted, or a cell that is not yet assigned.
        return _GONE


def _is_from_library(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


_Children = Iterator[tuple[Any, Callable[[], Any]]]


def _entries(container: Any, keys: Iterable[Any]) -> _Children:
    return ((key, functools.partial(operator.getitem, container, key)) for key in list(keys))


def _children(node: Any, names: set[str]) -> _Children:
    """`names` gathers the names that the user's code mentions. Other attributes are not read."""
    if is_variable(node) or tf.is_tensor(node):
        return
    if isinstance(node, list | tuple | Mapping):
        if len(node) <= _MOST_ENTRIES:
            yield from _entries(node, node if isinstance(node, Mapping) else range(len(node)))
    elif inspect.isfunction(node):
        yield from _used_by(node, names)
    elif inspect.ismethod(node):
        yield from _entries(
            {"function": node.__func__, "self": node.__self__}, ["function", "self"]
        )
    elif isinstance(node, functools.partial):
        yield from _entries([node.func, node.args, node.keywords], range(3))
    elif isinstance(node, type | types.ModuleType):
        return
    elif hasattr(type(node), "python_function"):
        yield from _entries({"function": node.python_function}, ["function"])
    elif isinstance(node, Policy):
        yield from _entries(vars(node), vars(node))
    elif hasattr(node, "__dict__"):
        yield from _attributes(node, names)


def _used_by(function: Any, names: set[str]) -> _Children:
    if not _is_from_library(function):
        mentioned = set(_mentioned(function.__code__))
        names |= mentioned
        yield from _entries(function.__globals__, sorted(mentioned & function.__globals__.keys()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield name, functools.partial(getattr, cell, "cell_contents")
        yield from _entries([function.__defaults__, function.__kwdefaults__], range(2))
    elif hasattr(function, "__wrapped__"):
        yield from _entries(vars(function), ["__wrapped__"])


def _mentioned(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _mentioned(constant)


def _attributes(node: Any, names: set[str]) -> _Children:
    members = {
        name: getattr(member, "fget", member)
        for base in reversed(type(node).__mro__)
        if not _is_from_library(base)
        for name, member in vars(base).items()
    }
    is_users = bool(members) or isinstance(node, types.SimpleNamespace)
    while due := sorted(names & members.keys()):  # Each method may mention further ones.
        yield from _entries({name: members.pop(name) for name in due}, due)
    kept = [
        name
        for name, value in vars(node).items()
        if (is_users and name in names) or (is_module(node) and _shapes_outputs(value))
    ]
    scheduled = tf_agents_internals.strength_attribute(node)
    yield from _entries(vars(node), [name for name in kept if name != scheduled])


def _shapes_outputs(value: Any) -> bool:
    """Tells a library's settings and sublayers from its bookkeeping."""
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], float) or is_module(value[0]))
    if inspect.isfunction(value):
        return not _is_from_library(value)
    is_constant = tf.is_tensor(value) and hasattr(value, "numpy") and not is_variable(value)
    is_table = hasattr(type(value), "resource_handle")
    return is_constant or is_table or is_module(value) or isinstance(value, float | np.ndarray)


class Watch:
    """Remembers the values of some parts as they are now."""

    def __init__(self, watched: Iterable[Part]) -> None:
        self._known = [(part, _snapshot(part.value)) for part in watched]

    def changes(self) -> list[Part]:
        return [part for part, old in self._known if not _is_same(part, old)]

    def forget(self, forgotten: list[Part]) -> None:
        paths = {part.path for part in forgotten}
        self._known = [known for known in self._known if known[0].path not in paths]


def _snapshot(value: Any) -> bytes | None:
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_COMPARED:
        return value.tobytes()
    return None


def _is_same(part: Part, snapshot: bytes | None) -> bool:
    value = _current(part.read)
    if snapshot is not None:
        return _snapshot(value) == snapshot
    if value is part.value:
        return True
    return isinstance(value, numbers.Number | str) and bool(np.all(value == part.value))
