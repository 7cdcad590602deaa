"""The views: what an item is, as a rule for its anchor, a grid of rows and picks from that grid."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import optree

from trajectory_tools.schema.arguments import Padding, check_padding, whole_number
from trajectory_tools.schema.nests import path_name
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MID, STARTS
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import PolicyStep, TimeStep, Trajectory, Transition
from trajectory_tools.store import gather
from trajectory_tools.store.anchors import CROSS, PAD, SHORTEN, WHOLE, Rule
from trajectory_tools.store.gather import ABSENT, BLANK, REPEAT, ZEROS, Pick
from trajectory_tools.store.ring import MAX_DEPTH, REAL_ENDS, TERMINAL, Ring
from trajectory_tools.views import frames
from trajectory_tools.views.returns import fold


@dataclasses.dataclass(frozen=True)
class View(abc.ABC):
    """`fields` keeps only these parts of a dict observation, such as `["goal", "arm/angle"]`."""

    fields: Sequence[str] | None = dataclasses.field(default=None, kw_only=True, repr=False)
    anchor_is_last: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.fields is not None:
            fields = (self.fields,) if isinstance(self.fields, str) else tuple(self.fields)
            object.__setattr__(self, "fields", fields)

    @property
    def ragged(self) -> bool:
        """Whether the time axis differs between batches."""
        return False

    @abc.abstractmethod
    def rule(self) -> Rule:
        """Which rows anchor an item."""

    @abc.abstractmethod
    def needs(self) -> str:
        """The rule in words, for the error when no row meets it."""

    def grid(self, ring: Ring, anchors: Array) -> Array:
        behind, ahead, end, _ = self.rule()
        return gather.spread(anchors, behind, ahead, 0, end == CROSS, ring.links, ring.counters)

    def outer(self, columns: int) -> tuple[int, int | None]:
        """The first column and the width of the items' time axis."""
        return 0, columns

    def picks(self, layout: Layout, columns: int) -> Any:
        """The items, as a nest of picks. Padding has reward 0 and discount 0."""
        rows = self._rows(layout)
        picks = _pick(rows, *self.outer(columns))
        if not isinstance(rows, Trajectory):
            return picks
        reward, discount = _pick((rows.reward, rows.discount), *self.outer(columns), BLANK)
        return picks._replace(reward=reward, discount=discount)

    def finish(self, items: Any, ring: Ring, grid: Array) -> Any:
        """Whatever arithmetic the gathered items still need."""
        return items

    def _rows(self, layout: Layout) -> Any:
        """A row with the position of each selected field in place of its value."""
        rows = layout.unflatten(range(len(layout.specs)))
        if self.fields is None:
            return rows
        names = [path_name(layout.paths[i][1:]) for i in layout.under("observation")]
        for field in self.fields:
            if not any(f"{name}/".startswith(f"{field}/") for name in names):
                raise ValueError(f"the observation has no field {field!r}; it has {names}")
        return rows._replace(observation=_select(rows.observation, self.fields))


def _select(nest: Any, fields: Sequence[str]) -> Any:
    if not isinstance(nest, dict):
        raise ValueError(f"fields selects keys of dicts, and {fields[0]!r} is not in one")
    below = {key: [f[len(f"{key}/") :] for f in fields if f.startswith(f"{key}/")] for key in nest}
    return {
        key: child if str(key) in fields else _select(child, below[key])
        for key, child in nest.items()
        if str(key) in fields or below[key]
    }


def _pick(fields: Any, column: int, width: int | None, mode: int = REPEAT) -> Any:
    return optree.tree_map(lambda field: Pick(field, column, width, mode), fields)


def _step_types(ring: Ring, cells: Array) -> Array:
    """Step types for TD learners, which skip a LAST row even if it holds a real action."""
    flags = ring.books(np.maximum(cells, 0))["flags"]
    return np.where((cells < 0) | (flags & ACTS == 0), LAST, np.where(flags & STARTS, FIRST, MID))


