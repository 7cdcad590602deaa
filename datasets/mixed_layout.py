"""The fields that the batches of a mixture have, given those of its sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajectory_tools.schema import nests
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.views.reader import Batch

_FLOATS = {np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)}


class MixedLayout:
    """It does not depend on the order of the sources. Errors start with `label`."""

    def __init__(self, empties: Mapping[int, Batch], label: str) -> None:
        """`empties` has a batch of no items for each source, by its number."""
        self._label = label
        self._sources = {number: Layout.of(empty) for number, empty in empties.items()}
        by_name: dict[str, dict[int, Spec]] = {}
        self._paths: dict[str, nests.Path] = {}
        for number, layout in self._sources.items():
            for name, path, spec in zip(layout.names, layout.paths, layout.specs):
                by_name.setdefault(name, {})[number], self._paths[name] = spec, path
        specs = {
            name: self._shared_spec(name, found)
            for name, found in by_name.items()
            if len(found) == len(empties) or not _is_policy_info(self._paths[name])
        }
        self._layout = Layout(_with_only(next(iter(empties.values())), specs))
        self.unflatten = self._layout.unflatten
        self.empty: Batch = self.unflatten([spec.zeros((0,)) for spec in self._layout.specs])

    def _shared_spec(self, name: str, found: dict[int, Spec]) -> Spec:
        first = next(iter(found.values()))
        dtypes = {spec.dtype for spec in found.values()}
        if len(found) == len(self._sources) and len({spec.shape for spec in found.values()}) == 1:
            if len(dtypes) == 1:
                return first
            if dtypes <= _FLOATS or _are_rewards(self._paths[name], dtypes):
                return Spec(first.shape, np.dtype(np.float32))
        sides = [f"{found.get(number, 'missing')} in source {number}" for number in self._sources]
        raise ValueError(
            f"{self._field(name)} differs between the sources of the mixture: it is "
            f"{', '.join(sides)}. Make them alike with datasets.map_episodes, or keep what they "
            "share with the view's fields=."
        )

    def _field(self, name: str) -> str:
        half, *path = self._paths[name]
        return f"{self._label}{'the info ' if half else ''}field {nests.path_name(tuple(path))!r}"

    def leaves(self, number: int, batch: Batch) -> list[Array]:
        """Those of one source's batch."""
        source = self._sources[number]
        by_name = dict(zip(source.names, source.leaves(batch)))
        return [
            self._cast(number, name, by_name[name], spec)
            for name, spec in zip(self._layout.names, self._layout.specs)
        ]

    def _cast(self, number: int, name: str, values: Array, spec: Spec) -> Array:
        if values.dtype == spec.dtype:
            return values
        with np.errstate(over="ignore", under="ignore"):
            cast = values.astype(spec.dtype)
        too_large = values[np.isinf(cast) & np.isfinite(values)]
        if len(too_large):
            raise ValueError(
                f"{self._field(name)}: source {number} of the mixture has {too_large[0]:g}, which "
                f"is too large for the {spec.dtype} of another. Scale or clip it with "
                "datasets.map_episodes."
            )
        return cast


def _are_rewards(path: nests.Path, dtypes: set[np.dtype[Any]]) -> bool:
    """Minari stores integers for the environments whose rewards are whole numbers."""
    return path[-1] == "reward" and all(dtype.kind in "iuf" for dtype in dtypes)


def _is_policy_info(path: nests.Path) -> bool:
    """Of a `Transition` or of any other item, with or without an agent's name before it."""
    start = path[1:4]
    is_in_step = ("action_step", "info") in (start[:2], start[1:])
    is_in_row = "policy_info" in start[:2] and start[0] not in ("observation", "action", "goal")
    return is_in_step or is_in_row


def _with_only(nest: Any, specs: Mapping[str, Spec], path: nests.Path = ()) -> Any:
    """The nest with these specs for its leaves. Policy info that has none of them becomes `()`."""
    entries = nests.children(nest)
    if entries is None:
        return specs.get(nests.path_name(path), ())
    kept = {key: _with_only(child, specs, (*path, key)) for key, child in entries.items()}
    if _is_policy_info(path):
        filled = {key: child for key, child in kept.items() if any(nests.walk(child))}
        if not filled:
            return ()
        if isinstance(nest, Mapping):
            return filled
    if isinstance(nest, Mapping):
        return kept
    return type(nest)(**kept) if hasattr(nest, "_fields") else tuple(kept.values())
