"""The episode table: one line an episode, from rows that the episode rule has seen."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import ACTS, ENDS, STARTS, TERMINAL, Block, concatenate
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import rule

LINE = np.dtype(
    [
        ("id", np.int64),
        ("stream", np.int64),
        ("first_row", np.int64),  # Counted within that stream.
        ("rows", np.int64),
        ("length", np.int64),  # Its real actions.
        ("total_reward", np.float64),  # The parts of a reward are summed.
        ("first_step", np.int64),  # Of the environment.
        ("last_step", np.int64),
        ("first_flags", np.uint8),
        ("last_flags", np.uint8),
        ("is_newest", np.bool_),  # Whether its stream ends with it.
    ]
)


class EpisodeTable(NamedTuple):
    lines: Array  # In stream order.
    metadata: dict[int, Metadata]  # By id.

    @classmethod
    def of(cls, streams: Iterable[Iterable[Block]]) -> "EpisodeTable":
        """Makes one pass, and keeps none of the rows."""
        metadata: dict[int, Metadata] = {}
        parts = [np.zeros(0, LINE)]
        for number, stream in enumerate(streams):
            parts.append(_lines_of_stream(stream, metadata))
            parts[-1]["stream"] = number
        return cls(np.concatenate(parts), metadata)


def is_whole(lines: Array) -> Array:
    """Which episodes have both their ends. These are the ones that `Episodes` gives."""
    has_start, has_end = lines["first_flags"] & STARTS != 0, lines["last_flags"] & ENDS != 0
    return np.asarray(has_start & has_end)


def is_terminated(lines: Array) -> Array:
    return np.asarray(lines["last_flags"] & (ENDS | TERMINAL) == ENDS | TERMINAL)


def endings(lines: Array) -> Array:
    whole = is_whole(lines)
    is_open = lines["is_newest"] & (lines["first_flags"] & STARTS != 0)
    return np.select(
        [whole & is_terminated(lines), whole, is_open], ["terminated", "truncated", "open"], "cut"
    )


def each_episode(stream: Iterable[Block]) -> Iterator[Block]:
    """The rows of one stream, an episode at a time."""
    parts: list[Block] = []
    for block in stream:
        opens = rule.opens_episode(block.row_info)
        edges = [0, *(np.flatnonzero(opens[1:]) + 1).tolist(), block.size]
        for start, stop in zip(edges, edges[1:]):
            if parts and opens[start]:
                yield concatenate(parts)
                parts = []
            parts.append(block.take(slice(start, stop)))
    if parts:
        yield concatenate(parts)


def _lines_of_stream(stream: Iterable[Block], metadata: dict[int, Metadata]) -> Array:
    parts: list[Array] = []
    rows_before = 0
    for block in stream:
        metadata |= block.metadata
        opens = rule.opens_episode(block.row_info)
        lines = _lines_of_block(block, np.append(0, np.flatnonzero(opens[1:]) + 1))
        lines["first_row"] += rows_before
        rows_before += block.size
        if parts and not opens[0]:
            earlier, rest, lines = parts[-1][-1], lines[0], lines[1:]
            for name in ("rows", "length", "total_reward"):
                earlier[name] += rest[name]
            for name in ("last_step", "last_flags"):
                earlier[name] = rest[name]
        if len(lines):
            parts.append(lines)
    lines = np.concatenate([np.zeros(0, LINE), *parts])
    lines["is_newest"][-1:] = True
    return lines


def _lines_of_block(block: Block, firsts: Array) -> Array:
    row_info, flags = block.row_info, block.row_info["flags"]
    lasts = np.append(firsts[1:], block.size) - 1
    rewards = np.zeros(block.size)
    for field in block.layout.under("reward"):
        leaf = block.leaves[field]
        if not leaf.dtype.hasobject:
            rewards += leaf.sum(axis=tuple(range(1, leaf.ndim)), dtype=np.float64)
    # A boundary row's reward is filler, unless the agent finished before it could act.
    rewards[flags & (ACTS | STARTS) == 0] = 0

    lines = np.zeros(len(firsts), LINE)
    lines["id"], lines["first_row"] = row_info["episode"][firsts], firsts
    lines["rows"] = lasts - firsts + 1
    lines["length"] = np.add.reduceat((flags & ACTS != 0).astype(np.int64), firsts)
    lines["total_reward"] = np.add.reduceat(rewards, firsts)
    lines["first_step"], lines["last_step"] = row_info["step"][firsts], row_info["step"][lasts]
    lines["first_flags"], lines["last_flags"] = flags[firsts], flags[lasts]
    return lines
