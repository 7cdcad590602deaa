"""Finds and reads the arrays of an HDF5 file, without ever leaving the file.

h5py's low-level calls are used, as its wrappers cost several times more than a short array does.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from trajectory_tools.disk import filesystem
from trajectory_tools.formats import episodic
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.specs import TEXT, Array, Spec, as_array

ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)
"""What h5py raises for a damaged file."""

_MOST_MEMBERS = 20_000
_MOST_DEPTH = 24
_MOST_SOFT_LINKS = 16
_SMALL_BYTES = 64 << 10  # Reading this costs about as much as opening its array again.
_MOST_HELD_BYTES = 64 << 20
_ARRAY_BYTES = 128  # What NumPy needs besides the values.


class Stored(NamedTuple):
    """An array whose first axis counts entries."""

    name: str  # Its path in the file.
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = TEXT  # As we hold it.
    fault: str = ""  # Why it cannot be read.
    is_ragged: bool = False  # Each entry is a vector of its own length.
    start: int | None = None  # Of its bytes in the file, if they lie there as NumPy has them.
    chunk_entries: int = 1
    values: Array | None = None  # If they were read when it was found.

    @property
    def spec(self) -> Spec:
        return _spec(self.shape[1:], self.dtype)

    def checked(self, count: int | None = None) -> "Stored":
        """Raises unless it has entries of one shape, and `count` of them."""
        if self.fault:
            raise ValueError(f"{self.name} {self.fault}")
        if self.is_ragged:
            raise ValueError(f"{self.name} has no fixed shape a step")
        if not self.shape or count not in (None, self.shape[0]):
            expected = "one entry a step" if count is None else f"{count:,} entries"
            raise ValueError(f"{self.name}: expected {expected}, found the shape {self.shape}")
        return self

    def fits(self, count: int) -> bool:
        return not self.fault and not self.is_ragged and self.shape[:1] == (count,)


_spec = functools.lru_cache(maxsize=1024)(Spec)


class Source:
    """A file as it was when first seen. It is open only while it is being read."""

    def __init__(self, path: str, among: int = 1) -> None:
        """It is one `among` several files that are opened together."""
        self.path, self.check = path, episodic.unchanged(path)
        self.most_bytes = filesystem.MOST_COMPRESSION * filesystem.size(path)
        self.room = _MOST_HELD_BYTES // among  # For small arrays, which are read as they are found.
        self._types: dict[Path, _Type] = {}  # Episodes mostly have those of the one before.

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        self.check()
        try:
            with h5py.File(self.path, "r") as file:
                yield file
        except Exception:  # A change to the file is the better explanation.
            self.check()
            raise
        self.check()

    def arrays(self, file: Any, name: str, without: Path | None = None) -> dict[Path, Stored]:
        """Those at or below a member of the file, by their paths from it."""
        found: dict[Path, Stored] = {}
        waiting: list[tuple[Any, Path, bool]] = [(file.id, (), False)]
        for _ in range(_MOST_MEMBERS):
            if not waiting:
                return found
            group, path, is_hard_link = waiting.pop()
            if len(path) > _MOST_DEPTH:
                break
            if path == without:
                continue
            full_name = "/".join((name, *path))
            if is_hard_link:
                member = h5py.h5o.open(group, path[-1].encode())
            else:
                member = follow(file, group, path[-1] if path else name)
            if member is None:
                fault = "is a link to nothing, or to another file. Links out are never followed"
                found[path] = Stored(full_name, fault=fault)
            elif isinstance(member, h5py.h5d.DatasetID):
                found[path] = self._described(full_name, member, self._type_of(member, path))
            elif isinstance(member, h5py.h5g.GroupID):
                waiting += [(member, (*path, key), hard) for key, hard in _links(member)[::-1]]
        raise ValueError(
            f"{name} is over the limit of {_MOST_MEMBERS:,} members, nested {_MOST_DEPTH} deep"
        )

    def _type_of(self, array: Any, path: Path) -> "_Type":
        in_file, known = array.get_type(), self._types.get(path)
        if known is None or not in_file.equal(known.in_file):
            known = self._types[path] = _Type.of(in_file)
        return known

    def _described(self, name: str, array: Any, kind: "_Type") -> Stored:
        shape, dtype, properties = array.shape, kind.dtype, array.get_create_plist()
        storage = properties.get_layout()
        if storage == h5py.h5d.VIRTUAL or properties.get_external_count():
            return Stored(name, fault="is stored in other files, which are never opened")
        if shape is None:
            return Stored(name, fault="has no values")
        if math.prod(shape) * dtype.itemsize > self.most_bytes:
            fault = f"claims the shape {shape}, which is more than the file can hold"
            return Stored(name, fault=fault)
        if dtype.kind in "SO" and h5py.check_string_dtype(dtype):
            return Stored(name, shape, TEXT)
        if dtype.kind == "O" and h5py.check_vlen_dtype(dtype):
            return Stored(name, shape, is_ragged=True)
        if dtype.kind not in "biufc":
            return Stored(name, fault=f"has the dtype {dtype}, and not numbers or strings")
        start, chunk_entries, values = None, 1, None
        if storage == h5py.h5d.CHUNKED:
            chunk_entries = properties.get_chunk()[0]
        elif storage == h5py.h5d.CONTIGUOUS and kind.is_plain and array.get_storage_size():
            start = array.get_offset()
        size = math.prod(shape) * dtype.itemsize + _ARRAY_BYTES
        if size <= min(self.room, _SMALL_BYTES):
            with contextlib.suppress(*ERRORS):  # If it is ever needed, that will say why.
                values = _whole(array, shape, kind.held)
                self.room -= size
        return Stored(name, shape, kind.held, "", False, start, chunk_entries, values)


class _Type(NamedTuple):
    in_file: Any
    dtype: np.dtype[Any]
    held: np.dtype[Any]  # As we hold its numbers.
    is_plain: bool  # Whether the file has them so too.

    @classmethod
    def of(cls, in_file: Any) -> "_Type":
        dtype = in_file.dtype
        held = np.dtype(dtype.newbyteorder("=").str)
        is_plain = dtype.kind in "iufc" and in_file == _in_memory(held)
        return cls(in_file.copy(), dtype, held, is_plain)


_in_memory = functools.cache(h5py.h5t.py_create)


def _whole(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    values = np.empty(shape, dtype)
    array.read(h5py.h5s.ALL, h5py.h5s.ALL, values, _in_memory(dtype))
    return values


def _links(group: Any) -> list[tuple[str, bool]]:
    """Each member's name, and whether its link is a hard one."""
    found: list[tuple[bytes, int]] = []
    group.links.iterate(lambda name, info: found.append((name, info.type)), info=True)
    # A name with a slash, which only damage makes, would be taken for a path.
    return [
        (name.decode(), kind == h5py.h5l.TYPE_HARD and b"/" not in name) for name, kind in found
    ]


