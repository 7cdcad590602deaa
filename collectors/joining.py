"""The one place where a step, an action and the next step become a row."""

from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, IDLE
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, ROW_INFO, STARTS
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, copy, inline, kernel


class Total(NamedTuple):
    """What one agent did in one episode."""

    episode: int
    lane: int
    length: int
    raw_length: int
    reward: float
    raw_reward: float


SUMS = np.dtype([("reward", np.float64), ("raw_reward", np.float64)])
PAIR = np.dtype(
    [
        ("step", np.int64),  # The index of the record that was acted on,
        ("choice", np.int64),  # of the action and info,
        ("outcome", np.int64),  # and of the record that the action led to.
        ("step_type", np.int32),
        ("next_step_type", np.int32),
        ("reward", np.float32),
        ("discount", np.float32),
    ]
)
FROM_STEP, FROM_CHOICE, FROM_PAIR = 0, 1, 2
_TOTAL = np.dtype(list(Total.__annotations__.items()), align=True)
_NONE = -1


@kernel
def join(
    steps: Array, choices: bytes, origins: Array, logged: int, first_episode: int, sums: Array
) -> tuple[Array, Array, Array, Array | None, Array | None]:
    """Makes the rows that are complete.

    Args:
        steps: The header of each record, in the records' own memory.
        choices: The action and info for each record, field after field.
        origins: For each field of a row: what it is copied from, its offset there, and its size.
        logged: How many of the steps have been acted on.
        first_episode: The id of the first episode of the first copy.
        sums: The rewards of each copy's open episode.

    Returns:
        The rows' bytes, field after field; their `ROW_INFO`; their `PAIR`s; a `Total` for each
        episode that they finish; and the steps that still wait for a successor. The last two are
        None if empty, since each array that is returned takes a microsecond.
    """
    row_info, pairs, totals, pending = _pair_up(steps, logged, first_episode, sums)
    payload = np.empty(len(pairs) * origins[:, 2].sum(), np.uint8)
    target, chosen = address(payload), np.frombuffer(choices, np.uint8)
    for field in range(len(origins)):
        origin, offset, size = origins[field]
        for row in range(len(pairs)):
            if origin == FROM_STEP:
                source = address(steps) + pairs[row].step * steps.strides[0] + offset
            elif origin == FROM_CHOICE:
                source = address(chosen) + offset * len(steps) + pairs[row].choice * size
            else:
                source = address(pairs) + row * pairs.itemsize + offset
            copy(target, source, size)
            target += size
    return (
        payload,
        row_info,
        pairs,
        totals if len(totals) else None,
        pending if len(pending) else None,
    )


@inline
def _pair_up(
    steps: Array, logged: int, first_episode: int, sums: Array
) -> tuple[Array, Array, Array, Array]:
    """Pairs each step that was acted on with the same agent's next step in the same copy.

    The observation and action are the first step's; reward, discount and next step type are the
    second's. A LAST step also makes a boundary row, whose filler is the choice before it: PPO would
    turn zeros into NaN.
    """
    copies, room = len(sums), 2 * len(steps)
    pending = np.full(copies, _NONE)
    row_info, pairs = np.empty(room, ROW_INFO), np.empty(room, PAIR)
    totals = np.empty(len(steps), _TOTAL)
    count = finished = latest_choice = 0
    for index in range(len(steps)):
        step, lane = steps[index], index % copies
        if step.status == IDLE:
            continue
        previous = _NONE if step.step_type == FIRST else pending[lane]
        pending[lane] = _NONE
        if step.status == ACTING and step.step_type != LAST and index < logged:
            pending[lane] = latest_choice = index
        running = sums[lane]
        if previous != _NONE:
            acted = steps[previous]
            reward, flags = step.reward, ACTS
            if acted.step_type == FIRST:  # Reward from before the first action goes to its row.
                running.reward, running.raw_reward = acted.reward, acted.raw_reward
                reward, flags = acted.reward + step.reward, ACTS | STARTS
            running.reward += step.reward
            running.raw_reward += step.raw_reward
            pair = pairs[count]
            pair.step, pair.choice, pair.outcome = previous, previous, index
            pair.step_type, pair.next_step_type = acted.step_type, step.step_type
            pair.reward, pair.discount = reward, step.discount
            _set_row_info(
                row_info[count], acted, first_episode + acted.episode * copies + lane, lane, flags
            )
            count += 1
        if step.step_type == LAST:
            reward, flags, choice = 0.0, ENDS, previous
            if previous == _NONE:  # The agent never acted.
                running.reward, running.raw_reward = step.reward, step.raw_reward
                reward, flags, choice = step.reward, ENDS | STARTS, latest_choice
            episode = first_episode + step.episode * copies + lane
            pair = pairs[count]
            pair.step, pair.choice, pair.outcome = index, choice, index
            pair.step_type, pair.next_step_type = LAST, FIRST
            pair.reward, pair.discount = reward, 1.0
            _set_row_info(row_info[count], step, episode, lane, flags)
            count += 1
            total = totals[finished]
            total.episode, total.lane = episode, lane
            total.length, total.raw_length = step.step, step.raw_steps
            total.reward, total.raw_reward = running.reward, running.raw_reward
            finished += 1
    return row_info[:count], pairs[:count], totals[:finished], pending[pending != _NONE]


@inline
def _set_row_info(entry: Any, step: Any, episode: int, lane: int, flags: int) -> None:
    entry.episode, entry.lane, entry.flags = episode, lane, flags
    entry.step, entry.peers = step.step, step.peers
