"""The one place where a step, an action and the next step become a row."""

from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.batch import DISCOUNT, REWARD, STEP_TYPE
from trajectory_tools.collectors.envs.steps import ACTING, HEADER, IDLE, AgentSpec, under_way
from trajectory_tools.collectors.policies import infos, uniform
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, ROW_INFO, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.native import inline, kernel


class Total(NamedTuple):
    """What one agent did in one episode."""

    episode: int
    lane: int
    length: int
    raw_length: int
    reward: float
    raw_reward: float


class Joined(NamedTuple):
    block: Block  # The rows that are complete.
    totals: list[Total]  # Of the episodes that they finish.
    records: Array
    outcome_index: Array  # For each row, the record that its action led to.


_TOTAL = np.dtype(list(Total.__annotations__.items()), align=True)  # As `_join` writes it.
_SUMS = np.dtype([("reward", np.float64), ("raw_reward", np.float64)])
_NONE = -1


def _info(policy: Any, extras: Any) -> Any:
    if not extras:
        return policy
    if isinstance(policy, dict) or policy == ():
        return dict(policy) | extras
    return {"policy": policy, **extras}


class RowMaker:
    """Logs one agent's steps and actions as they come, and joins them into rows in bulk."""

    def __init__(self, spec: AgentSpec, info: Layout, copies: int, writer: str) -> None:
        self._spec, self._copies, self._writer, self.info = spec, copies, writer, info
        self.action_leaves = len(spec.action.specs)
        self.has_kept_infos = bool(spec.extras.under("has_info"))
        chosen = spec.action.specs + info.specs
        self._no_choice = [np.zeros((copies, *leaf.shape), leaf.dtype) for leaf in chosen]
        policy_info = _info(info.spec, spec.extras.spec)
        fields = (spec.observation.spec, spec.action.spec, policy_info)
        self.layout = Layout(Trajectory._make([STEP_TYPE, *fields, STEP_TYPE, REWARD, DISCOUNT]))
        # Where the leaves of those fields come from: a name in the records, or a choice's index.
        indices = range(len(chosen))
        origins = (
            spec.observation.unflatten(spec.observation_fields),
            spec.action.unflatten(indices[: self.action_leaves]),
            _info(
                info.unflatten(indices[self.action_leaves :]),
                spec.extras.unflatten(spec.extra_fields),
            ),
        )
        self._origins = Layout(fields).leaves(origins)
        self._sums = np.zeros(copies, _SUMS)
        self._upcoming: Array | None = None
        self._carried = False  # Whether the log starts with steps from before the last join.
        self._forget()

    def continue_from(self, other: "RowMaker", was_random: bool) -> None:
        """Takes over the open episodes of a maker whose info has fewer fields."""
        self._sums, self._upcoming, self._carried = other._sums, other._upcoming, other._carried
        count = self.action_leaves
        for raw, choice in zip(other._steps, other._choices):
            records, action = np.frombuffer(raw, self._spec.dtype), choice[:count]
            log_prob = np.full(self._copies, np.nan)
            if was_random:
                log_prob = uniform.log_prob(self._spec, records, action)
            info = infos.completed(choice[count:], other.info, self.info, action, log_prob.view)
            self.log(records, action + info)

    def cut(self, first_episode: int) -> Block:
        """Drops the actions whose outcome will never be seen.

        Returns a boundary row for each open episode, with the observation that its rows led to.
        """
        unanswered = []
        if self._carried:
            unanswered.append(np.frombuffer(self._steps[0], self._spec.dtype))
        if self._upcoming is not None:
            unanswered.append(self._upcoming)
        last_seen = np.zeros(self._copies, self._spec.dtype)
        for records in unanswered:
            lanes = under_way(records)
            last_seen[lanes] = records[lanes]
        last_seen["step_type"], last_seen["reward"] = LAST, 0
        self._forget()
        self.log(last_seen)
        return self.join(None, first_episode).block

    def _forget(self) -> None:
        self._carried = False
        self._steps: list[bytes] = []
        self._choices: list[list[Array]] = []

    def log(self, records: Array, choice: list[Array] | None = None) -> None:
        self._steps.append(records.tobytes())
        self._choices.append(choice or self._no_choice)

    def join(self, upcoming: Array | None, first_episode: int) -> Joined:
        """`upcoming` holds the steps that have been seen and not yet acted on."""
        logged = len(self._steps) * self._copies
        if upcoming is not None:
            self.log(upcoming)
        raw, dtype = b"".join(self._steps), self._spec.dtype
        records = np.frombuffer(raw, dtype)
        choices = [np.concatenate(leaf) for leaf in zip(*self._choices)] or self._no_choice
        self._forget()
        self._upcoming = upcoming
        headers = np.ndarray(len(records), HEADER, raw, 0, (dtype.itemsize,) if raw else None)
        row_info, totals = np.empty(2 * len(records), ROW_INFO), np.empty(len(records), _TOTAL)
        indices, step_types, outcomes, pending, finished = _join(
            headers, logged, first_episode, self._sums, row_info, totals
        )
        step_index, choice_index = indices[0], indices[1]  # Unpacking an array is slower.
        step_type, next_step_type = step_types[0], step_types[1]
        reward, discount = outcomes[0], outcomes[1]
        if len(pending):
            self._carry(records, choices, pending)
        gathered = [
            records[origin][step_index]
            if isinstance(origin, str)
            else choices[origin].take(choice_index, axis=0)
            for origin in self._origins
        ]
        block = Block(
            layout=self.layout,
            leaves=[step_type, *gathered, next_step_type, reward, discount],
            row_info=row_info[: len(reward)],
            writer=self._writer,
            lanes=self._copies,
        )
        ended = [Total._make(total) for total in totals[:finished].tolist()]
        return Joined(block, ended, records, indices[2])

    def _carry(self, records: Array, choices: list[Array], pending: Array) -> None:
        """Starts the next log with the steps that still wait for a successor."""
        lanes = pending % self._copies
        waiting = np.zeros(self._copies, records.dtype)
        waiting[lanes] = records[pending]
        choice = [np.zeros_like(leaf) for leaf in self._no_choice]
        for kept, leaf in zip(choice, choices):
            kept[lanes] = leaf[pending]
        self.log(waiting, choice)
        self._carried = True


