"""Calls the function of `map_episodes` on one episode, and checks what it returns."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import optree

from trajectory_tools.formats.series import OUTLINE, Series
from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import ACTS, ENDS, LAST, MID, Block
from trajectory_tools.schema.specs import Array, Layout, as_array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.sources.placeholder import Placeholder
from trajectory_tools.store import encoded, step_fields
from trajectory_tools.views.view import step_types_of

EpisodeFunction = Callable[[Trajectory], Trajectory]
Value = Array | Placeholder


class Outcome(NamedTuple):
    layout: Layout
    fields: list[Array | int]
    """For each, its new values, or the number of the source's field whose values it has."""


class RefusedResult(ValueError):
    """Tells our own errors from those that the function raises."""


def apply(
    function: EpisodeFunction, series: Series, episode: Block, layouts: dict[Hashable, Layout]
) -> Outcome:
    """`episode` is one of the series', with its large values encoded. It is left as it is.

    `layouts` keeps those of earlier results, as making one takes longer than a short episode.
    """
    values = _values(series, episode)
    given = [value.copy() for value in values]
    result = function(series.layout.unflatten(given))
    if not isinstance(result, Trajectory):
        raise RefusedResult(
            f"expected a Trajectory, found {type(result).__name__}. Return episode._replace(...)."
        )
    result = nests.map_with_paths(_as_value, result)
    layout = _checked_layout(result, layouts)
    by_identity = {id(value): field for field, value in enumerate(given)}
    by_name = {name: field for field, name in enumerate(series.layout.names)}

    fields: list[Array | int] = []
    for name, value in zip(layout.names, layout.leaves(result)):
        if value.shape[:1] != (episode.size,):
            raise RefusedResult(
                f"field {name!r}: expected {episode.size} rows, as the episode has with its last, "
                f"found shape {value.shape}. Give every field a value for each row."
            )
        source = by_identity.get(id(value), by_name.get(name))
        if name in step_fields.NAMES:
            if not np.array_equal(value, values[by_name[name]]):
                raise RefusedResult(
                    f"field {name!r} has changed, but episodes keep their starts and ends. Leave "
                    "it as it is. To make an ending a termination, change the discount."
                )
            fields.append(by_name[name])
        elif source is not None and _are_same(value, values[source]):
            fields.append(source)
        elif isinstance(value, Placeholder):
            raise RefusedResult(f"field {name!r} is another episode's placeholder. Use its own.")
        else:
            fields.append(value.copy())
    return Outcome(_with_step_types_of(series.layout, layout), fields)


def _values(series: Series, episode: Block) -> list[Value]:
    """Large values that are no encoded images are read, as a buffer would have them."""
    layout = series.layout
    leaves = list(episode.leaves)
    _show_real_end(layout, leaves, episode.row_info["flags"])
    values: list[Value] = list(leaves)
    for field, containers in series.containers.items():
        if any(container.holds_images for container in containers[:1]):
            values[field] = Placeholder(layout.names[field], layout.specs[field], episode.size)
        else:
            values[field] = encoded.decoded(containers, leaves[field], layout.specs[field])
    return values


def _show_real_end(layout: Layout, leaves: list[Array], flags: Array) -> None:
    """As the views do, so that LAST always means a row without an action."""
    if flags[-1] & (ACTS | ENDS) == ACTS | ENDS:
        fields = step_fields.step_type_fields(layout)
        step_type, next_step_type = (leaves[field].copy() for field in fields)
        step_type[-1] = step_types_of(flags[-1:])[0]
        next_step_type[-2:-1], next_step_type[-1] = MID, LAST
        leaves[fields[0]], leaves[fields[1]] = step_type, next_step_type


def _as_value(path: nests.Path, value: object) -> Value:
    if isinstance(value, Placeholder) and path[0] not in OUTLINE:
        return value
    try:
        array = as_array(value)
        if not array.dtype.isnative or array.dtype.kind in "mM":
            raise ValueError(f"expected plain numbers or strings, found {array.dtype}")
    except ValueError as error:
        raise RefusedResult(f"field {nests.path_name(path)!r}: {error}") from None
    return array


def _check_parts(layout: Layout) -> None:
    """The episode rule needs the step types and a discount."""
    discounts = [layout.specs[field] for field in layout.under("discount")]
    has_discount = discounts and not any(spec.is_text for spec in discounts)
    if not has_discount or not set(step_fields.NAMES) <= set(layout.names):
        raise RefusedResult(
            f"expected step_type, next_step_type and a numeric discount, found {layout.names}. "
            "Keep those three."
        )
    if len(set(layout.names)) < len(layout.names):
        raise RefusedResult(f"the fields {layout.names} cannot be told apart by name. Rename one.")


def _checked_layout(result: Any, layouts: dict[Hashable, Layout]) -> Layout:
    leaves, structure = optree.tree_flatten(result)
    key = structure, *((leaf.dtype, leaf.shape[1:], len(leaf.shape)) for leaf in leaves)
    if key not in layouts:
        layout = Layout.of(result)
        _check_parts(layout)
        layouts[key] = layout
    return layouts[key]


def _with_step_types_of(source: Layout, layout: Layout) -> Layout:
    specs = {name: getattr(source.spec, name) for name in step_fields.NAMES}
    if all(getattr(layout.spec, name).dtype == spec.dtype for name, spec in specs.items()):
        return layout
    return Layout(layout.spec._replace(**specs))


def _are_same(value: Value, original: Value) -> bool:
    """Bit for bit, so that NaN is the same as itself."""
    if isinstance(value, Placeholder) or isinstance(original, Placeholder):
        return value is original
    if (value.shape, value.dtype) != (original.shape, original.dtype):
        return False
    if value.dtype.hasobject:
        return np.array_equal(value, original)
    return np.array_equal(value.ravel().view(np.uint8), original.ravel().view(np.uint8))
