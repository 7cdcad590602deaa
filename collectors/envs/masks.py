"""Action masks, in every form that Gymnasium's `Space.sample(mask=...)` takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.spaces import bounded
from trajectory_tools.schema.specs import Array, Layout, Spec

MASK = "action_mask"
EITHER = 2  # In the mask of a MultiBinary action, 0 and 1 each force that value.
_MAPPINGS = (dict, Mapping)  # The first is much quicker to test for.


class _Part(NamedTuple):
    """Where the mask of one leaf of the action is."""

    fields: list[str]
    columns: slice  # Of those fields, side by side.
    is_binary: bool = False  # Whether it has one entry of 0, 1 or EITHER for each element.


class MaskReader:
    """Matches the masks in an agent's records with the leaves of its action.

    A mask either has the structure of the action, or lists the values of all its integers in order.
    """

    def __init__(
        self, observation: Layout, fields: list[str], action: Layout, counts: list[list[int]]
    ) -> None:
        self._action, self._counts = action, counts
        self._specs: dict[str, Spec] = {}
        self._names: dict[str, str] = {}  # Below the mask, each ending in a slash.
        for field, name, spec in zip(fields, observation.names, observation.specs):
            if f"{name}/".startswith(f"{MASK}/"):
                self._specs[field] = spec
                self._names[field] = f"{name}/".removeprefix(f"{MASK}/")
        self.fields = list(self._specs)
        self._parts = self._by_structure() or self._in_order()

    def legal(self, records: Array) -> list[Array | None]:
        if self._parts is None:
            raise ValueError(
                f"the action mask has {self._size(self.fields)} entries for "
                f"{sum(map(sum, self._counts))} action values. Give it one for each value; or, for "
                "a MultiBinary action, an integer from 0 to 2 for each element."
            )
        return [None if part is None else _read(part, records) for part in self._parts]

    def everything_legal(self) -> dict[str, Array]:
        values = {field: np.ones(spec.shape, spec.dtype) for field, spec in self._specs.items()}
        for part in self._parts or ():
            if part is not None and part.is_binary:
                values[part.fields[0]][...] = EITHER
        return values

    def _size(self, fields: list[str]) -> int:
        return sum(self._specs[field].size for field in fields)

    def _by_structure(self) -> list[_Part | None] | None:
        parts: list[_Part | None] = []
        for name, spec, counts in zip(self._action.names, self._action.specs, self._counts):
            prefix = f"{name}/" if name else ""
            fields = [field for field in self.fields if self._names[field].startswith(prefix)]
            fields.sort(key=lambda field: _index_order(self._names[field]))
            if not fields:
                parts.append(None)
            elif self._size(fields) == sum(counts):
                parts.append(_Part(fields, slice(None)))
            elif len(fields) == 1 and _is_binary_mask(self._specs[fields[0]], spec, counts):
                parts.append(_Part(fields, slice(None), is_binary=True))
            else:
                return None
        matched = sum(len(part.fields) for part in parts if part is not None)
        return parts if matched == len(self.fields) else None

    def _in_order(self) -> list[_Part | None] | None:
        parts: list[_Part | None] = []
        column = 0
        for values in map(sum, self._counts):
            parts.append(_Part(self.fields, slice(column, column + values)) if values else None)
            column += values
        return parts if column == self._size(self.fields) else None


def _index_order(name: str) -> list[tuple[int, str]]:
    """Puts "2" before "10", also where a wrapper has made a tuple's indices into keys."""
    return [(len(key), key) if key.isdigit() else (0, key) for key in name.split("/")]


def _is_binary_mask(mask: Spec, action: Spec, counts: list[int]) -> bool:
    is_multi_binary = action.dtype in (np.int8, bool) and set(counts) == {2}
    holds_either = mask.dtype != bool and (mask.maximum is None or np.max(mask.maximum) >= EITHER)
    return bool(is_multi_binary and holds_either and mask.size == action.size)


def _read(part: _Part, records: Array) -> Array:
    columns = [records[field].reshape(len(records), -1) for field in part.fields]
    entries = (columns[0] if len(columns) == 1 else np.hstack(columns))[:, part.columns]
    if part.is_binary:
        return np.stack([entries != 1, entries != 0], axis=-1).reshape(len(records), -1)
    if entries.dtype.kind == "f" and (entries < 0).any():
        raise ValueError(
            f"expected an action mask of 1 for legal and 0 for illegal, found {entries.min()}"
        )
    allowed: Array = entries != 0
    return allowed


def mask_in(info: Any) -> Any:
    return info.get(MASK) if isinstance(info, _MAPPINGS) else None


def mask_spec(space: Any, mask: Any) -> Any:
    """The spec of a mask from an info. A part that is None gets the spec that it could have."""
    kinds = class_names(space)
    if "Dict" in kinds and (mask is None or isinstance(mask, Mapping)):
        mask = mask or {}
        if unknown := [key for key in mask if key not in space.spaces]:
            raise ValueError(
                f"the action mask has the keys {unknown}; expected those of the action, "
                f"{list(space.spaces)}"
            )
        specs = {key: mask_spec(part, mask.get(key)) for key, part in space.spaces.items()}
        return {key: spec for key, spec in specs.items() if spec not in ((), {})}
    if "Tuple" in kinds and mask is None:
        mask = (None,) * len(space.spaces)
    if "Tuple" in kinds and _has_parts(mask) and len(mask) == len(space.spaces):
        return tuple(map(mask_spec, space.spaces, mask))
    if mask is None:
        mask = _example_mask(space)
    if "MultiBinary" in kinds and not _has_parts(mask) and np.shape(mask) == space.shape:
        return bounded(space.shape, np.asarray(mask).dtype, 0, EITHER)
    return map_leaves(lambda part: bounded(part.shape, part.dtype, 0, 1), _as_arrays(mask))


def _has_parts(mask: Any) -> bool:
    """Whether it is a sequence of masks, and not one mask written as a sequence of numbers."""
    return isinstance(mask, tuple | list) and not any(map(np.isscalar, mask))


def _as_arrays(mask: Any) -> Any:
    if isinstance(mask, Mapping):
        return {key: _as_arrays(part) for key, part in mask.items()}
    if _has_parts(mask):
        return tuple(map(_as_arrays, mask))
    return () if mask is None else np.asarray(mask)


def _example_mask(space: Any) -> Any:
    def for_counts(counts: Any) -> Any:
        return tuple(map(for_counts, counts)) if np.ndim(counts) else np.ones(counts, np.int8)

    kinds = class_names(space)
    if "MultiBinary" in kinds:
        return np.ones(space.shape, np.int8)
    if "MultiDiscrete" in kinds:
        return for_counts(space.nvec)
    return for_counts(space.n) if "Discrete" in kinds else ()


def filled(mask: Any, everything: Any) -> Any:
    """The mask, with the parts of `everything` wherever it has None."""
    if mask is None:
        return everything
    if isinstance(everything, dict) and isinstance(mask, Mapping):
        return {key: filled(mask.get(key), part) for key, part in everything.items()}
    if isinstance(everything, tuple) and len(mask) == len(everything):
        return tuple(map(filled, mask, everything))
    return mask


def with_mask(observation: Any, mask: Any) -> dict[Any, Any]:
    """Moves an info's mask into the observation, which is all that policies and learners see."""
    if isinstance(observation, Mapping):
        return {**observation, MASK: mask}
    return {"observation": observation, MASK: mask}
