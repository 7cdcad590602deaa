"""Makes rows of the records in TF-Agents files that others wrote, ready for the episode rule."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import optree

from trajectory_tools.formats.last_rows import Evidence, LastRows, has_value
from trajectory_tools.formats.series import Chain, with_next_rows
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import (
    ACTS,
    BREAK,
    ENDS,
    FIRST,
    LAST,
    MID,
    STARTS,
    Block,
    unnumbered,
)
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.store import step_fields
from trajectory_tools.store.encoded import ENCODED
from trajectory_tools.store.step_fields import NO_STEP_TYPE


def as_trajectory(record: Any, count: Any, ops: Any) -> Any:
    """A block of records as a `Trajectory`, if it has observations and actions.

    `ops` is NumPy or TensorFlow. Step types that the file lacks become MID.
    """
    if isinstance(record, Transition):
        step, action, after = record
        return Trajectory(
            step_type=step.step_type,
            observation=step.observation,
            action=action.action,
            policy_info=action.info,
            next_step_type=after.step_type,
            reward=after.reward,
            discount=after.discount,
        )
    fields = record._asdict() if hasattr(record, "_fields") else record
    if not isinstance(fields, Mapping) or not {"observation", "action"} <= fields.keys():
        return record
    extras = {name: value for name, value in fields.items() if name not in Trajectory._fields}
    if extras and "policy_info" in fields:
        return record

    def field(name: str, default: float, dtype: str) -> Any:
        value = fields.get(name, ())
        if hasattr(value, "dtype") or optree.tree_leaves(value):
            return value
        return ops.zeros([count], dtype) + np.dtype(dtype).type(default)

    return Trajectory(
        step_type=field("step_type", MID, "int32"),
        observation=fields["observation"],
        action=fields["action"],
        policy_info=fields.get("policy_info", extras or ()),
        next_step_type=field("next_step_type", MID, "int32"),
        reward=field("reward", np.nan, "float32"),
        discount=field("discount", 1, "float32"),
    )


def row_layout(records: Layout) -> Layout:
    """The layout of the rows that `as_trajectory` makes."""
    made = as_trajectory(records.spec, 0, np)
    return Layout(map_leaves(lambda x: Layout.of(x).spec if isinstance(x, np.ndarray) else x, made))


@dataclasses.dataclass
class Survey:
    """What a shard's rows show of the conventions that they were written by."""

    step_types: set[int] = dataclasses.field(default_factory=set)
    next_step_types: set[int] = dataclasses.field(default_factory=set)
    first_step_type: int = FIRST
    evidence: Evidence = dataclasses.field(default_factory=Evidence)
    last_rows_stop: bool = False  # Whether a LAST row has discount 0.
    _has_terminated: bool = False

    def add(self, rows: Trajectory) -> None:
        if not self.step_types:
            self.first_step_type = int(rows.step_type[0])
        self.step_types |= set(np.unique(rows.step_type).tolist())
        self.next_step_types |= set(np.unique(rows.next_step_type).tolist())
        self.weigh_last_rows(rows)

    def weigh_last_rows(self, rows: Trajectory) -> None:
        is_last = rows.step_type == LAST
        stops = ~has_value(rows.discount, len(is_last))
        terminates = stops & ~is_last
        evidence = self.evidence
        evidence.after_termination += int(self._has_terminated and is_last[0])
        evidence.after_termination += int(np.count_nonzero(terminates[:-1] & is_last[1:]))
        evidence.rewarded += int(np.count_nonzero(is_last & has_value(rows.reward, len(is_last))))
        self._has_terminated = bool(terminates[-1])
        if (is_last & stops).any():
            self.last_rows_stop = True
            acts = has_value(rows.action, len(is_last))
            evidence.acting += int(np.count_nonzero(is_last & stops & acts))

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return fields | {name: sorted(fields[name]) for name in ("step_types", "next_step_types")}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        fields = fields | {name: set(fields[name]) for name in ("step_types", "next_step_types")}
        fields["evidence"] = Evidence(**fields["evidence"])
        return cls(**fields)

    @property
    def is_enough(self) -> bool:
        """Whether the rest could only agree, or be an error when it is read."""
        has_strong_sign = self.evidence.after_termination or self.evidence.rewarded
        return bool(has_strong_sign) and FIRST in self.step_types


class Convention(NamedTuple):
    last_rows: LastRows
    late_stops: bool  # A termination's zero discount is on the boundary row, one row late.
    step_types: frozenset[int]  # Those that occur anywhere in the source.
    next_step_types: frozenset[int]

    @property
    def has_step_types(self) -> bool:
        return self.step_types != {FIRST}

    @property
    def has_next_step_types(self) -> bool:
        """Whether they were filled in."""
        if LAST in self.next_step_types:
            return True
        return LAST not in self.step_types and self.next_step_types == {MID, FIRST}


