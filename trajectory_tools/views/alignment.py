"""Finds each agent's rows for the steps of a joint item.

They are looked up by (episode, step). An item is complete only if as many rows are found as the
joint stream counted, so an evicted or unfinished row never passes for an absence.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.rows import ACTS, ENDS, TERMINAL
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import grids
from trajectory_tools.store.anchors import PAD, Reach
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.native import address, kernel, prefetch
from trajectory_tools.views.reader import Reader
from trajectory_tools.views.sequences import Sequences
from trajectory_tools.views.steps import Steps
from trajectory_tools.views.view import AnyView

_NO_LINES = np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True)
class _UnmovedSteps(Steps):
    """An agent's window that slid back by itself would be out of line with the others."""

    def reach(self) -> Reach:
        return super().reach()._replace(at_end=PAD)

    @property
    def slides(self) -> bool:
        return False


def agents_view(view: AnyView) -> AnyView:
    if isinstance(view, Steps) and view.slides:
        return _UnmovedSteps(view.length, fields=view.fields)
    return view


class Alignment(NamedTuple):
    """Some lines have a column for each step. The others are each agent's own, from its anchor."""

    is_complete: Array  # [B]
    anchors: Array  # [agents, B]; ABSENT in the lines that go by step.
    lines_by_step: Array
    cells: Array  # [agents, those lines, columns]
    are_all_there: bool  # Whether no anchor is ABSENT.

    @classmethod
    def of(cls, index: RowIndex, view: AnyView, steps: Array, agents: list[Reader]) -> "Alignment":
        """`steps` are anchors in the joint stream's `index`."""
        lines, grid = _NO_LINES, np.empty((0, 0), np.int64)
        if view.is_by_step:
            lines, grid = np.arange(len(steps)), view.grid(index, steps)
        elif view.slides:
            grid = view.grid(index, steps)
            lines = np.flatnonzero(grid[:, 0] != steps)
            grid = grid[lines]
        if view.is_by_step:
            is_complete, anchors = (
                np.ones(len(steps), bool),
                np.full((len(agents), len(steps)), ABSENT),
            )
        else:
            is_complete, anchors = _anchors(index, steps, agents)
        cells = np.empty((len(agents), *grid.shape), np.int64)
        if len(lines):
            is_complete[lines], anchors[:, lines] = _cells(index, view, grid, agents, cells), ABSENT
        return cls(is_complete, anchors, lines, cells, bool((anchors != ABSENT).all()))

    def grid(self, agent: int, reader: Reader) -> Array:
        if reader.view.is_by_step:
            return self.cells[agent]  # type: ignore[no-any-return]
        anchors, index = self.anchors[agent], reader.store.known_ring().index
        if self.are_all_there:
            return reader.view.grid(index, anchors)
        is_present = anchors != ABSENT
        own = reader.view.grid(index, anchors[is_present])
        grid = np.full((len(anchors), own.shape[1]), ABSENT)
        grid[is_present] = own
        if len(self.lines_by_step):
            grid[self.lines_by_step] = self.cells[agent]
        return grid

    def present(self) -> Array:
        """`[agents, B]`: whether each has any part in each item."""
        present: Array = self.anchors != ABSENT
        if len(self.lines_by_step):
            present[:, self.lines_by_step] = (self.cells >= 0).any(axis=2)
        return present


def _anchors(index: RowIndex, steps: Array, agents: list[Reader]) -> tuple[Array, Array]:
    entries = index.at(steps)
    missing, keys = (
        entries["peers"].astype(np.int64),
        (entries["episode"].copy(), entries["step"].copy()),
    )
    anchors = np.empty((len(agents), len(steps)), np.int64)
    ids = None
    for number, reader in enumerate(agents):
        ids, own_entries = reader.store.find(*keys, ids), reader.store.known_ring().index.entries
        _count_anchors(ids, missing, own_entries, reader.anchors().valid, anchors, number)
    return missing == 0, anchors


@kernel
def _count_anchors(
    ids: Array, missing: Array, entries: Array, valid: Array, anchors: Array, agent: int
) -> None:
    """Counts each row that is a valid anchor or a boundary row. The latter is an absence."""
    slots = ids % len(entries)
    for slot in slots:
        prefetch(address(valid) + slot)
    for i in range(len(ids)):
        anchors[agent, i], slot = ABSENT, int(slots[i])
        if ids[i] != ABSENT:
            if entries[slot].flags & ACTS:
                missing[i] -= valid[slot]
                anchors[agent, i] = ids[i]
            else:
                missing[i] -= 1


def _cells(
    index: RowIndex, view: AnyView, grid: Array, agents: list[Reader], cells: Array
) -> Array:
    """Fills in each agent's `cells`, and returns which lines are complete."""
    entries, is_real = index.at(grids.rows_of(grid)), grid >= 0
    missing = np.where(is_real, entries["peers"].astype(np.int64), 0)
    repeats_edges = isinstance(view, Sequences)
    keys = entries["episode"].copy(), np.where(is_real | repeats_edges, entries["step"], -1)
    is_usable, ids = np.ones(len(grid), bool), None
    for number, reader in enumerate(agents):
        ids = reader.store.find(*keys, ids)
        is_there, rows = ids != ABSENT, np.maximum(ids, 0)
        missing -= is_there & is_real
        cells[number] = np.where(is_there & ~is_real, ~ids, ids)
        if view.waits_for_end:
            is_usable &= (reader.store.futures().have_ended(rows) | ~is_there).all(axis=1)
        if view.slides:  # A stock agent would take an absence for what an action led to.
            flags = reader.store.known_ring().index.at(rows)["flags"]
            is_final = flags & (ENDS | TERMINAL) == ENDS | TERMINAL
            is_usable &= ~(is_there & ~is_final)[:, :-1].any(axis=1, where=~is_there[:, 1:])
    return is_usable & ~missing.any(axis=1)  # type: ignore[no-any-return]
