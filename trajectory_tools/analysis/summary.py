"""Figures for each episode, from one pass over a source that keeps none of its rows."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema.rows import (
    ACTS,
    BREAK,
    ENDS,
    FIRST,
    JOINT,
    LAST,
    STARTS,
    UNNUMBERED,
    Block,
)
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory

EPISODE = np.dtype(
    [
        ("number", np.int64),  # From 0, oldest first. Agents that played together share it.
        ("id", np.int64),  # As stored; negative if the rows are unnumbered.
        ("chain", np.int64),
        ("row", np.int64),  # Its first, in that chain.
        ("rows", np.int64),
        ("length", np.int64),  # The agent's actions.
        ("return", np.float64),  # The parts of a reward are summed.
        ("first_step", np.int64),  # Of the environment.
        ("last_step", np.int64),
        ("started", bool),  # Whether its first row is there.
        ("ended", bool),
        ("terminated", bool),
    ]
)

_RUN_GAP = 1 << 20  # A run counts its ids up from a random start.


def episodes(found: Mapping[Hashable, Series]) -> dict[Hashable, Array]:
    """Each agent's `EPISODE` records in order, those that were cut short included."""
    tables = {}
    for agent, series in found.items():
        if agent is not JOINT:
            chains = series.chains(True) if isinstance(series.layout.spec, Trajectory) else []
            parts = [part for i, chain in enumerate(chains) for part in _of_chain(i, chain)]
            table = tables[agent] = np.concatenate([np.zeros(0, EPISODE), *parts])
            plain = table["id"] < 0
            table["id"][plain] = np.arange(plain.sum()) - (1 << 62)
    _number(list(tables.values()))
    return {agent: own[np.argsort(own["number"], kind="stable")] for agent, own in tables.items()}


def whole(table: Array) -> Array:
    """The episodes that have both their ends."""
    return table[table["started"] & table["ended"]]  # type: ignore[no-any-return]


def rows_at(series: Series, chain: int, positions: Array) -> Block:
    """The rows at these rising positions of one chain."""
    parts, at = [], 0
    for block in series.chains(True)[chain]:
        end = at + len(block.marks)
        parts.append(block.take(positions[(positions >= at) & (positions < end)] - at))
        if (at := end) > positions[-1]:
            break
    leaves = [np.concatenate(leaf) for leaf in zip(*(part.leaves for part in parts))]
    return parts[0]._replace(leaves=leaves, marks=np.concatenate([part.marks for part in parts]))


def _number(tables: list[Array]) -> None:
    """Runs go in the order of their writing, and a run's episodes in that of their ids."""
    ids = np.concatenate([np.zeros(0, np.int64), *(table["id"] for table in tables)])
    if not len(ids):
        return
    unique, seen = np.unique(ids, return_index=True)
    new_run = np.append(True, unique[1:] - _RUN_GAP > unique[:-1])
    written = np.minimum.reduceat(seen, np.flatnonzero(new_run))[np.cumsum(new_run) - 1]
    numbers = np.argsort(np.argsort(written, kind="stable"))
    for table in tables:
        table["number"] = numbers[np.searchsorted(unique, table["id"])]


def _of_chain(index: int, chain: Chain) -> Iterator[Array]:
    """An episode that is under way at a block's end is carried into the next block."""
    carried, at = np.zeros(0, EPISODE), 0
    for block in (block for block in chain if len(block.marks)):
        pieces, breaks = _of_rows(block)
        pieces["chain"], pieces["row"] = index, at + np.arange(len(pieces))
        at += len(pieces)
        table = _joined(np.concatenate([carried, pieces]), np.append(carried["started"], breaks))
        carried = table[-1:]
        yield table[:-1]
    yield carried


def _of_rows(block: Block) -> tuple[Array, Array]:
    """Each row as an episode of its own, and whether a gap comes before it."""
    rows, flags = block.layout.unflatten(block.leaves), block.marks["flags"]
    table = np.zeros(len(flags), EPISODE)
    table["id"] = np.where(flags & UNNUMBERED, -1, np.maximum(block.marks["episode"], -1))
    table["first_step"] = table["last_step"] = block.marks["step"]
    table["started"] = (flags & STARTS != 0) | (rows.step_type == FIRST)
    table["ended"] = (flags & ENDS != 0) | (rows.step_type == LAST)
    acts = (flags & ACTS != 0) | ~table["ended"]
    table["rows"], table["length"], table["terminated"] = 1, acts, acts
    for i in block.layout.under("reward"):
        rewards = block.leaves[i].reshape(len(flags), -1)
        table["return"][acts] += rewards[acts].sum(axis=1, dtype=np.float64)
    for i in block.layout.under("discount"):
        table["terminated"] &= ~block.leaves[i].reshape(len(flags), -1).any(axis=1)
    return table, flags & BREAK != 0


def _joined(pieces: Array, breaks: Array) -> Array:
    new = breaks | pieces["started"]
    new[1:] |= pieces["ended"][:-1] | (pieces["id"][1:] != pieces["id"][:-1])
    new[0] = True
    firsts = np.flatnonzero(new)
    lasts = np.append(firsts[1:], len(pieces)) - 1
    table: Array = pieces[firsts]
    for name in ("rows", "length", "return"):
        table[name] = np.add.reduceat(pieces[name], firsts)
    for name in ("last_step", "ended"):
        table[name] = pieces[name][lasts]
    last_action = np.maximum(lasts - (pieces["length"][lasts] == 0), firsts)
    table["terminated"] = pieces["terminated"][last_action]
    return table