def names_in(group: Any) -> list[str]:
    return [name for name, _ in _links(group)]


def follow(file: Any, group: Any, name: str) -> Any:
    """The member at a path from a group. None if it is absent, or in another file."""
    member, waiting, soft_links = group, name.encode().split(b"/"), 0
    while waiting:
        key = waiting.pop(0)
        if key in (b"", b"."):
            continue
        if not isinstance(member, h5py.h5g.GroupID) or not member.links.exists(key):
            return None
        kind = member.links.get_info(key).type
        if kind == h5py.h5l.TYPE_HARD:
            member = h5py.h5o.open(member, key)
        elif kind == h5py.h5l.TYPE_SOFT and soft_links < _MOST_SOFT_LINKS:
            target = member.links.get_val(key)
            waiting, soft_links = target.split(b"/") + waiting, soft_links + 1
            if target.startswith(b"/"):
                member = file.id
        else:
            return None
    return member


def attribute_names(group: Any) -> list[str]:
    found: list[bytes] = []
    h5py.h5a.iterate(group, found.append)
    return [name.decode(errors="surrogateescape") for name in found]


def group_at(file: Any, name: str) -> Any:
    """None if there is no such group in the file."""
    member = follow(file, file.id, name)
    return h5py.Group(member) if isinstance(member, h5py.h5g.GroupID) else None


def read(file: Any, stored: Stored, entries: slice | None = None) -> Array:
    """A run of entries, or all, of an array that has no fault."""
    if stored.values is not None:
        return np.array(stored.values if entries is None else stored.values[entries])
    try:
        array = h5py.h5d.open(file.id, stored.name.encode())
        if stored.dtype == TEXT:
            values = h5py.Dataset(array)[() if entries is None else entries]
            return np.asarray(values) if stored.is_ragged else as_array(values)
        if entries is None or (entries.start, entries.stop) == (0, stored.shape[0]):
            return _whole(array, stored.shape, stored.dtype)
        return np.asarray(h5py.Dataset(array)[entries], stored.dtype)
    except ERRORS as error:
        raise ValueError(f"{stored.name} cannot be read ({error})") from None
