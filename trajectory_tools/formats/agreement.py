"""One spec for episodes that each store their own arrays, and what becomes of those that differ."""

import collections
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

from trajectory_tools.schema.display import counted
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store import encoded

Key = TypeVar("Key", bound=Hashable)
"""Names an episode."""


class Faults:
    """Raises at the first bad episode. With `salvage` it counts them, for one warning."""

    def __init__(self, salvage: bool) -> None:
        self._salvage, self._first = salvage, ""
        self._counts = collections.Counter[str]()

    def add(self, where: str, fault: object, noun: str, count: int = 1) -> None:
        described = f"{where}: {str(fault).rstrip('.')}"
        if not self._salvage:
            raise ValueError(f"{described}. salvage=True leaves out this {noun}.") from None
        self._first = self._first or described
        self._counts[noun] += count

    def nothing_left(self, where: str) -> ValueError:
        if not self._first:
            return ValueError(f"{where} has no episode")
        return ValueError(f"no episode can be read. The first fault is in {self._first}.")

    def warn(self) -> None:
        if self._counts:
            amount = " and ".join(counted(count, noun) for noun, count in self._counts.items())
            message = f"leaving out {amount} as damaged or incomplete. The first is {self._first}."
            warnings.warn(message, stacklevel=2)


def misfits(episodes: Mapping[Key, Mapping[Path, Spec]]) -> dict[Key, str]:
    """The episodes whose fields are not those of the most, each with how it differs."""
    forms = {
        key: frozenset((path, _form(spec)) for path, spec in specs.items())
        for key, specs in episodes.items()
    }
    counts = collections.Counter(forms.values())
    if len(counts) < 2:
        return {}
    usual = max(counts, key=lambda form: (counts[form], len(form)))
    model = next(episodes[key] for key, form in forms.items() if form == usual)
    found = {}
    for key, form in forms.items():
        if form != usual:
            path = min((path for path, _ in form ^ usual), key=path_name)
            found[key] = (
                f"field {path_name(path)!r} has no fixed shape and dtype: it is "
                f"{episodes[key].get(path, 'absent')} here, and {model.get(path, 'absent')} in "
                f"{counted(counts[usual], 'other episode')}"
            )
            if path[0].startswith("observation") and len(path) > 1:
                found[key] += ". fields= can leave out the field"
    return found


def _form(spec: Spec) -> Hashable:
    """What widening cannot mend. Images of integers and of floats have different scales."""
    return spec.shape, spec.dtype.kind if encoded.is_large(spec) else spec.is_text


def widened(
    episodes: Mapping[Key, Mapping[Path, Spec | None]],
    path: Path,
    read: Callable[[Key, Path], Array],
) -> Spec:
    """The spec that holds a field of every episode without loss. None marks an unusable array."""
    specs = {}
    for key, fields in episodes.items():
        if path not in fields:
            raise ValueError("some episodes lack it")
        if (spec := fields[path]) is None:
            raise ValueError("it is not one value of a fixed shape a step")
        specs[key] = spec
    distinct = list({(spec.shape, spec.dtype): spec for spec in specs.values()}.values())
    first = distinct[0]
    for other in distinct[1:]:
        if (other.shape, other.is_text) != (first.shape, first.is_text):
            raise ValueError(f"it is both {first} and {other}")
    dtype = np.result_type(*(spec.dtype for spec in distinct))
    for key, spec in specs.items():
        if dtype.kind in "fc" and spec.dtype.kind in "iu" and spec.dtype.itemsize == 8:
            values = read(key, path)
            with np.errstate(invalid="ignore"):
                is_exact = np.array_equal(values.astype(np.float64).astype(values.dtype), values)
            if not is_exact:
                raise ValueError(f"its dtype varies, and {dtype} cannot hold its integers")
    return Spec(first.shape, dtype)


def required(
    where: str, episodes: Mapping[Key, Mapping[Path, Spec]], read: Callable[[Key, Path], Array]
) -> dict[Path, Spec]:
    """The specs of episodes among which there are no `misfits`."""
    specs = {}
    for path in next(iter(episodes.values())):
        try:
            specs[path] = widened(episodes, path, read)
        except ValueError as error:
            raise ValueError(f"{where}: field {path_name(path)!r}: {error}. Cast it.") from None
    return specs


def optional(
    where: str,
    episodes: Mapping[Key, Mapping[Path, Spec | None]],
    read: Callable[[Key, Path], Array],
) -> dict[Path, Spec]:
    """The specs of the infos that all episodes share. One warning names the others."""
    specs, left_out = {}, []
    for path in dict.fromkeys(path for fields in episodes.values() for path in fields):
        try:
            specs[path] = widened(episodes, path, read)
        except ValueError as error:
            left_out.append(f"{path_name(path[1:])!r} ({error})")
    if left_out:
        more = f", and {len(left_out) - 8:,} more" if len(left_out) > 8 else ""
        message = f"{where}: policy_info leaves out {', '.join(left_out[:8])}{more}"
        warnings.warn(message, stacklevel=2)
    return specs
