"""`gather_all`: a buffer's rows as one array `[lines, T]`, with no padding.

Stock agents have no mask that keeps padding out of both their losses and their normalisers. They
stop a return where the next step is LAST, so finished episodes can stand in any order. But they
know an episode to be unfinished only at a line's end, where PPO bootstraps and REINFORCE masks it.
So each unfinished episode ends a line, and the finished ones even out the lines.
"""

import heapq
import warnings
from typing import Any, NamedTuple

import numpy as np
import optree

from trajectory_tools.schema.rows import FIRST, LAST, label
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.index import AFTER
from trajectory_tools.store.store import Store
from trajectory_tools.views.reader import Reader
from trajectory_tools.views.rollouts import Rollouts

_MOST_LAYOUTS = 16


class _Piece(NamedTuple):
    """What is held of one episode, as places among the rows in stream order."""

    start: int
    stop: int
    actions: int
    is_finished: bool
    ends_stream: bool


_Line = list[_Piece]


def rows_at(store: Store, ids: Array) -> Any:
    """These rows as views show them, `[len(ids), ...]`. Call with the lock held."""
    rows, _, _ = Reader(store, Rollouts(1)).gather(store.known_ring(), ids[:, None])
    return optree.tree_map(lambda leaf: leaf[:, 0], rows)


def gather_all(store: Store) -> Any:
    """A line for each stream if they are equally long and uncut, as in TF-Agents' buffer."""
    with store.lock:
        index = store.known_ring().index
        if not len(index):
            store.refuse("the buffer is empty. Collect first.")
        streams = index.streams()
        ids = np.concatenate(streams)
        rows, ends_piece = rows_at(store, ids), index.links[ids % index.capacity, AFTER] <= 0
    lengths = [len(stream) for stream in streams]
    are_equal = len(set(lengths)) == 1
    if not isinstance(rows, Trajectory):
        return _folded(rows, len(streams) if are_equal else 1)
    pieces = _pieces(rows, ends_piece, np.cumsum(lengths))
    if are_equal and all(piece.is_finished or piece.ends_stream for piece in pieces):
        return _folded(rows, len(streams))

    lines = max(_layouts(pieces), key=_actions_and_rows_kept)
    if _actions_and_rows_kept(lines)[0] < sum(piece.actions for piece in pieces):
        warnings.warn(
            f"{label(store.agent)}gather_all leaves out some actions, because the unfinished "
            "episodes do not fit lines of one length. To get every action, collect whole episodes "
            "with run(episodes=...), or read datasets.rows.",
            stacklevel=2,
        )
    return _laid_out(rows, lines, ends_piece)


def _folded(rows: Any, lines: int) -> Any:
    return optree.tree_map(
        lambda leaf: leaf.reshape(lines, len(leaf) // lines, *leaf.shape[1:]), rows
    )


def _pieces(rows: Trajectory, ends_piece: Array, stream_stops: Array) -> list[_Piece]:
    stops = np.flatnonzero(ends_piece) + 1
    starts = np.append(0, stops[:-1])
    has_boundary = rows.step_type[stops - 1] == LAST
    is_finished = has_boundary | (rows.next_step_type[stops - 1] == LAST)
    columns = (
        starts,
        stops,
        stops - starts - has_boundary,
        is_finished,
        np.isin(stops, stream_stops),
    )
    return [_Piece(*values) for values in zip(*(column.tolist() for column in columns))]


def _layouts(pieces: list[_Piece]) -> list[list[_Line]]:
    """Ways to put the pieces in lines. A short unfinished one may cost more rows than it has."""
    finished = [piece for piece in pieces if piece.is_finished]
    unfinished = [piece for piece in pieces if not piece.is_finished]
    if len(unfinished) <= 1:
        return [[finished + unfinished]]
    unfinished.sort(key=lambda piece: -piece.actions)
    finished.sort(key=lambda piece: -piece.actions)
    counts = np.unique(np.linspace(1, len(unfinished), _MOST_LAYOUTS).astype(int))
    return [_by_stream(pieces), *(_balanced(finished, unfinished[:count]) for count in counts)]


def _by_stream(pieces: list[_Piece]) -> list[_Line]:
    lines: list[_Line] = [[]]
    for piece in pieces:
        lines[-1].append(piece)
        if piece.ends_stream or not piece.is_finished:
            lines.append([])
    return lines[:-1]


def _balanced(finished: list[_Piece], unfinished: list[_Piece]) -> list[_Line]:
    """A line for each unfinished piece. Each finished one goes in front of the shortest so far."""
    backwards = [[piece] for piece in unfinished]
    sizes = sorted((piece.actions, number) for number, piece in enumerate(unfinished))
    for piece in finished:
        size, number = sizes[0]
        backwards[number].append(piece)
        heapq.heapreplace(sizes, (size + piece.actions, number))
    return [line[::-1] for line in backwards]


def _width(lines: list[_Line]) -> int:
    return min(sum(piece.stop - piece.start for piece in line) for line in lines)


def _actions_and_rows_kept(lines: list[_Line]) -> tuple[int, int]:
    width = _width(lines)
    actions = sum(min(sum(piece.actions for piece in line), width) for line in lines)
    return actions, width * len(lines)


def _laid_out(rows: Trajectory, lines: list[_Line], ends_piece: Array) -> Trajectory:
    width, is_boundary = _width(lines), rows.step_type == LAST
    places = np.array([_shortened(line, width, is_boundary) for line in lines])
    laid_out: Trajectory = optree.tree_map(lambda leaf: leaf[places], rows)  # type: ignore[arg-type, assignment]
    # Nothing passes from one episode to its new neighbour: no recurrent state, and no return.
    follows_other = ends_piece[places - 1] & (np.arange(width) > 0)
    laid_out.step_type[follows_other & ~is_boundary[places]] = FIRST
    for discount in optree.tree_leaves(laid_out.discount):
        discount[is_boundary[places]] = 0
    return laid_out


def _shortened(line: _Line, width: int, is_boundary: Array) -> Array:
    """Leaves out boundary rows first, and then the line's front, which is in no other return."""
    places = np.concatenate([np.arange(piece.start, piece.stop) for piece in line])
    spare = np.flatnonzero(is_boundary[places])[: len(places) - width]
    return np.delete(places, spare)[-width:]
