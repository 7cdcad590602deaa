"""What a policy is made of: all that calling it can read.

A trace, like a pickle, copies the Python values that a policy reads, and nothing tells the copy
when one changes. This list lets `watch.py` notice. It only ever leads to a new trace or an error.
"""

import collections
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors import tf_agents_internals
from trajectory_tools.collectors.policies.bound import Policy

MOST_ENTRIES = 256  # Of a list or dict. In a longer one, plain data makes no parts of its own.
GONE = object()
CONTAINERS = (list, tuple, collections.deque, Mapping)

_SCALARS = (int, float, str, bytes, type(None), np.number, np.bool_)
_LIBRARIES = {"keras", "tf_keras", "tensorflow", "tensorflow_probability", "tf_agents", "numpy"}
_LIBRARIES |= {"torch", "jax", "gymnasium", "trajectory_tools", *sys.stdlib_module_names}
_ENTRY_POINTS = ("__call__", "call", "forward", "_action", "_distribution", "_get_initial_state")
_MOST_DEPTH = 24
_Children = Iterator[tuple[Any, Callable[[], Any]]]


class Part(NamedTuple):
    path: str
    value: Any
    owner: Any
    read: Callable[[], Any]  # What stands in its place now.

    def current(self) -> Any:
        try:
            return self.read()
        except Exception:  # It has been deleted, or is a property that fails.
            return GONE


def is_variable(value: object) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def is_module(value: object) -> bool:
    """A layer, a model, a TF-Agents policy, or any `tf.Module`."""
    if isinstance(value, CONTAINERS):  # Those that a module wraps have weights too.
        return False
    return isinstance(value, tf.Module) or hasattr(type(value), "non_trainable_weights")


def is_plain(value: object, depth: int = 0) -> bool:
    """Whether it is a number or a string, or a built-in container of nothing else."""
    if isinstance(value, _SCALARS):
        return True
    if depth > _MOST_DEPTH or not isinstance(value, list | tuple | dict):
        return False
    entries = value.values() if isinstance(value, dict) else value
    return all(is_plain(entry, depth + 1) for entry in entries)


def parts(root: Any, name: str = "policy") -> list[Part]:
    return Contents(root, name).parts


class Contents:
    """An object with its entries, closures and globals, and the attributes that its code names."""

    def __init__(self, root: Any, name: str = "policy") -> None:
        self.attributes = set(_ENTRY_POINTS)
        self.reads = collections.Counter[str]()  # Of each name, less the writes.
        self._functions: set[Any] = set()
        known = 0
        while known != len(self.attributes):  # Code that is found later may name more of an object.
            known, self._seen = len(self.attributes), set[int]()
            self.parts = [Part(name, root, None, lambda: root)]
            self._visit(root, name, 0)

    def _visit(self, node: Any, path: str, depth: int) -> None:
        if id(node) in self._seen or depth > _MOST_DEPTH:
            return
        self._seen.add(id(node))
        for key, read in self._children(node):
            part = Part(f"{path}/{key}", None, node, read)
            if (value := part.current()) is not GONE:
                self.parts.append(part._replace(value=value))
                self._visit(value, part.path, depth + 1)

    def _children(self, node: Any) -> _Children:
        if isinstance(node, int | float | str | np.ndarray | None) or is_variable(node):
            return
        if isinstance(node, tf.Tensor):
            return
        if isinstance(node, CONTAINERS):
            entries = node.items() if isinstance(node, Mapping) else enumerate(node)
            is_short = len(node) <= MOST_ENTRIES
            keys = [key for key, entry in entries if is_short or not is_plain(entry)]
            yield from _entries(node, keys)
        elif inspect.isfunction(node):
            yield from self._used_by(node)
        elif inspect.ismethod(node):
            yield "function", lambda: node.__func__
            yield "self", lambda: node.__self__
        elif isinstance(node, functools.partial):
            yield from _entries([node.func, node.args, node.keywords], range(3))
        elif isinstance(node, type | types.ModuleType):
            if not _is_from_library(node):
                yield from _entries(vars(node), sorted(self.attributes & vars(node).keys()))
        elif hasattr(type(node), "python_function"):
            function = node.python_function
            yield "function", lambda: function
        elif isinstance(node, Policy):
            yield from _entries(vars(node), vars(node))
        else:
            yield from self._attributes_of(node)

    def _used_by(self, function: Any) -> _Children:
        if _is_from_library(function):
            yield from _entries(vars(function), vars(function).keys() & {"__wrapped__"})
            return
        loaded = _names_in(function.__code__)
        if function not in self._functions:
            self._functions.add(function)
            self.attributes |= loaded.attributes
            self.reads.update(loaded.reads)
        yield from _entries(
            function.__globals__, sorted(loaded.globals & function.__globals__.keys())
        )
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield name, functools.partial(getattr, cell, "cell_contents")
        yield from _entries([function.__defaults__, function.__kwdefaults__], range(2))

    def _attributes_of(self, node: Any) -> _Children:
        own = getattr(node, "__dict__", {})
        names = self.attributes & own.keys()
        if is_module(node):
            names |= {name for name, value in own.items() if _is_setting(node, name, value)}
        if strength := tf_agents_internals.strength_attribute(node):
            # A schedule is called at each tick, and never traced.
            names = names - {strength} if callable(own[strength]) else names | {strength}
        yield from _entries(own, sorted(names))
        members = {
            name: (vars(base)[name], _is_from_library(base))
            for base in reversed(type(node).__mro__)
            for name in sorted(self.attributes & vars(base).keys() - own.keys())
        }
        for name, (member, is_librarys) in members.items():
            code = (
                member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            )
            read = functools.partial(getattr, node, name)
            if not is_librarys and (callable(code) or hasattr(type(code), "python_function")):
                yield from _entries({name: code}, [name])
            elif not is_librarys or (not is_module(node) and _is_steady(member, read)):
                yield name, read


def _entries(container: Any, keys: Iterable[Any]) -> _Children:
    return ((key, functools.partial(operator.getitem, container, key)) for key in list(keys))


def _is_from_library(definition: Any) -> bool:
    if isinstance(definition, types.ModuleType):
        is_installed = "-packages" in str(vars(definition).get("__file__"))
        return is_installed or definition.__name__.partition(".")[0] in _LIBRARIES
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def _is_steady(member: Any, read: Callable[[], Any]) -> bool:
    """Whether it is a property such as `driver.steps`, and not one that makes a new object."""
    if not isinstance(member, property):
        return False
    part = Part("", None, None, read)
    return part.current() is part.current()


def _is_setting(module: Any, name: str, value: Any) -> bool:
    """Tells a library's settings and sublayers from its bookkeeping."""
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], float) or is_module(value[0]))
    if isinstance(value, int) or inspect.isfunction(value):
        is_users = inspect.isfunction(value) and not _is_from_library(value)
        return is_users or not (name.startswith("_") or hasattr(type(module), "fit"))
    is_constant = isinstance(value, tf.Tensor) and hasattr(value, "numpy")
    is_table = hasattr(type(value), "resource_handle")
    return is_constant or is_table or is_module(value) or isinstance(value, float | np.ndarray)


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    reads: collections.Counter[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(), collections.Counter())
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind == "LOAD_GLOBAL":
            names.globals.add(name)
        elif kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            names.attributes.add(name)
        if kind in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF"):
            names.reads[name] += 1
        elif kind in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            names.reads[name] -= 1
    for inner in filter(inspect.iscode, code.co_consts):
        for ours, theirs in zip(names, _names_in(inner)):
            ours.update(theirs)  # type: ignore[attr-defined]
    return names
