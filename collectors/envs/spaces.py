"""The specs of actions and observations, and what must be done to values to fit them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.masks import MASK
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.spaces import bounded, spec_of
from trajectory_tools.schema.specs import Array, Layout, Spec

# Minigrid's spaces do not say how long a mission can be.
_MISSION_BYTES = {"BabyAIMissionSpace": 384, "MissionSpace": 128}


class TextSpec(Spec):
    """Text, stored as UTF-8 bytes with zeros after them."""


def action_spec_of(space: Any) -> tuple[Any, list[Any]]:
    """Discrete actions count from 0. Also returns what to add to each leaf for the environment."""
    layout = Layout(spec_of(space, "the action"))
    shifts = [_start_at(space, path) for path in layout.paths]
    specs = [
        spec if start is None else bounded(spec.shape, spec.dtype, 0, spec.maximum - start)
        for spec, start in zip(layout.specs, shifts)
    ]
    return layout.unflatten(specs), shifts


def _start_at(space: Any, path: Path) -> Any:
    """The first value of a discrete space, or None where there is nothing to add."""
    for key in path:
        space = space.spaces[key]
    start = getattr(space, "start", 0)
    return start if np.any(start) else None


def filler_action(layout: Layout, outer: tuple[int, ...]) -> Any:
    """An action within bounds for an agent that has finished; the environment ignores it."""
    leaves = []
    for spec in layout.specs:
        value = 0 if spec.minimum is None else np.clip(0, spec.minimum, spec.maximum)
        leaves.append(np.full(outer + spec.shape, value, spec.dtype))
    return layout.unflatten(leaves)


def observation_spec_of(space: Any, fields: Sequence[str] | None) -> Any:
    return nests.map_with_paths(_leaf_spec, selected(_leaf_spaces(space), fields))


def selected(nest: Any, fields: Sequence[str] | None) -> Any:
    """Only these fields of an observation, and its action mask."""
    if fields is None:
        return nest
    nests.selected((path_name(path) for path, _ in nests.walk(nest)), fields)
    return nests.select(nest, [*fields, MASK])


def _leaf_spaces(space: Any) -> Any:
    kinds = class_names(space)
    if "Dict" in kinds:
        return {key: _leaf_spaces(part) for key, part in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(map(_leaf_spaces, space.spaces))
    return space


def _leaf_spec(path: Path, space: Any) -> Any:
    kinds = class_names(space)
    if "Text" in kinds:
        widest = max((len(character.encode()) for character in space.character_set), default=1)
        return TextSpec((space.max_length * widest,), np.dtype(np.uint8))
    for kind, size in _MISSION_BYTES.items():
        if kind in kinds:
            return TextSpec((size,), np.dtype(np.uint8))
    try:
        return spec_of(space, path_name(("the observation", *path)))
    except ValueError as error:
        raise ValueError(f"{error} Or leave it out, with make_env(fields=[...]).") from None


def has_text(spec: Any) -> bool:
    return any(isinstance(leaf, TextSpec) for _, leaf in nests.walk(spec))


def fitted(observation: Any, spec: Any, path: Path = ()) -> Any:
    """The fields of an observation that its spec has, with text as bytes."""
    if isinstance(spec, TextSpec):
        return _encoded(observation, spec.size, path)
    if isinstance(spec, dict) and isinstance(observation, Mapping):
        return {
            key: fitted(observation[key], part, (*path, key))
            for key, part in spec.items()
            if key in observation
        }
    if type(spec) is tuple and len(observation) == len(spec):
        return tuple(fitted(observation[i], part, (*path, i)) for i, part in enumerate(spec))
    return observation


def _encoded(text: Any, size: int, path: Path) -> Array:
    if isinstance(text, tuple | list):  # From a vector environment.
        return np.stack([_encoded(one, size, path) for one in text])
    if not isinstance(text, str) or len(text.encode()) > size:
        raise ValueError(
            f"field {path_name(path)!r}: expected text of at most {size} bytes, found {text!r}. "
            "Declare a Text space that holds it, or leave it out with make_env(fields=[...])."
        )
    return np.frombuffer(text.encode().ljust(size, b"\0"), np.uint8)
