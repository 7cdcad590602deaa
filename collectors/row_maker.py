"""Logs an agent's steps and actions, and hands them over as rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trajectory_tools.collectors import joining
from trajectory_tools.collectors.envs.batch import DISCOUNT, REWARD, STEP_TYPE
from trajectory_tools.collectors.envs.steps import HEADER, AgentSpec, under_way
from trajectory_tools.collectors.joining import Total
from trajectory_tools.collectors.policies import infos, uniform
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import LAST, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.columns import packed_offsets


@dataclasses.dataclass(slots=True)
class Joined:
    """The rows that are complete, as bytes that a ring can take as they are."""

    layout: Layout
    payload: Array  # Field after field, without those that are strings.
    texts: Sequence[Array]  # Those.
    row_info: Array
    writer: str
    lanes: int
    metadata: Mapping[int, Metadata]
    totals: Sequence[Total]  # Of the episodes that the rows finish.
    _records: bytes
    _pairs: Array

    def block(self) -> Block:
        leaves, count, start, texts = [], len(self.row_info), 0, iter(self.texts)
        for spec in self.layout.specs:
            if spec.is_text:
                leaves.append(next(texts))
                continue
            leaf: Array = np.ndarray((count, *spec.shape), spec.dtype, self.payload, start)
            leaves.append(leaf if leaf.flags.aligned else leaf.copy())
            start += leaf.nbytes
        return Block(self.layout, leaves, self.row_info, self.writer, self.lanes, self.metadata)

    def outcomes(self, spec: AgentSpec) -> Array:
        """For each row, the record that its action led to."""
        return np.frombuffer(self._records, spec.dtype).take(self._pairs["outcome"])


Rows: TypeAlias = Joined | Block
"""From a driver in this process, or from a remote one."""


def as_block(rows: Rows) -> Block:
    return rows.block() if isinstance(rows, Joined) else rows


def _info(policy: Any, extras: Any) -> Any:
    if not extras:
        return policy
    if isinstance(policy, dict) or policy == ():
        return dict(policy) | extras
    return {"policy": policy, **extras}


@functools.lru_cache(maxsize=64)
def _row_format(spec: AgentSpec, info: Layout) -> tuple[Layout, Array, list[int]]:
    """A row's layout, its `origins` for `joining.join`, and which chosen leaves are its strings."""
    policy_info = _info(info.spec, spec.extras.spec)
    fields = spec.observation.spec, spec.action.spec, policy_info
    layout = Layout(Trajectory._make([STEP_TYPE, *fields, STEP_TYPE, REWARD, DISCOUNT]))
    count = len(spec.action.specs)
    chosen = [(joining.FROM_CHOICE, leaf) for leaf in range(count + len(info.specs))]
    observed = [(joining.FROM_STEP, name) for name in spec.observation_fields]
    extras = [(joining.FROM_STEP, name) for name in spec.extra_fields]
    sources = Trajectory._make(
        [
            (joining.FROM_PAIR, "step_type"),
            spec.observation.unflatten(observed),
            spec.action.unflatten(chosen[:count]),
            _info(info.unflatten(chosen[count:]), spec.extras.unflatten(extras)),
            (joining.FROM_PAIR, "next_step_type"),
            (joining.FROM_PAIR, "reward"),
            (joining.FROM_PAIR, "discount"),
        ]
    )
    offsets: dict[int, Mapping[Any, int]] = {
        joining.FROM_STEP: _offsets(spec.dtype),
        joining.FROM_CHOICE: dict(enumerate(packed_offsets(Layout((spec.action.spec, info.spec))))),
        joining.FROM_PAIR: _offsets(joining.PAIR),
    }
    origins, texts = [], []
    for (origin, key), leaf in zip(layout.leaves(sources), layout.specs):
        if leaf.is_text:
            texts.append(key)
        else:
            origins.append((origin, offsets[origin][key], leaf.nbytes))
    return layout, np.array(origins, np.int64), texts


def _offsets(dtype: np.dtype[Any]) -> dict[str, int]:
    return {name: field[1] for name, field in (dtype.fields or {}).items()}


class RowMaker:
    """Logs one agent's steps and actions as they come, and joins them into rows in bulk."""

    def __init__(self, spec: AgentSpec, info: Layout, copies: int, writer: str) -> None:
        self._spec, self._copies, self._writer, self.info = spec, copies, writer, info
        self.action_leaves = len(spec.action.specs)
        self.has_kept_infos = bool(spec.extras.under("has_info"))
        chosen = spec.action.specs + info.specs
        self._no_choice = [np.zeros((copies, *leaf.shape), leaf.dtype) for leaf in chosen]
        self.layout, self._origins, self._text_leaves = _row_format(spec, info)
        self._number_leaves = [index for index, leaf in enumerate(chosen) if not leaf.is_text]
        self._choice_bytes = sum(chosen[index].nbytes for index in self._number_leaves)
        self._sums = np.zeros(copies, joining.SUMS)
        self._upcoming: Array | None = None
        self._carried = False  # Whether the log starts with steps from before the last join.
        self._forget()

    def continue_from(self, other: "RowMaker", was_random: bool) -> None:
        """Takes over the open episodes of a maker whose info has fewer fields."""
        self._sums, self._upcoming, self._carried = other._sums, other._upcoming, other._carried
        count, width = self.action_leaves, len(other._no_choice)
        for tick, raw in enumerate(other._steps):
            choice = other._choices[tick * width : (tick + 1) * width]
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
        return self.join(None, first_episode).block()

    def _forget(self) -> None:
        self._carried = False
        self._steps: list[bytes] = []
        self._choices: list[Array] = []  # Tick after tick, in one list to spare the GC.

    def log(self, records: Array, choice: list[Array] | None = None) -> None:
        self._steps.append(records.tobytes())
        self._choices += choice or self._no_choice

    def join(self, upcoming: Array | None, first_episode: int) -> Joined:
        """`upcoming` holds the steps that have been seen and not yet acted on."""
        logged = len(self._steps) * self._copies
        if upcoming is not None:
            self.log(upcoming)
        raw, choices, stride = b"".join(self._steps), self._choices, self._spec.dtype.itemsize
        self._forget()
        self._upcoming = upcoming
        headers = np.ndarray(len(raw) // stride, HEADER, raw, 0, (stride,) if raw else None)
        width = len(self._no_choice)
        chosen = b"".join(
            [one.tobytes() for leaf in self._number_leaves for one in choices[leaf::width]]
        )
        if len(chosen) != len(headers) * self._choice_bytes:
            raise ValueError("a policy's action or info has another dtype or shape than its spec")
        payload, row_info, pairs, totals, pending = joining.join(
            headers, chosen, self._origins, logged, first_episode, self._sums
        )
        if pending is not None:
            self._carry(np.frombuffer(raw, self._spec.dtype), self._by_leaf(choices), pending)
        texts: Sequence[Array] = ()
        if self._text_leaves:
            texts = [self._by_leaf(choices)[leaf][pairs["choice"]] for leaf in self._text_leaves]
        ended = () if totals is None else list(map(Total._make, totals.tolist()))
        return Joined(
            self.layout, payload, texts, row_info, self._writer, self._copies, {}, ended, raw, pairs
        )

    def _by_leaf(self, choices: list[Array]) -> list[Array]:
        if not choices:
            return self._no_choice
        width = len(self._no_choice)
        return [np.concatenate(choices[leaf::width]) for leaf in range(width)]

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