@dataclasses.dataclass(frozen=True)
class Windows(View):
    """`Trajectory [B, length]`: the history that ends on each real action.

    Before its episode's start, a window repeats the first row or, with `pad="zeros"`, is zero.
    """

    length: int
    pad: Padding = "repeat"
    anchor_is_last: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("length", self.length, most=MAX_DEPTH)
        check_padding(self.pad)

    def rule(self) -> Rule:
        return Rule(self.length - 1, 0, SHORTEN)

    def needs(self) -> str:
        return f"a real action with the {self.length - 1} rows before it, or its episode's start"

    def picks(self, layout: Layout, columns: int) -> Any:
        return _pick(self._rows(layout), 0, columns, BLANK if self.pad == "zeros" else REPEAT)


@dataclasses.dataclass(frozen=True)
class Transitions(View):
    """TF-Agents `Transition [B]`, from each real action to the observation k steps later.

    k is `n_step`, or less at an episode's end. With rewards r and discounts d from the action on:

        reward   = sum over i < k of gamma**i * d[0] * ... * d[i-1] * r[i]
        discount = gamma**(k-1) * d[0] * ... * d[k-1]

    The agent applies one more gamma, and its gamma must equal this one. With `history`, both
    observations are their last frames `[B, history, ...]`, padded as `Windows` pads them;
    `join_channels` moves that axis into the last.
    """

    n_step: int = 1
    gamma: float | None = None
    history: int | None = None
    pad: Padding = dataclasses.field(default="repeat", kw_only=True)
    join_channels: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("n_step", self.n_step, most=MAX_DEPTH)
        check_padding(self.pad)
        if self.history is not None or self.join_channels:
            whole_number("history", self.history, most=MAX_DEPTH)
        if self.gamma is None and self.n_step > 1:
            raise ValueError("n_step > 1 needs gamma: pass the agent's, as in gamma=0.99")
        if self.gamma is not None and not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, found {self.gamma}")

    def rule(self) -> Rule:
        return Rule((self.history or 1) - 1, self.n_step, SHORTEN)

    def needs(self) -> str:
        history = f", and the {self.history - 1} rows before it" if self.history else ""
        return f"a real action with the {self.n_step} rows after it or its episode's end{history}"

    def grid(self, ring: Ring, anchors: Array) -> Array:
        history = self.history or 1
        if history == self.n_step == 1:
            return gather.spread(anchors, 0, 1, 0, False, ring.links, ring.counters)
        grid = gather.spread(
            anchors, history - 1, self.n_step, history, False, ring.links, ring.counters
        )
        gather.add_next_history(grid, history, self.n_step, ring.book)
        return grid

    def outer(self, columns: int) -> tuple[int, int | None]:
        return (self.history or 1) - 1, None

    def picks(self, layout: Layout, columns: int) -> Any:
        rows = self._rows(layout)
        if not isinstance(rows, Trajectory):
            raise TypeError(f"Transitions needs Trajectory rows, found {type(rows).__name__}")
        history = self.history or 1
        now, outcome = history - 1, (rows.reward, rows.discount)
        mode = BLANK if self.pad == "zeros" and history > 1 else REPEAT
        return Transition(
            TimeStep(
                _pick(rows.step_type, now, None),
                *_pick(outcome, now, None, ZEROS),
                _pick(rows.observation, 0, self.history, mode),
            ),
            PolicyStep(_pick(rows.action, now, None), (), _pick(rows.policy_info, now, None)),
            TimeStep(
                _pick(rows.step_type, columns - 1, None),
                *_pick(outcome, now, self.n_step if self.n_step > 1 else None),
                _pick(rows.observation, columns - history, self.history, mode),
            ),
        )

    def finish(self, items: Any, ring: Ring, grid: Array) -> Any:
        real_ends = ring.counters[REAL_ENDS]
        if self.n_step == 1 and not self.join_channels and not real_ends:
            return items
        step, action, next_step = items
        now = (self.history or 1) - 1
        if real_ends:
            step.step_type[:] = _step_types(ring, grid[:, now])
            next_step.step_type[:] = _step_types(ring, grid[:, -1])
            terminal = ring.books(np.maximum(grid[:, -1], 0))["flags"] & TERMINAL != 0
            next_step.step_type[terminal & (grid[:, now + self.n_step] < 0)] = LAST
        if self.n_step > 1:
            outcome = fold(next_step.reward, next_step.discount, grid, now, float(self.gamma or 0))
            next_step = TimeStep(next_step.step_type, *outcome, next_step.observation)
        if self.join_channels:
            step, next_step = (
                s._replace(observation=optree.tree_map(frames.join_channels, s.observation))
                for s in (step, next_step)
            )
        return Transition(step, action, next_step)