@kernel
def _join(
    steps: Array, logged: int, first_episode: int, sums: Array, row_info: Array, totals: Array
) -> tuple[Array, Array, Array, Array, int]:
    """Pairs each step that was acted on with the same agent's next step in the same copy.

    The observation and action are the first step's; reward, discount and next step type are the
    second's. A LAST step also makes a boundary row, whose filler is the choice before it: PPO would
    turn zeros into NaN.

    Returns:
        The indices of each row's step, choice and outcome; its step type and next step type; its
        reward and discount; the steps that still wait for a successor; and the number of `totals`.
    """
    copies, room = len(sums), len(row_info)
    pending = np.full(copies, _NONE)
    indices = np.empty((room, 3), np.int64)
    step_types = np.empty((room, 2), np.int32)
    outcomes = np.empty((room, 2), np.float32)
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
            indices[count] = previous, previous, index
            step_types[count] = acted.step_type, step.step_type
            outcomes[count] = np.float32(reward), step.discount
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
            indices[count] = index, choice, index
            step_types[count] = LAST, FIRST
            outcomes[count] = reward, 1.0
            _set_row_info(row_info[count], step, episode, lane, flags)
            count += 1
            total = totals[finished]
            total.episode, total.lane = episode, lane
            total.length, total.raw_length = step.step, step.raw_steps
            total.reward, total.raw_reward = running.reward, running.raw_reward
            finished += 1
    return (
        indices[:count].T.copy(),
        step_types[:count].T.copy(),
        outcomes[:count].T.copy(),
        pending[pending != _NONE],
        finished,
    )


@inline
def _set_row_info(entry: Any, step: Any, episode: int, lane: int, flags: int) -> None:
    entry.episode, entry.lane, entry.flags = episode, lane, flags
    entry.step, entry.peers = step.step, step.peers
