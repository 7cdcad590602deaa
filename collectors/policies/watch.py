"""Notices when a Python value that a trace or a pickle has copied changes."""

import contextlib
import numbers
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from isal import isal_zlib

from trajectory_tools.collectors.policies.contents import (
    CONTAINERS,
    MOST_DEPTH,
    MOST_ENTRIES,
    Contents,
    Part,
)

_LARGE_BYTES = 1 << 22  # Of an array.


class Watch:
    """Remembers the values of some parts as they are now."""

    def __init__(self, watched: Iterable[Part]) -> None:
        self._known = [(part, _snapshot(part.value)) for part in watched]
        self._reads = [part.read for part, _ in self._known]
        self._values = [part.value for part, _ in self._known]
        self._mutable = [(part.value, old) for part, old in self._known if old is not None]

    def changes(self) -> list[Part]:
        with contextlib.suppress(Exception):  # The usual case can be told more quickly.
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                if all(_snapshot(value) == old for value, old in self._mutable):
                    return []
        return [part for part, old in self._known if not _is_same(part, old)]


def is_large(value: Any) -> bool:
    """Whether it is a table of data, which is compared by a checksum."""
    if isinstance(value, np.ndarray):
        return value.nbytes > _LARGE_BYTES
    return isinstance(value, CONTAINERS) and len(value) > MOST_ENTRIES


def _snapshot(value: Any) -> Hashable:
    """What must stay equal inside a value. A short container's entries are parts of their own."""
    if isinstance(value, np.ndarray):
        return _checksum(value) if is_large(value) else value.tobytes()
    if isinstance(value, CONTAINERS):
        return _checksum(value) if is_large(value) else len(value)
    return None


def _checksum(value: Any, depth: int = 0) -> int:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return int(isal_zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8)))
    if isinstance(value, numbers.Number | str | bytes):
        return hash(repr(value))  # Python gives -1 and -2 one hash.
    if depth < MOST_DEPTH and isinstance(value, (*CONTAINERS, np.ndarray)):
        entries = value.items() if isinstance(value, Mapping) else value
        return hash(tuple(_checksum(entry, depth + 1) for entry in entries))
    return id(value)


def _is_same(part: Part, snapshot: Hashable) -> bool:
    value = part.current()
    if isinstance(part.value, np.ndarray):
        return isinstance(value, np.ndarray) and _snapshot(value) == snapshot
    if value is part.value:
        return _snapshot(value) == snapshot
    return isinstance(value, numbers.Number | str) and bool(np.all(value == part.value))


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