@dataclasses.dataclass(frozen=True)
class Episodes(View):
    """`Trajectory [B, T]`: whole episodes with their boundary row, padded on the right.

    T is `max_length`, which counts rows, or else the length of the batch's longest episode.
    Padding repeats the last row as a LAST row with reward 0 and discount 0.
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            whole_number("max_length", self.max_length)

    @property
    def ragged(self) -> bool:
        return self.max_length is None

    def rule(self) -> Rule:
        return Rule(0, 0, WHOLE)

    def needs(self) -> str:
        return "a finished episode that fits in the capacity"

    def grid(self, ring: Ring, anchors: Array) -> Array:
        longest = gather.longest_episode(anchors, ring.links, ring.counters)
        if longest > (self.max_length or longest):
            raise ValueError(
                f"an episode has {longest} rows, its boundary row included, and max_length is "
                f"{self.max_length}. Raise max_length, or leave it out."
            )
        ahead = (self.max_length or longest) - 1
        return gather.spread(anchors, 0, ahead, 0, False, ring.links, ring.counters)

    def finish(self, items: Any, ring: Ring, grid: Array) -> Any:
        if ring.counters[REAL_ENDS] and isinstance(items, Trajectory):
            items.step_type[grid < 0] = LAST
            items.next_step_type[grid < 0] = FIRST
        return items


@dataclasses.dataclass(frozen=True)
class Rollouts(View):
    """`Trajectory [B, length]`: consecutive rows of one stream, across its episodes' ends."""

    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("length", self.length)

    def rule(self) -> Rule:
        return Rule(0, self.length - 1, CROSS)

    def needs(self) -> str:
        return f"{self.length} consecutive rows of one stream"


@dataclasses.dataclass(frozen=True)
class Steps(View):
    """`Trajectory [B, length]` from each real action on, within its episode: `as_dataset`'s view.

    Past a termination the boundary row repeats with reward 0 and discount 0. A window that would
    pass a truncation is no item. With no length, items are single rows `[B]`.
    """

    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            whole_number("num_steps", self.length)

    def rule(self) -> Rule:
        return Rule(0, (self.length or 1) - 1, PAD)

    def needs(self) -> str:
        after = (self.length or 1) - 1
        return f"a real action with the {after} rows after it in its episode, or a termination"

    def outer(self, columns: int) -> tuple[int, int | None]:
        return 0, self.length

    def finish(self, items: Any, ring: Ring, grid: Array) -> Any:
        if ring.counters[REAL_ENDS] and self.length and isinstance(items, Trajectory):
            flags = ring.books(np.where(grid == ABSENT, 0, np.maximum(grid, ~grid)))["flags"]
            items.step_type[:] = _step_types(ring, grid)
            items.next_step_type[flags & (ACTS | ENDS) == ACTS | ENDS] = LAST
            items.next_step_type[:, :-1] = items.step_type[:, 1:]
            items.next_step_type[items.step_type == LAST] = FIRST
        return items
