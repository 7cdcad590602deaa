"""What every view is: a reach around an anchor row, and picks from the rows that it reaches."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import optree

from trajectory_tools.schema import nests
from trajectory_tools.schema.arguments import MOST_STEPS, field_names, whole_number
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MID, STARTS
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.store import grids
from trajectory_tools.store.anchors import CROSS, EDGE, PAD, SHORTEN, WHOLE, Reach
from trajectory_tools.store.gather import BLANK, REPEAT, Pick, Span
from trajectory_tools.store.index import AFTER, RowIndex
from trajectory_tools.store.native import kernel

Items = TypeVar("Items")
Picks: TypeAlias = Pick | Mapping[str, "Picks"] | tuple["Picks", ...] | Trajectory | Transition


@dataclasses.dataclass(frozen=True)
class View(abc.ABC, Generic[Items]):
    """`fields` keeps only these parts of a dict observation, such as `["goal", "arm/angle"]`."""

    fields: Sequence[str] | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self._set("fields", field_names(self.fields))

    def _set(self, name: str, value: object) -> None:
        """Replaces an argument with its checked form."""
        object.__setattr__(self, name, value)

    @abc.abstractmethod
    def reach(self) -> Reach:
        """Which rows an item needs around its anchor. The anchor has the item's priority."""

    @abc.abstractmethod
    def needs(self) -> str:
        """The reach in words, for the error when no row has it."""

    @property
    def is_ragged(self) -> bool:
        """Whether the time axis differs between batches."""
        return self.reach().at_end == WHOLE

    @property
    def is_by_step(self) -> bool:
        """Whether, in a joint sample, its columns are steps of the environment."""
        return self.reach().at_end in (WHOLE, CROSS)

    @property
    def slides(self) -> bool:
        """Whether an item at a time limit starts before its anchor, as those of `Steps` do."""
        return False

    @property
    def waits_for_end(self) -> bool:
        return False

    @property
    def needed_fields(self) -> Sequence[str] | None:
        """The observation fields that it reads, or None for all."""
        return self.fields

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        """The ids of the rows that each anchor reaches. The anchors are column `behind`."""
        behind, ahead, at_end, *_ = self.reach()
        if at_end == WHOLE:
            ahead = grids.longest_episode(index, anchors) - 1
        return grids.spread(index, anchors, behind, ahead, cross=at_end == CROSS)

    def time_axis(self, columns: int) -> Span:
        """The rows that `info.ids` and `info.mask` describe, in a grid of this width."""
        return Span(-self.reach().behind, columns)

    def picks(self, rows: Trajectory, time_axis: Span) -> Picks:
        """The items, as a nest of picks. `rows` is a row with each field's number for its value.

        By default they are the rows of the time axis, and padding has reward 0 and discount 0.
        """
        picks: Trajectory = pick(rows, time_axis)
        if not isinstance(rows, Trajectory):
            return picks
        reward, discount = pick((rows.reward, rows.discount), time_axis, BLANK)
        return picks._replace(reward=reward, discount=discount)

    def finish(self, items: Items, index: RowIndex, grid: Array) -> Items:
        """Whatever arithmetic each gathered item still needs. There may be any number, or none."""
        if index.has_real_ends and isinstance(items, Trajectory):
            if items.step_type.size == grid.size:
                _show_real_ends(items, index, grid, self.reach().behind)
        return items

    def field_numbers(self, layout: Layout) -> Trajectory:
        """A row with the number of each selected field in place of its value."""
        rows: Trajectory = layout.unflatten(range(len(layout.specs)))
        if self.fields is None:
            return rows
        return rows._replace(observation=observed_fields(layout, self.fields))


def observed_fields(layout: Layout, fields: Sequence[str] | None) -> Any:
    """The observation, or these parts of it, with each field's number in place of its value."""
    observation = layout.unflatten(range(len(layout.specs))).observation
    if fields is None:
        return observation
    nests.selected((nests.path_name(path) for path, _ in nests.walk(observation)), fields)
    return nests.select(observation, fields)


AnyView = View[Any]


def checked_reach(view: AnyView) -> Reach:
    """Refuses what would make a view give wrong items."""
    if not isinstance(view, View):
        raise TypeError(
            f"expected a view such as tt.Windows(4) or tt.Transitions(), found {view!r}"
        )
    name, declared = type(view).__name__, {field.name for field in dataclasses.fields(view)}
    if undeclared := vars(view).keys() - declared:  # Equal views share their plans.
        raise TypeError(
            f"{name} has the attributes {sorted(undeclared)}, which are not its fields. Declare "
            "them, under @dataclasses.dataclass(frozen=True)."
        )
    reach = view.reach()
    if not isinstance(reach, Reach) or reach.at_end not in (SHORTEN, PAD, EDGE, WHOLE, CROSS):
        raise TypeError(
            f"{name}.reach must return a Reach, with at_end one of the constants in "
            f"store/anchors.py, found {reach!r}"
        )
    return Reach(
        whole_number("behind", reach.behind, least=0, most=MOST_STEPS),
        whole_number("ahead", reach.ahead, least=0),
        reach.at_end,
        whole_number("stride", reach.stride),
        bool(reach.waits_for_end or view.waits_for_end),
    )


def pick(fields: Any, span: Span, mode: int = REPEAT) -> Any:
    """A pick for each field number in a nest."""
    return optree.tree_map(lambda field: Pick(field, span, mode), fields)


def step_types_of(flags: Array) -> Array:
    """Step types as learners read them, for whom LAST means a row with no action."""
    return np.where(flags & ACTS == 0, LAST, np.where(flags & STARTS, FIRST, MID))


def mask_front(items: Trajectory, grid: Array) -> Trajectory:
    """Makes the padding before an episode's start LAST rows, which stock agents give no loss."""
    if isinstance(items, Trajectory):
        _mask_front(items.step_type, items.next_step_type, grid)
    return items


@kernel
def _mask_front(step_type: Array, next_step_type: Array, grid: Array) -> None:
    for line in range(len(grid)):
        for column in range(grid.shape[1]):
            if grid[line, column] >= 0:
                break
            step_type[line, column], next_step_type[line, column] = LAST, FIRST


def _show_real_ends(items: Trajectory, index: RowIndex, grid: Array, anchor: int) -> None:
    """Relabels each LAST row that holds a real action as that action: one that leads to LAST.

    Stock agents then learn from it, and a buffer that is given the items knows what it is.
    """
    step_type, next_step_type = (
        types.reshape(grid.shape) for types in (items.step_type, items.next_step_type)
    )
    ids = grids.rows_of(grid)
    flags, is_there = index.at(ids)["flags"], grid != grids.ABSENT
    distance = index.links[ids % index.capacity, AFTER]
    action_follows = (distance > 0) & (index.at(ids + distance)["flags"] & ACTS != 0)
    next_step_type[action_follows & (next_step_type == LAST)] = MID
    is_real_end = is_there & (flags & (ACTS | ENDS) == ACTS | ENDS)
    is_relabelled = is_real_end & (step_type == LAST)
    step_type[is_relabelled] = step_types_of(flags[is_relabelled])
    next_step_type[is_real_end & ((grid >= 0) | is_relabelled)] = LAST
    is_past_end = is_there & (grid < 0) & (np.arange(grid.shape[1]) > anchor)
    step_type[is_past_end], next_step_type[is_past_end] = LAST, FIRST
