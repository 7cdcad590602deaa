"""Makes sense of TF-Agents files that others wrote: what a record is, and how episodes end."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import (
    ACTS,
    ENDS,
    FIRST,
    LAST,
    MARK,
    MID,
    STARTS,
    Block,
    unnumbered,
)
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory, Transition

LastRows = Literal["filler", "real"]
_SHARD_STRIDE = 1_000_000_007  # A prime, so that shards' episodes spread evenly over workers.


def as_trajectory(record: Any, count: Any, ops: Any) -> Any:
    """A block of records as a `Trajectory`, if it has observations and actions.

    `ops` is NumPy or TensorFlow. Step types that the file lacks become MID.
    """
    if isinstance(record, Transition):
        step, action, after = record
        return Trajectory(
            step.step_type, step.observation, action.action, action.info,
            after.step_type, after.reward, after.discount,
        )  # fmt: skip
    fields = record._asdict() if hasattr(record, "_fields") else record
    if not isinstance(fields, Mapping) or not {"observation", "action"} <= fields.keys():
        return record
    extras = {name: value for name, value in fields.items() if name not in Trajectory._fields}
    if extras and "policy_info" in fields:
        return record

    def field(name: str, default: float, dtype: str) -> Any:
        if tf.nest.flatten(fields.get(name, ())):
            return fields[name]
        return ops.zeros([count], dtype) + np.dtype(dtype).type(default)

    return Trajectory(
        field("step_type", MID, "int32"),
        fields["observation"],
        fields["action"],
        fields.get("policy_info", extras or ()),
        field("next_step_type", MID, "int32"),
        field("reward", np.nan, "float32"),
        field("discount", 1, "float32"),
    )


def row_layout(records: Layout) -> Layout:
    """The layout of the rows that `as_trajectory` makes."""
    made = as_trajectory(records.spec, 0, np)
    return Layout(map_leaves(lambda x: Layout.of(x).spec if isinstance(x, np.ndarray) else x, made))


def _any(nest: Any, count: int) -> Array:
    """Which rows have a value that is neither zero nor NaN."""
    found = np.zeros(count, bool)
    for leaf in tf.nest.flatten(nest):
        found |= ((leaf != 0) & (leaf == leaf)).reshape(count, -1).any(axis=1)
    return found


@dataclasses.dataclass
class Evidence:
    """What one pass over a shard shows."""

    kinds: set[int] = dataclasses.field(default_factory=set)
    first_kind: int = FIRST
    of_filler: bool = False  # An episode terminates on the row before a LAST row.
    of_real: bool = False  # A LAST row earns a reward, or acts and terminates.
    last_stops: bool = False  # A LAST row has discount 0.
    _stopped: bool = False

    def add(self, rows: Any) -> None:
        kinds = rows.step_type
        if not self.kinds:
            self.first_kind = int(kinds[0])
        self.kinds |= set(np.unique(kinds).tolist())
        last, stops = kinds == LAST, ~_any(rows.discount, len(kinds))
        stopped = np.concatenate([[self._stopped], stops & ~last])
        self._stopped = bool(stopped[-1])
        self.of_filler |= bool((last & stopped[:-1]).any())
        self.last_stops |= bool((last & stops).any())
        real = _any(rows.reward, len(kinds)) | stops & _any(rows.action, len(kinds))
        self.of_real |= bool((last & real).any())

    @property
    def is_enough(self) -> bool:
        return self.verdict is not None and FIRST in self.kinds

    @property
    def verdict(self) -> LastRows | None:
        return "filler" if self.of_filler else "real" if self.of_real else None


@dataclasses.dataclass(frozen=True)
class Convention:
    last_rows: LastRows
    kinds: frozenset[int]  # The step types that occur anywhere in the source.
    late_stops: bool  # A termination's zero discount is on the boundary row, one row late.


class Annotator:
    """Gives marks to the rows of one chain of shards, block after block."""

    def __init__(self, layout: Layout, repair: bool) -> None:
        self._layout, self._repair = layout, repair
        self._over: bool | None = None  # Whether the row before ended its episode.
        self._episode = self._step = self._count = 0
        self._promised = MID  # The next step type of the row before.
        self._held: Any = None

    def start_shard(self, number: int, convention: Convention) -> None:
        self._convention, self._count = convention, number * _SHARD_STRIDE

    def block(self, records: Any, count: int, is_end: bool) -> Block:
        """`is_end` says that no more records follow in this chain."""
        if isinstance(records, Transition):
            rows, real = self._unroll(records, is_end)
        else:
            rows = as_trajectory(records, count, np)
            if self._convention.late_stops or self._held is not None:
                rows = self._move_stops(rows, is_end)
            real = np.ones(len(tf.nest.flatten(rows)[0]), bool)
        if not isinstance(rows, Trajectory):
            marks = unnumbered(np.zeros(count, np.int32))
        elif len(real):
            rows, marks = self._mark(rows, real)
        else:
            marks = np.zeros(0, MARK)
        return Block(self._layout, self._layout.leaves(rows), marks, "file", 1)

    def _move_stops(self, rows: Any, is_end: bool) -> Any:
        """Puts each termination on the action that led to it."""
        rows = self._after_held(rows)
        discount, last = rows.discount.copy(), rows.step_type == LAST
        stops = last & ~_any(discount, len(last)) & self._convention.late_stops
        discount[:-1][stops[1:] & ~last[:-1]], discount[stops] = 0, 1
        rows = rows._replace(discount=discount)
        self._held = None if is_end else map_leaves(lambda leaf: leaf[-1:], rows)
        return rows if is_end else map_leaves(lambda leaf: leaf[:-1], rows)

    def _after_held(self, records: Any) -> Any:
        """The last record of a block waits for the one after it."""
        if self._held is None:
            return records
        return tf.nest.map_structure(lambda *x: np.concatenate(x), self._held, records)

    def _unroll(self, records: Any, is_end: bool) -> tuple[Any, Array]:
        """Adds a boundary row for each next observation that the next record does not hold."""
        records = self._after_held(records)
        step, _, after = records
        count = len(step.step_type)
        joined = np.append(step.step_type[1:] != FIRST, False)
        for ours, theirs in zip(*map(tf.nest.flatten, (after.observation, step.observation))):
            same = (ours[:-1] == theirs[1:]) | (ours[:-1] != ours[:-1])
            joined[:-1] &= same.all(axis=tuple(range(1, same.ndim)))
        if LAST not in self._convention.kinds:
            joined &= (after.step_type != LAST) & _any(after.discount, count)
        self._held = None if is_end else map_leaves(lambda leaf: leaf[-1:], records)
        repeats = 1 + (~joined & (step.step_type != LAST))
        repeats[-1] *= is_end
        index = np.repeat(np.arange(count), repeats)
        added = np.diff(index, prepend=-1) == 0
        rows = map_leaves(lambda leaf: leaf[index], as_trajectory(records, count, np))
        finals = map_leaves(lambda leaf: leaf[index[added]], after.observation)
        rows.next_step_type[np.roll(added, -1)] = LAST
        for part, values in zip(rows, (LAST, finals, 0, 0, FIRST, 0, 1)):
            leaves = tf.nest.flatten(part)
            for leaf, value in zip(leaves, tf.nest.flatten(values) * len(leaves)):
                leaf[added] = value
        return rows, ~added

    def _mark(self, rows: Any, recorded: Array) -> tuple[Any, Array]:
        kinds, known = rows.step_type, self._convention.kinds
        count, last = len(kinds), kinds == LAST
        if known == {FIRST}:  # Never filled in, or one-step episodes; the ends tell which.
            kinds = np.where(last, LAST, MID).astype(kinds.dtype)
        ends = last | ((rows.next_step_type == FIRST) & (known != {FIRST}))
        if LAST not in known and recorded.all() and self._held is None:
            ends |= (rows.next_step_type == LAST) | ~_any(rows.discount, count)
        opens = self._over if self._over is not None else FIRST not in known or known == {FIRST}
        starts = (kinds == FIRST) | np.concatenate(
            [[opens or (self._over is None and last[0])], ends[:-1]]
        )
        acts = ~last | (recorded & (self._convention.last_rows == "real"))
        marks = np.zeros(count, MARK)
        marks["flags"] = ACTS * acts + STARTS * (starts & acts) + ENDS * ends

        starts[0] |= self._over is None
        if LAST in known:  # Rows are missing where MID follows the promise of LAST.
            starts |= (kinds == MID) & (np.append(self._promised, rows.next_step_type[:-1]) == LAST)
        self._promised = int(rows.next_step_type[-1])
        number = np.cumsum(starts)
        marks["episode"] = np.where(number, -(self._count + number), self._episode)
        began = np.maximum.accumulate(np.where(starts, np.arange(count), -1 - self._step))
        marks["step"] = np.arange(count) - began
        self._count += int(number[-1])
        self._over = bool(ends[-1])
        self._episode, self._step = int(marks["episode"][-1]), int(marks["step"][-1])
        if self._repair or known == {FIRST}:
            first = (marks["flags"] & STARTS != 0) & ~last
            rows = rows._replace(step_type=np.where(first, FIRST, kinds).astype(kinds.dtype))
        return rows, marks
