"""Notices when a Python value that a trace or a pickle has copied changes."""

import contextlib
import copy
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from isal import isal_zlib

from trajectory_tools.collectors.policies.contents import (
    CONTAINERS,
    MOST_ENTRIES,
    Contents,
    Part,
    is_plain,
)

_LARGE_BYTES = 1 << 22  # Of an array.
_IsSame = Callable[[Any], bool]


class Watch:
    """Remembers the values of some parts as they are now."""

    def __init__(self, watched: Iterable[Part]) -> None:
        self._known = [(part, _comparison(part.value)) for part in watched]
        self._reads = [part.read for part, _ in self._known]
        self._values = [part.value for part, _ in self._known]
        self._mutable = [
            (part.value, is_same)
            for part, is_same in self._known
            if isinstance(part.value, (np.ndarray, *CONTAINERS))
        ]

    def changes(self) -> list[Part]:
        with contextlib.suppress(Exception):  # The usual case can be told more quickly.
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                if all(is_same(value) for value, is_same in self._mutable):
                    return []
        return [part for part, is_same in self._known if not is_same(part.current())]


def is_large(value: Any) -> bool:
    """Whether it is a table of data, and not a few settings."""
    if isinstance(value, np.ndarray):
        return value.nbytes > _LARGE_BYTES
    return isinstance(value, CONTAINERS) and len(value) > MOST_ENTRIES


def _comparison(old: Any) -> _IsSame:
    """A test of whether a later value is what this one is now."""
    if isinstance(old, np.ndarray):
        fingerprint = _fingerprint(old)
        return lambda new: isinstance(new, np.ndarray) and _fingerprint(new) == fingerprint
    if is_large(old):
        return _table_comparison(old)
    if isinstance(old, CONTAINERS):  # Its entries are parts of their own.
        length = len(old)
        return lambda new: new is old and len(new) == length
    return lambda new: (
        new is old or (isinstance(new, numbers.Number | str) and bool(np.all(new == old)))
    )


def _fingerprint(array: np.ndarray[Any, Any]) -> bytes | int:
    if is_large(array) and not array.dtype.hasobject:
        return int(isal_zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
    return array.tobytes()


def _table_comparison(old: Any) -> _IsSame:
    """Compares a long container's plain entries with a copy. The others are parts of their own."""

    def keys() -> Any:
        return list(old) if isinstance(old, Mapping) else len(old)

    def entries() -> Iterable[Any]:
        return old.values() if isinstance(old, Mapping) else old

    are_plain = list(map(is_plain, entries()))
    saved = keys(), copy.deepcopy(list(itertools.compress(entries(), are_plain)))

    def is_same(new: Any) -> bool:
        with contextlib.suppress(TypeError, ValueError):  # A number has become an array.
            return new is old and (keys(), list(itertools.compress(entries(), are_plain))) == saved
        return False

    return is_same


@contextlib.contextmanager
def tracing(model: object, watched: list[Part]) -> Iterator[None]:
    """Adds the parts that the trace holds. Those that a call itself changes are left out."""
    before = Contents(model)
    watch = Watch(before.parts)
    yield
    changed = watch.changes()
    for part in changed:
        is_count = type(part.value) in (int, float) and type(part.current()) in (int, float)
        if is_count and before.reads[part.path.rpartition("/")[2]] > 0:
            raise ValueError(
                f"a call changes {part.path} and uses it, but a compiled policy runs its Python "
                "once. Hold the value in a variable, or pass compile=False."
            )
    inside = tuple(f"{part.path}/" for part in changed)
    watched += [part for part in Contents(model).parts if not f"{part.path}/".startswith(inside)]
