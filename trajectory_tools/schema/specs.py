"""Nests of specs, and the check of values against them. Imports no TensorFlow."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import optree
from numpy.typing import ArrayLike, NDArray

from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, map_leaves, path_name

if np.dtype(int) != np.int64:  # Ids and offsets would overflow without a word.
    raise ImportError(
        "trajectory-tools needs NumPy's default integer to have 64 bits. On Windows, install "
        "NumPy 2 and TensorFlow 2.18 or later."
    )


class HasShapeAndDtype(Protocol):
    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


Array = NDArray[Any]
Nest: TypeAlias = ArrayLike | Mapping[Any, "Nest"] | Sequence["Nest"]
"""Arrays or tensors, alone or in dicts, tuples and namedtuples."""
SpecNest: TypeAlias = HasShapeAndDtype | Mapping[Any, "SpecNest"] | Sequence["SpecNest"]
"""Tensor specs or array specs, in such a nest."""
T = TypeVar("T")
TEXT = np.dtype(object)
STRING_OVERHEAD = sys.getsizeof(b"")


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """One field of one row. Strings have the dtype `object` and are held as bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    minimum: Any = None
    maximum: Any = None
    name: str | None = None

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def zeros(self, outer: tuple[int, ...]) -> Array:
        """Zeros, or empty strings, with these leading axes."""
        if self.is_text:
            return np.full(outer + self.shape, b"", TEXT)
        return np.zeros(outer + self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{'string' if self.is_text else self.dtype}{list(self.shape)}"


def as_spec(spec: Any) -> Spec:
    """Converts a tensor spec or an array spec."""
    if not hasattr(spec, "shape") or not hasattr(spec, "dtype"):
        raise TypeError(f"expected a spec with a shape and a dtype, found {spec!r}")
    if any(size is None for size in spec.shape):
        raise ValueError(f"every dimension of a stored field must be known, found {spec!r}")
    dtype = np.dtype(getattr(spec.dtype, "as_numpy_dtype", spec.dtype))
    return Spec(
        tuple(int(size) for size in spec.shape),
        TEXT if dtype.kind in "SU" else dtype,
        getattr(spec, "minimum", None),
        getattr(spec, "maximum", None),
        getattr(spec, "name", None),
    )


def as_array(value: Any) -> Array:
    """A value as NumPy, with strings as bytes."""
    array = np.asarray(value, object) if isinstance(value, bytes) else np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    texts = array.ravel().tolist()
    if not all(isinstance(text, str | bytes) for text in texts):
        raise ValueError("expected numbers or strings, found other Python objects")
    texts = [text.encode() if isinstance(text, str) else text for text in texts]
    return np.array(texts, object).reshape(array.shape)


def text_bytes(texts: Array) -> int:
    """The memory that strings take, beyond the pointers to them."""
    return sum(map(len, texts.flat)) + texts.size * STRING_OVERHEAD


class Layout:
    """A nest of specs, flattened once."""

    def __init__(self, spec: Any) -> None:
        self.spec = map_leaves(as_spec, spec)
        self.paths = [path for path, _ in nests.walk(self.spec)]
        self.names = [path_name(path) for path in self.paths]
        self.specs: list[Spec] = optree.tree_leaves(self.spec)
        self._tree = optree.tree_structure(self.spec)
        self.unflatten: Callable[[Any], Any] = self._tree.unflatten
        self.row_bytes = sum(spec.nbytes for spec in self.specs)
        self.text_fields = [i for i, spec in enumerate(self.specs) if spec.is_text]
        self._description = {name: str(spec) for name, spec in zip(self.names, self.specs)}
        self._under: dict[Path, list[int]] = {}
        self._signatures: dict[tuple[int, ...], list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.spec,)

    @classmethod
    def of(cls, rows: Any, outer_rank: int = 1) -> "Layout":
        """The layout of values that have `outer_rank` leading axes."""

        def spec_of(value: Any) -> Spec:
            value = value if hasattr(value, "dtype") else as_array(value)
            return as_spec(Spec(tuple(value.shape)[outer_rank:], value.dtype))

        return cls(map_leaves(spec_of, rows))

    def under(self, *prefix: Any) -> list[int]:
        """The positions of the leaves below a path."""
        if prefix not in self._under:
            depth = len(prefix)
            self._under[prefix] = [i for i, path in enumerate(self.paths) if path[:depth] == prefix]
        return list(self._under[prefix])

    def nbytes(self, leaves: list[Array]) -> int:
        """The memory that rows take, with strings at their real size."""
        texts = sum(text_bytes(leaves[field]) for field in self.text_fields)
        return len(leaves[0]) * self.row_bytes + texts

    def only(self, *parts: str) -> "Layout":
        """A layout of just these parts of a row, with the same names for their fields."""
        entries = nests.children(self.spec) or {}
        return Layout({part: entries[part] for part in parts if part in entries})

    def describe(self) -> dict[str, str]:
        return self._description

    def difference(self, other: "Layout") -> str | None:
        """Says where `other` departs from this layout. Bounds do not count."""
        expected, found = self._description, other._description
        for name in () if expected == found else expected | found:
            if expected.get(name) != found.get(name):
                return (
                    f"field {name!r}: expected {expected.get(name, 'no such field')}, "
                    f"found {found.get(name, 'no such field')}"
                )
        return None

    def arranged(self, leaves: list[T], other: "Layout") -> list[T]:
        """The leaves of a layout with no `difference` from this one, in this one's order.

        A dict has its fields in sorted order, and a namedtuple in its own.
        """
        if other.names == self.names:
            return leaves
        by_name = dict(zip(other.names, leaves))
        if not len(by_name) == len(leaves) == len(self.names):
            raise ValueError(f"the fields {other.names} cannot be told apart by name. Rename one.")
        return [by_name[name] for name in self.names]

    def leaves(self, nest: Any) -> list[Any]:
        """Flattens by key, never by position. Raises ValueError on another structure."""
        try:
            return self._tree.flatten_up_to(nest)
        except ValueError:
            return list(nests.leaves_like(self.spec, nest))

    def flatten(self, rows: Any) -> list[Array]:
        """The leaves of rows that share one leading axis, or a ValueError that names the field."""
        leaves = self.leaves(rows)
        try:
            found = [(type(leaf), leaf.dtype, leaf.shape) for leaf in leaves]
            if found == self._signatures[leaves[0].shape[:1]]:
                return leaves
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        arrays = [self._array(i, leaf) for i, leaf in enumerate(leaves)]
        outer = arrays[0].shape[:1]
        self.check_shapes([array.shape for array in arrays])
        if not self.text_fields and len(self._signatures) < 64:
            self._signatures[outer] = [(np.ndarray, s.dtype, outer + s.shape) for s in self.specs]
        return arrays

    def check_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        for name, spec, shape in zip(self.names, self.specs, shapes):
            outer = shapes[0][:1] or ("rows",)
            if shape != outer + spec.shape:
                raise ValueError(
                    f"field {name!r}: expected shape {(*outer, *spec.shape)}, found {shape}. "
                    "Give every field one leading axis of rows, then the shape in its spec."
                )

    def check_dtype(self, index: int, dtype: np.dtype[Any]) -> None:
        expected = self.specs[index].dtype
        if dtype != expected:
            raise ValueError(
                f"field {self.names[index]!r}: expected dtype {expected}, found {dtype}. "
                "Cast the value, or change the spec."
            )

    def _array(self, index: int, leaf: Any) -> Array:
        dtype = self.specs[index].dtype
        try:
            array = as_array(leaf)
        except ValueError as error:
            raise ValueError(f"field {self.names[index]!r}: {error}") from None
        if not hasattr(leaf, "dtype") and np.can_cast(array.dtype, dtype, "same_kind"):
            array = np.asarray(leaf, dtype) if dtype != TEXT else array  # Python numbers.
        self.check_dtype(index, array.dtype)
        return array
