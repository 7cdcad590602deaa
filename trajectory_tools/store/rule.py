"""The episode rule: the one place that decides where episodes start and end.

It sees the rows of a stream in turn, and relates each to the row before it.

- A row *continues* the episode, unless it is FIRST, the episode has ended, rows are known to be
  missing in between, or the row before promised another step type.
- An episode ends on its LAST row. That is a boundary row, unless its writer says that it acts.
- An episode whose boundary row was left out ends on its last action. That shows when FIRST comes
  instead. From then on the stream's episodes end as soon as they promise LAST, until a boundary row
  does come.
- Any other episode that is not continued is cut.

A store applies it as rows are added. `settled` applies it to rows that are read from files.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import (
    ACTS,
    BREAK,
    ENDS,
    FIRST,
    LAST,
    MID,
    STARTS,
    TERMINAL,
    UNNUMBERED,
    WRITERS_FLAGS,
    Block,
)
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import step_fields
from trajectory_tools.store.native import inline, kernel
from trajectory_tools.store.step_fields import NO_STEP_TYPE

CONTINUES, FOLLOWS, APART = range(3)
"""A row is in the episode of the row before, starts the next episode, or has nothing before it."""

NEWEST_ROW = np.dtype(
    [
        ("episode", np.int64),
        ("step", np.int32),
        ("flags", np.uint8),  # Zero before the stream's first row.
        ("step_type", np.int8),
        ("next_step_type", np.int8),
        ("omits_boundaries", np.bool_),
    ]
)
"""All that the rule remembers of a stream."""


@inline
def _is_over(newest: Any) -> bool:
    """Whether nothing but a boundary row could continue the episode."""
    return bool(newest.next_step_type in (FIRST, LAST) or newest.flags & TERMINAL)


@inline
def apply(
    newest: Any, told: Any, step: tuple[int, int, bool], fresh_id: int, is_settled: bool
) -> tuple[int, int]:
    """Makes a row its stream's `newest`. Returns its relation to the row before, and that row's
    flags as they now are.

    `told` is what the row's writer knows. `step` has its two step types, and whether its discount
    is zero. An unnumbered row that does not continue an episode gets `fresh_id`. A row that
    `is_settled` says itself whether it ends its episode.
    """
    step_type, next_step_type, stops = step
    flags, before = np.int64(told.flags & WRITERS_FLAGS), np.int64(newest.flags)
    is_plain = told.flags & UNNUMBERED != 0
    is_adjacent = before != 0 and not flags & BREAK
    flags |= ENDS if step_type == LAST else ACTS
    if step_type == FIRST:
        flags |= STARTS
    elif is_plain and is_adjacent and newest.step_type == LAST and flags & ACTS:
        flags |= STARTS  # Only its label is missing.
    elif is_plain and not is_adjacent and step_type == NO_STEP_TYPE:
        flags |= STARTS

    relation = APART
    if is_adjacent and flags & STARTS:
        if _is_over(newest):
            before |= ENDS
        if before & ENDS:
            relation = FOLLOWS
            newest.omits_boundaries = newest.step_type != LAST
    elif is_adjacent and (is_plain or told.episode == newest.episode):
        was_promised = newest.next_step_type == LAST and newest.step_type != LAST
        if step_type == LAST and was_promised:
            before &= ~ENDS
        if is_plain:
            agrees = newest.next_step_type in (step_type, NO_STEP_TYPE)
        else:  # Rows that came from other programs' files may have no real next step types.
            agrees = not (was_promised and step_type == MID)
        if agrees and not before & ENDS:
            relation = CONTINUES

    if relation == APART:
        flags |= BREAK
    if newest.omits_boundaries and next_step_type == LAST and not is_settled:
        flags |= ENDS
    if flags & ACTS:
        flags |= TERMINAL if stops else 0
    elif relation == CONTINUES:
        flags |= before & TERMINAL

    if not is_plain:
        newest.episode, newest.step = told.episode, told.step
    elif relation == CONTINUES:
        newest.step += 1
    else:
        newest.episode, newest.step = fresh_id, 0
    newest.flags, newest.step_type, newest.next_step_type = flags, step_type, next_step_type
    return relation, int(before)


def opens_episode(row_info: Array) -> Array:
    """Which rows are the first that is known of an episode, once the rule has seen them."""
    return row_info["flags"] & (STARTS | BREAK) != 0  # type: ignore[no-any-return]


class Stream:
    """The rule for one stream that is read from files."""

    def __init__(self, is_followed: bool = False) -> None:
        """`is_followed` says that an episode is known to start after the last row."""
        self._next_id, self._is_new_file = 0, False
        self._is_followed = is_followed
        self._newest = np.zeros(1, NEWEST_ROW)

    def number_from(self, first_id: int) -> None:
        """Gives the next row's episode this id, or skips it if that episode has one already."""
        self._next_id, self._is_new_file = first_id, True

    def settled(self, blocks: Iterable[tuple[Block, Array | None]]) -> Iterator[Block]:
        """The blocks with their final ids and flags.

        With a block may come the step types `[2, rows]` that count in place of its own.
        """
        waiting: Block | None = None  # A block whose last flags depend on the next row.
        metadata: dict[int, Metadata] = {}
        for block, step_types in blocks:
            if not block.size:
                continue
            if step_types is None:
                step_types = step_fields.step_types(block)
            stops = step_fields.stops(block.layout, block.leaves)
            before, self._next_id, is_final = _settle(
                self._newest, block.row_info, step_types, stops, self._next_id, self._is_new_file
            )
            self._is_new_file = False
            if waiting is not None:
                waiting.row_info["flags"][-1] = before
                yield waiting
            # Every block of an episode carries its metadata.
            opening = int(block.row_info["episode"][0])
            carried = {opening: metadata[opening]} if opening in metadata else {}
            metadata = carried | dict(block.metadata)
            waiting = block._replace(metadata=metadata)
            if is_final:
                yield waiting
                waiting = None
        if waiting is not None:
            if self._is_followed:
                waiting.row_info["flags"][-1] |= ENDS
            yield waiting


@kernel
def _settle(
    state: Array, row_info: Array, step_types: Array, stops: Array, next_id: int, is_new_file: bool
) -> tuple[int, int, bool]:
    """Returns the flags of the row before these, the next id, and whether the last flags stand."""
    newest, before_first = state[0], 0
    for i in range(len(row_info)):
        row = row_info[i]
        step = step_types[0, i], step_types[1, i], stops[i]
        relation, before = apply(newest, row, step, next_id, False)
        if i:
            row_info[i - 1].flags = before
        else:
            before_first = before
        if row.flags & UNNUMBERED and (relation != CONTINUES or (is_new_file and i == 0)):
            next_id -= 1
        row.episode, row.step, row.flags = newest.episode, newest.step, newest.flags
    return before_first, next_id, newest.step_type == LAST or not _is_over(newest)
