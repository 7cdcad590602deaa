"""Notices when a Python value that a trace or a pickle has copied changes."""

import contextlib
import numbers
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trajectory_tools.collectors.policies.contents import CONTAINERS, MOST_ENTRIES, Contents, Part

_MOST_COMPARED_BYTES = 1 << 22  # Of an array.


class Watch:
    """Remembers the values of some parts as they are now."""

    def __init__(self, watched: Iterable[Part]) -> None:
        self._known = [(part, _snapshot(part.value)) for part in watched]
        self._reads = [part.read for part, _ in self._known]
        self._values = [part.value for part, _ in self._known]
        self._arrays = [(part.value, old) for part, old in self._known if isinstance(old, bytes)]
        self._containers = [part.value for part, old in self._known if isinstance(old, int)]
        self._lengths = list(map(len, self._containers))

    def changes(self) -> list[Part]:
        with contextlib.suppress(Exception):  # The usual case can be told more quickly.
            if (
                all(map(operator.is_, map(operator.call, self._reads), self._values))
                and list(map(len, self._containers)) == self._lengths
                and all(_snapshot(array) == old for array, old in self._arrays)
            ):
                return []
        return [part for part, old in self._known if not _is_same(part, old)]


def is_too_large(value: Any) -> bool:
    """Whether a change inside it would pass unseen."""
    if isinstance(value, np.ndarray):
        return value.nbytes > _MOST_COMPARED_BYTES
    return isinstance(value, CONTAINERS) and len(value) > MOST_ENTRIES


def _snapshot(value: Any) -> bytes | int | None:
    if isinstance(value, np.ndarray) and not is_too_large(value):
        return value.tobytes()
    return len(value) if isinstance(value, CONTAINERS) else None


def _is_same(part: Part, snapshot: bytes | int | None) -> bool:
    value = part.current()
    if isinstance(snapshot, bytes):
        return _snapshot(value) == snapshot
    if snapshot is not None:
        return value is part.value and len(value) == snapshot
    if value is part.value:
        return True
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