class Translator:
    """Turns the records of one chain into rows, block after block."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._has_ended: bool | None = None  # Whether the row before ended its episode.
        self._waiting: Any = None  # The last record of a block may need the one after it.

    def block(
        self, records: Any, rows: Any, convention: Convention, is_end: bool
    ) -> tuple[Block, Array | None]:
        """The rows, and the step types that the rule is to go by.

        `rows` are the records `as_trajectory`. `is_end` says that no later record continues them.
        """
        is_added = None
        if isinstance(records, Transition):
            rows, is_added = self._unroll(self._after_waiting(records), convention, is_end)
        elif convention.late_stops or self._waiting is not None:
            rows = self._move_stops(self._after_waiting(rows), convention, is_end)
        leaves = self._layout.leaves(rows)
        block = Block(self._layout, leaves, unnumbered(np.zeros(len(leaves[0]), np.int32)))
        if not isinstance(rows, Trajectory) or not block.size:
            return block, None
        step_types = step_fields.step_types(block)
        if not convention.has_step_types:
            step_types[0] = np.where(step_types[0] == LAST, LAST, MID)
        if not convention.has_next_step_types:
            step_types[1] = NO_STEP_TYPE
        block.row_info["flags"] |= self._flags(block, step_types, is_added, convention)
        return block, step_types

    def _flags(
        self, block: Block, step_types: Array, is_added: Array | None, convention: Convention
    ) -> Array:
        """What the conventions tell, and the step types do not."""
        is_last, promised = step_types[0] == LAST, step_types[1]
        labels_starts = FIRST in convention.step_types and convention.has_step_types
        ends = is_last.copy()
        if not labels_starts:
            ends |= promised == FIRST
        if LAST not in convention.step_types and is_added is None:
            ends |= promised == LAST
            if not labels_starts or not convention.has_next_step_types:
                ends |= step_fields.stops(block.layout, block.leaves)
        acts = ~is_last
        if convention.last_rows == "real":
            acts = np.ones_like(acts) if is_added is None else ~is_added
        if self._has_ended is None:
            self._has_ended = not labels_starts or bool(is_last[0])
        starts = acts & np.append(self._has_ended, ends[:-1])
        self._has_ended = bool(ends[-1])
        flags = np.zeros(block.size, np.uint8)
        for flag, rows in ((ACTS, acts), (STARTS, starts), (ENDS, ends)):
            flags[rows] |= flag
        return flags

    def _after_waiting(self, records: Any) -> Any:
        if self._waiting is None:
            return records
        return optree.tree_map(lambda *parts: np.concatenate(parts), self._waiting, records)

    def _move_stops(self, rows: Any, convention: Convention, is_end: bool) -> Any:
        """Puts each termination on the action that led to it."""
        if convention.late_stops:
            is_last = rows.step_type == LAST
            stops = is_last & ~has_value(rows.discount, len(is_last))
            rows = rows._replace(discount=map_leaves(np.copy, rows.discount))
            for discount in optree.tree_leaves(rows.discount):
                discount[:-1][stops[1:] & ~is_last[:-1]] = 0
                discount[stops] = 1
        self._waiting = None if is_end else map_leaves(lambda leaf: leaf[-1:], rows)
        return rows if is_end else map_leaves(lambda leaf: leaf[:-1], rows)

    def _unroll(self, records: Any, convention: Convention, is_end: bool) -> tuple[Any, Array]:
        """Adds a boundary row for each next observation that the next record does not hold."""
        step, _, after = records
        count = len(step.step_type)
        is_continued = np.append(step.step_type[1:] != FIRST, False)
        for reached, seen in zip(*map(optree.tree_leaves, (after.observation, step.observation))):
            if reached.dtype == ENCODED:
                reached, seen = reached["bytes"], seen["bytes"]
            is_same = (reached[:-1] == seen[1:]) | (reached[:-1] != reached[:-1])
            is_continued[:-1] &= is_same.all(axis=tuple(range(1, is_same.ndim)))
        if LAST not in convention.step_types:
            is_continued &= (after.step_type != LAST) & has_value(after.discount, count)
        self._waiting = None if is_end else map_leaves(lambda leaf: leaf[-1:], records)
        rows_each = np.where(is_continued | (step.step_type == LAST), 1, 2)
        if not is_end:
            rows_each[-1] = 0
        origins = np.repeat(np.arange(count), rows_each)
        is_added = np.diff(origins, prepend=-1) == 0
        rows = map_leaves(lambda leaf: leaf[origins], as_trajectory(records, count, np))
        rows.next_step_type[np.roll(is_added, -1)] = LAST
        rows.step_type[is_added], rows.next_step_type[is_added] = LAST, FIRST
        for leaf, finals in zip(*map(optree.tree_leaves, (rows.observation, after.observation))):
            leaf[is_added] = finals[origins[is_added]]
        for leaf in optree.tree_leaves((rows.action, rows.policy_info, rows.reward)):
            leaf[is_added] = 0
        for leaf in optree.tree_leaves(rows.discount):
            leaf[is_added] = 1
        return rows, is_added


def relabelled(chain: Iterable[Block], convention: Convention) -> Chain:
    """Gives settled rows the step types that they lack."""
    blocks = _with_step_types(chain, convention)
    if convention.has_next_step_types:
        yield from blocks
        return
    for block, found, flags in with_next_rows(blocks):
        if fields := step_fields.step_type_fields(block.layout):
            is_last = block.leaves[fields[0]] == LAST
            ends = block.row_info["flags"] & ENDS != 0
            next_step_type = np.select(
                [is_last, ends, flags & BREAK != 0], [FIRST, LAST, MID], found
            )
            block.leaves[fields[1]] = next_step_type.astype(block.leaves[fields[1]].dtype)
        yield block


def _with_step_types(chain: Iterable[Block], convention: Convention) -> Iterator[Block]:
    for block in chain:
        if fields := step_fields.step_type_fields(block.layout):
            step_type = block.leaves[fields[0]].copy()
            if not convention.has_step_types:
                step_type[step_type != LAST] = MID
            step_type[(block.row_info["flags"] & STARTS != 0) & (step_type != LAST)] = FIRST
            block.leaves[fields[0]] = step_type
        yield block
