"""Delivers a driver's rows to buffers and observers of every kind."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.schema import trajectories
from trajectory_tools.schema.rows import FIRST, JOINT, LAST, Block, Sink

_MOST_QUEUED = 1_000_000
Deliver = Callable[[Block], None]


class Outlets:
    """The buffers first, then the observers."""

    def __init__(self, buffers: Any, observers: Any, several_agents: bool) -> None:
        self._several = several_agents
        listed = observers if isinstance(observers, list | tuple) else [observers]
        self._targets = [(buffers, True)] * (buffers is not None) + [(o, False) for o in listed]
        self._outlets: list[dict[Hashable, list[Deliver]]] = [{} for _ in self._targets]
        self._owners: dict[int, Hashable] = {}

    def deliver(self, blocks: Mapping[Hashable, Block]) -> None:
        """An agent's first block, which may be empty, declares it."""
        for (target, is_buffers), outlets in zip(self._targets, self._outlets):
            for agent, block in blocks.items():
                if agent not in outlets:
                    outlets[agent] = self._connect(target, is_buffers, agent)
                for outlet in outlets[agent]:
                    outlet(block)

    def check_agents(self, agents: list[Hashable]) -> None:
        for target, is_buffers in self._targets:
            if isinstance(target, Mapping) and not is_buffers and not set(target) & set(agents):
                raise ValueError(
                    f"observers are given for {list(target)}, but the agents are {agents}"
                )

    def _connect(self, target: Any, is_buffers: bool, agent: Hashable) -> list[Deliver]:
        if isinstance(target, Sink):
            if agent is JOINT and not self._several:
                return []
            return [lambda block: target.add_block(agent, block)]
        if agent is JOINT:
            return []
        if isinstance(target, Mapping):
            try:
                own = target[agent]
            except KeyError:
                if is_buffers:
                    raise ValueError(
                        f"agent {agent!r} has no buffer among {list(target)}"
                    ) from None
                return []
            listed = own if isinstance(own, list | tuple) else [own]
            return [self._outlet_for(one, agent) for one in listed]
        if not self._several or _keeps_lanes(target):
            return [self._outlet_for(target, agent)]
        return [_outlet(lambda rows: target({agent: rows}), agent)]

    def _outlet_for(self, target: Any, agent: Hashable) -> Deliver:
        outlet = _outlet(target, agent)
        if isinstance(outlet, _Lockstep) and _keeps_lanes(target):
            if self._owners.setdefault(id(getattr(target, "__self__", target)), agent) != agent:
                raise ValueError(
                    f"agents cannot share {target!r}. Give each its own, in a dict by agent name."
                )
        return outlet

    def close_episodes(self, agent: Hashable, boundaries: Block) -> None:
        """Other buffers know nothing of cuts, so they get a boundary row, as for a time limit."""
        for outlet in (outlet for outlets in self._outlets for outlet in outlets.get(agent, ())):
            if isinstance(outlet, _Lockstep):
                outlet(boundaries)


def _is_python_metric(observer: Any) -> bool:
    tf_agents = trajectories.tf_agents
    return tf_agents is not None and isinstance(observer, tf_agents.metrics.py_metric.PyMetric)


def _is_metric(observer: Any) -> bool:
    tf_agents = trajectories.tf_agents
    return _is_python_metric(observer) or (
        tf_agents is not None and isinstance(observer, tf_agents.metrics.tf_metric.TFStepMetric)
    )


def _keeps_lanes(target: Any) -> bool:
    return hasattr(getattr(target, "__self__", target), "add_batch") or _is_metric(target)


def _outlet(target: Any, agent: Hashable) -> Deliver:
    owner = getattr(target, "__self__", target)
    if isinstance(owner, ReplayBuffer):
        # Agents may share a buffer, as they may share a network, but never a stream.
        return lambda block: owner.store.add_block(
            block._replace(writer=f"{block.writer}/{agent!r}")
        )
    if isinstance(owner, Sink):
        return lambda block: owner.add_block(agent, block)
    call = getattr(target, "add_batch", target)
    if not callable(call):
        raise TypeError(
            f"expected a buffer, a writer or a function as an observer, found {target!r}"
        )
    tensors = isinstance(owner, tf.Module) and not _is_python_metric(owner)
    return _Lockstep(agent, call, tensors, _is_metric(owner))


class _Lockstep:
    """Gives an observer what TF-Agents would: one row from every copy at a time.

    Streams advance at their own rates, so rows wait until each copy has one. Metrics ignore
    boundary rows, so they get those as filler and are always up to date.
    """

    def __init__(
        self, agent: Hashable, call: Callable[[Any], Any], tensors: bool, fills: bool
    ) -> None:
        self._agent, self._call, self._tensors, self._fills = agent, call, tensors, fills
        self._queue: Block | None = None

    def __call__(self, block: Block) -> None:
        if self._queue is not None:
            leaves = [np.concatenate(pair) for pair in zip(self._queue.leaves, block.leaves)]
            block = block._replace(
                leaves=leaves, marks=np.concatenate([self._queue.marks, block.marks])
            )
        counts = np.bincount(block.marks["lane"], minlength=block.lanes)
        order, firsts = np.argsort(block.marks["lane"], kind="stable"), np.cumsum(counts) - counts
        ready = int(counts.max() if self._fills else counts.min())
        self._queue = block.take(order[np.arange(len(order)) - firsts.repeat(counts) >= ready])
        if len(self._queue.marks) > _MOST_QUEUED:
            raise ValueError(
                f"agent {self._agent!r}: over {_MOST_QUEUED:,} rows wait for copies in which it "
                "has none, because its observer needs one from each. Use a tt.ReplayBuffer."
            )
        for turn in range(ready):
            real = turn < counts
            index = order[np.where(real, firsts + turn, 0)]
            rows = block.layout.unflatten([leaf[index] for leaf in block.leaves])
            rows.step_type[~real], rows.next_step_type[~real], rows.reward[~real] = LAST, FIRST, 0
            self._call(tf.nest.map_structure(tf.constant, rows) if self._tensors else rows)
