"""Delivers a driver's rows to buffers and observers of every kind."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.collectors import shared_buffers
from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.lockstep import Lockstep, Observe, feed_metric
from trajectory_tools.collectors.row_maker import Rows, as_block
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import JOINT, Block, Sink
from trajectory_tools.schema.trajectories import Trajectory, tf_agents
from trajectory_tools.store.store import Store


class TakesBatches(Protocol):
    """A replay buffer, ours or TF-Agents'."""

    def add_batch(self, rows: Trajectory, /) -> object: ...


Observer: TypeAlias = Sink | TakesBatches | Callable[[Trajectory], object]
"""A writer, a buffer, a metric, or a function of one agent's rows."""
Target: TypeAlias = (
    Observer
    | Mapping[Any, Observer | Sequence[Observer]]
    | Callable[[dict[Any, Trajectory]], object]
)
"""An observer of all agents, observers by agent, or a function of `{agent: rows}`."""

_Deliver = Callable[[Rows], None]
# A buffer's lanes outlast a driver: the next one must close the episodes that it left open.
_BUFFER_LOCKSTEPS: weakref.WeakKeyDictionary[Any, Lockstep] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Connections:
    """A target, and how each agent's rows reach it."""

    target: Any
    needs_every_agent: bool
    by_agent: dict[Hashable, list[_Deliver]] = dataclasses.field(default_factory=dict)


class Observers:
    """A driver's buffers first, then its observers."""

    def __init__(
        self, buffers: Target | None, observers: Target | Sequence[Target], several_agents: bool
    ) -> None:
        self._several_agents = several_agents
        self._targets = [_Connections(one, needs_every_agent=False) for one in _listed(observers)]
        if buffers is not None:
            self._targets.insert(0, _Connections(buffers, needs_every_agent=True))
        self._agent_by_observer: dict[int, Hashable] = {}
        self.always_random: dict[Hashable, AgentSpec] = {}
        """The agents that have only acted at random, so that their `log_prob` is known."""
        self._closers: dict[Hashable, list[Callable[[Block], None]]] = {}

    def __len__(self) -> int:
        return len(self._targets)

    def deliver(self, by_agent: Mapping[Hashable, Rows]) -> None:
        """An agent's first rows, which may be none, declare it."""
        for connections in self._targets:
            for agent, rows in by_agent.items():
                if agent not in connections.by_agent:
                    connections.by_agent[agent] = self._connect(connections, agent)
                for deliver in connections.by_agent[agent]:
                    deliver(rows)

    def _store(self, store: Store, agent: Hashable, suffix: str, rows: Rows) -> None:
        shared_buffers.add(store, rows, rows.writer + suffix, self.always_random.get(agent))

    def close_episodes(self, agent: Hashable, boundaries: Block) -> None:
        """Gives the last observations of cut episodes to the observers that need a closing row."""
        for close in self._closers.get(agent, ()):
            close(boundaries)

    def check_agents(self, agents: list[Hashable]) -> None:
        for connections in self._targets:
            target = connections.target
            if isinstance(target, Mapping) and not connections.needs_every_agent:
                if set(target).isdisjoint(agents):
                    raise ValueError(
                        f"observers are given for {list(target)}, but the agents are {agents}"
                    )

    def _connect(self, connections: _Connections, agent: Hashable) -> list[_Deliver]:
        target = connections.target
        if isinstance(target, Sink):
            if agent is JOINT and not self._several_agents:
                return []
            if type(target) is AgentBuffers:
                return [functools.partial(self._store, target.store_for(agent), agent, "")]
            return [lambda rows: target.add_block(agent, as_block(rows))]
        if agent is JOINT:
            return []
        if isinstance(target, Mapping):
            try:
                observers = _listed(target[agent])
            except KeyError:
                if connections.needs_every_agent:
                    raise ValueError(
                        f"agent {agent!r} has no buffer among {list(target)}. Give it one, or "
                        "leave it out with the driver's record=[...]."
                    ) from None
                return []
            return [self._connect_one(observer, agent) for observer in observers]
        owner = _owner(target)
        if not self._several_agents or hasattr(owner, "add_batch") or _is_metric(owner):
            return [self._connect_one(target, agent)]
        return [self._connect_one(lambda rows: target({agent: rows}), agent)]

    def _connect_one(self, observer: Any, agent: Hashable) -> _Deliver:
        owner = _owner(observer)
        if isinstance(owner, ReplayBuffer):
            # Agents may share a buffer, as they may share a network, but never a stream.
            return functools.partial(self._store, owner.store, agent, f"/{agent!r}")
        if isinstance(owner, Sink):
            return lambda rows: owner.add_block(agent, as_block(rows))
        observe = _as_function(observer)
        if hasattr(owner, "add_batch") or _is_metric(owner):
            if self._agent_by_observer.setdefault(id(owner), agent) != agent:
                raise ValueError(
                    f"agents cannot share {observer!r}. Give each its own, in a dict by agent name."
                )
        if _is_metric(owner):
            return lambda rows: feed_metric(owner, observe, as_block(rows))
        lockstep = _lockstep_for(observer)
        close = functools.partial(lockstep.close_episodes, agent, observe)
        self._closers.setdefault(agent, []).append(close)
        return lambda rows: lockstep.add(agent, observe, as_block(rows))


def _listed(observers: Any) -> Sequence[Any]:
    return observers if isinstance(observers, list | tuple) else [observers]


def _owner(observer: Any) -> Any:
    """The object behind a method such as `buffer.add_batch`."""
    return getattr(observer, "__self__", observer)


def _is_python_metric(owner: Any) -> bool:
    return tf_agents is not None and isinstance(owner, tf_agents.metrics.py_metric.PyMetric)


def _is_metric(owner: Any) -> bool:
    if tf_agents is None:
        return False
    return _is_python_metric(owner) or isinstance(owner, tf_agents.metrics.tf_metric.TFStepMetric)


def _as_function(observer: Any) -> Observe:
    function: Observe = getattr(observer, "add_batch", observer)
    if not callable(function):
        raise TypeError(
            f"expected a buffer, a writer or a function as an observer, found {observer!r}"
        )
    owner = _owner(observer)
    if isinstance(owner, tf.Module) and not _is_python_metric(owner):
        return lambda rows: function(map_leaves(tf.constant, rows))
    return function


def _lockstep_for(observer: Any) -> Lockstep:
    owner = _owner(observer)
    if (
        not hasattr(owner, "add_batch")
        or getattr(observer, "add_batch", observer) != owner.add_batch
    ):
        return Lockstep()
    try:
        return _BUFFER_LOCKSTEPS.setdefault(owner, Lockstep())
    except TypeError:  # It has no hash, or takes no weak reference.
        return Lockstep()
