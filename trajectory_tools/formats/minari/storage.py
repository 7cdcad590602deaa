"""Minari's episodes, an array at a time. Its own classes read all of an episode or none of it."""

import abc
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.formats.hdf5.arrays import Source, Stored
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.specs import Array

_DESCRIPTION_BYTES = 512
BOOKKEEPING = ("id", "total_steps")


class StoredEpisode(abc.ABC):
    arrays: dict[Path, Stored]  # By their places.

    @abc.abstractmethod
    def read(self, place: Path) -> Array: ...

    @abc.abstractmethod
    def attributes(self) -> dict[str, Any]: ...


class Storage(abc.ABC):
    path: str
    check: Callable[[], None]  # That it has not changed.

    @abc.abstractmethod
    def place(self, path: Path) -> Path:
        """Where a leaf of a space is stored."""

    @abc.abstractmethod
    def numbers(self) -> list[int]:
        """Of the episodes that are there."""

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[Callable[[int], StoredEpisode]]: ...


class Hdf5Storage(Storage):
    def __init__(self, path: str) -> None:
        self._source = Source(path)
        self.path, self.check = path, self._source.check
        self._found: dict[int, dict[Path, Stored]] = {}  # As many as the source has room for.

    def place(self, path: Path) -> Path:
        return _place(path)

    def numbers(self) -> list[int]:
        try:
            with self._source.opened() as file:
                names = arrays.names_in(file.id)
        except arrays.ERRORS as error:
            raise ValueError(f"{self.path} is damaged: {error}") from None
        matches = (re.fullmatch(r"episode_(0|[1-9]\d*)", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[int], StoredEpisode]]:
        with self._source.opened() as file:
            yield lambda number: _Hdf5Episode(file, number, self._arrays(file, number))

    def _arrays(self, file: Any, number: int) -> dict[Path, Stored]:
        if (found := self._found.get(number)) is None:
            found = self._source.arrays(file, f"episode_{number}", without=("truncations",))
            if self._source.room > 0:
                self._source.room -= len(found) * _DESCRIPTION_BYTES
                self._found[number] = found
        return found


@functools.lru_cache(maxsize=1024)
def _place(path: Path) -> Path:
    keys = [f"_index_{key}" if isinstance(key, int) else key for key in path]
    return tuple("/".join(keys).split("/"))


class _Hdf5Episode(StoredEpisode):
    def __init__(self, file: Any, number: int, found: dict[Path, Stored]) -> None:
        self._file, self._name, self.arrays = file, f"episode_{number}", found

    def read(self, place: Path) -> Array:
        return arrays.read(self._file, self.arrays[place])

    def attributes(self) -> dict[str, Any]:
        group = arrays.group_at(self._file, self._name)
        names = [name for name in arrays.attribute_names(group.id) if name not in BOOKKEEPING]
        found = {name: group.attrs[name] for name in names}
        if "seed" in found:
            with contextlib.suppress(TypeError, ValueError):
                found["seed"] = int(found["seed"])
        return found
