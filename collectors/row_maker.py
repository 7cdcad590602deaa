"""The one place where a step, an action and the next step become a row."""

from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.batch import DISCOUNT, REWARD, STEP_TYPE
from trajectory_tools.collectors.envs.steps import ACTING, HEADER, IDLE, AgentSpec
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MARK, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.native import kernel

_TOTAL = np.dtype(
    [
        ("episode", np.int64),
        ("lane", np.int64),
        ("length", np.int64),
        ("raw_length", np.int64),
        ("reward", np.float64),
        ("raw_reward", np.float64),
    ]
)
_STEP, _CHOICE = 0, 1  # Rows of a join's `sources`.


def _info(policy: Any, extras: Any) -> Any:
    if not extras:
        return policy
    if isinstance(policy, dict) or policy == ():
        return dict(policy) | extras
    return {"policy": policy, **extras}


class RowMaker:
    """Logs one agent's steps and actions as they come, and joins them into rows in bulk."""

    def __init__(self, spec: AgentSpec, info: Layout, copies: int, writer: str) -> None:
        self._spec, self._copies, self._writer = spec, copies, writer
        self.actions = len(spec.action.specs)
        chosen = spec.action.specs + info.specs
        self._no_choice = [np.zeros((copies, *s.shape), s.dtype) for s in chosen]
        self.layout = Layout(
            Trajectory(
                STEP_TYPE, spec.observation.spec, spec.action.spec,
                _info(info.spec, spec.extras.spec), STEP_TYPE, REWARD, DISCOUNT,
            )
        )  # fmt: skip
        # Where each leaf of a row comes from: a field of the records, or a leaf of the choices.
        numbers = range(len(chosen))
        infos = info.unflatten(numbers[self.actions :])
        origins = Trajectory(
            (),
            spec.observation.unflatten(spec.observation_fields),
            spec.action.unflatten(numbers[: self.actions]),
            _info(infos, spec.extras.unflatten(spec.extra_fields)),
            (), (), (),
        )  # fmt: skip
        self._origins = self.layout.leaves(origins)[1:-3]
        self._sums = np.zeros((copies, 2))
        self._upcoming: Array | None = None
        self._forget()

    def cut(self) -> Block:
        """Drops the actions whose outcome will never be seen.

        Returns a boundary row for each open episode, with the observation that its rows led to.
        """
        seen = np.zeros(self._copies, self._spec.dtype)
        waiting = [np.frombuffer(self._steps[0], seen.dtype)] if self._carried else []
        for records in waiting + ([] if self._upcoming is None else [self._upcoming]):
            which = (records["live"] != IDLE) & (records["kind"] != FIRST)
            seen[which] = records[which]
        seen["kind"], seen["reward"] = LAST, 0
        self._forget()
        self.log(seen)
        return self.join(None, 0)[0]

    def _forget(self) -> None:
        self._carried = False  # Whether the log starts with steps from before the last join.
        self._steps: list[bytes] = []
        self._choices: list[list[Array]] = []

    def log(self, records: Array, choice: list[Array] | None = None) -> None:
        self._steps.append(records.tobytes())
        self._choices.append(choice or self._no_choice)

    def join(self, upcoming: Array | None, first_episode: int) -> tuple[Block, Array]:
        """The rows that are complete, and the totals of the episodes that they finish.

        `upcoming` holds the steps that have been seen and not yet acted on.
        """
        logged = len(self._steps) * self._copies
        if upcoming is not None:
            self.log(upcoming)
        raw, dtype = b"".join(self._steps), self._spec.dtype
        records = np.frombuffer(raw, dtype)
        choices = [np.concatenate(leaf) for leaf in zip(*self._choices)] or self._no_choice
        self._forget()
        self._upcoming = upcoming
        headers = np.ndarray(len(records), HEADER, raw, 0, (dtype.itemsize,) if raw else None)
        marks, totals = np.empty(2 * len(records), MARK), np.empty(len(records), _TOTAL)
        sources, kinds, outcomes, pending, finished = _join(
            headers, logged, first_episode, self._sums, marks, totals
        )
        if len(pending):
            waiting = np.zeros(self._copies, dtype)
            lanes = pending % self._copies
            waiting[lanes] = records[pending]
            choice = [np.zeros_like(leaf) for leaf in self._no_choice]
            for kept, leaf in zip(choice, choices):
                kept[lanes] = leaf[pending]
            self.log(waiting, choice)
            self._carried = True
        middle = [
            records[origin][sources[_STEP]]
            if isinstance(origin, str)
            else choices[origin].take(sources[_CHOICE], axis=0)
            for origin in self._origins
        ]
        leaves = [kinds[0], *middle, kinds[1], outcomes[0], outcomes[1]]
        block = Block(self.layout, leaves, marks[: sources.shape[1]], self._writer, self._copies)
        return block, totals[:finished]


@kernel
def _join(
    steps: Array, logged: int, first_episode: int, sums: Array, marks: Array, totals: Array
) -> tuple[Array, Array, Array, Array, int]:
    """Pairs each step that was acted on with the same agent's next step in the same copy.

    The observation and action are the first step's; reward, discount and next step type are the
    second's. A LAST step also makes a boundary row, whose filler is the choice before it: PPO would
    turn zeros into NaN. Returns each row's sources, step types and outcomes, the steps that still
    wait for a successor, and the number of `totals`.
    """
    copies = len(sums)
    pending = np.full(copies, -1)
    sources, kinds = np.empty((2, len(marks)), np.int64), np.empty((2, len(marks)), np.int32)
    outcomes = np.empty((2, len(marks)), np.float32)
    count = finished = latest = 0
    for at in range(len(steps)):
        step, lane = steps[at], at % copies
        if step.live == IDLE:
            continue
        before = pending[lane] if step.kind != FIRST else -1
        acts = step.live == ACTING and step.kind != LAST and at < logged
        pending[lane], latest = (at, at) if acts else (-1, latest)
        for own in (before, at if step.kind == LAST else -1):
            if own < 0:
                continue
            row, boundary = steps[own], own == at
            starts = before < 0 if boundary else row.kind == FIRST
            if starts:  # Reward from before the first action goes to the first row.
                sums[lane, 0], sums[lane, 1] = row.reward, row.raw_reward
            reward = row.reward if starts else 0.0
            if not boundary:
                reward += step.reward
                sums[lane, 0] += step.reward
                sums[lane, 1] += step.raw_reward
            sources[_STEP, count], sources[_CHOICE, count] = own, before if before >= 0 else latest
            kinds[0, count], kinds[1, count] = row.kind, FIRST if boundary else step.kind
            outcomes[0, count], outcomes[1, count] = reward, 1 if boundary else step.discount
            mark = marks[count]
            mark.episode = first_episode + row.episode * copies + lane
            mark.step, mark.lane, mark.peers = row.step, lane, row.peers
            mark.flags = (ENDS if boundary else ACTS) | STARTS * starts
            count += 1
            if boundary:
                total = totals[finished]
                total.episode, total.lane = mark.episode, lane
                total.length, total.raw_length = row.step, row.raw_steps
                total.reward, total.raw_reward = sums[lane, 0], sums[lane, 1]
                finished += 1
    return (
        sources[:, :count].copy(), kinds[:, :count].copy(), outcomes[:, :count].copy(),
        pending[pending >= 0], finished,
    )  # fmt: skip
