"""`AgentBuffers`: a replay buffer for each agent, and the stream that aligns them."""

import os
import weakref
import zlib
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Literal, overload

from numpy.typing import ArrayLike

from trajectory_tools.bridge import in_graph
from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.buffers.saving import Saved
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import JOINT, Block, choose_agents
from trajectory_tools.store.filters import ALL_EPISODES
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import Store
from trajectory_tools.views.joint import JointInfo, JointReader, check_stacking
from trajectory_tools.views.reader import Info
from trajectory_tools.views.view import AnyView, Items, View


class AgentBuffers(Saveable, Mapping[Hashable, ReplayBuffer]):
    """A read-only mapping from each agent to its `ReplayBuffer`, which can sample them jointly.

    A driver, `tt.load` or `restore` declares the agents. Until then any name gives a buffer to fill
    by hand, which is listed once it has a row. The mapping goes in a `tf.train.Checkpoint`.

    Args:
        capacity: The most rows to hold for each agent, boundary rows included.
        seed: Decides every agent's samples. Without it, each run draws differently.
        priorities, directory, compress: As for `ReplayBuffer`, for each agent.

    Example:
        >>> buffers = tt.AgentBuffers(capacity=10_000)
        >>> result = collectors.MultiAgentDriver("mpe2.simple_spread_v4", None, buffers).run(50)
        >>> list(buffers)
        ['agent_0', 'agent_1', 'agent_2']
        >>> items, info = buffers.sample(tt.Transitions(), 32, aligned=True, stack=True)
        >>> items.time_step.observation.shape
        (32, 3, 18)
    """

    def __init__(
        self,
        capacity: float = 100_000,
        seed: int | None = None,
        *,
        priorities: Prioritized | None = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
    ) -> None:
        self.seed, self.priorities, self.compress = seed, priorities, compress
        self._joint = ReplayBuffer(
            None, capacity, seed, priorities=priorities, directory=directory, compress=compress
        )
        self.capacity, self.directory = self._joint.capacity, self._joint.store.directory
        self._buffers: dict[Hashable, ReplayBuffer] = {}
        self._declared = False

    def __getitem__(self, agent: Hashable) -> ReplayBuffer:
        if self._declared and agent not in self:
            raise KeyError(f"there is no agent {agent!r}; the agents are {list(self)}")
        return self._buffer(agent)

    def _buffer(self, agent: Hashable) -> ReplayBuffer:
        if agent is JOINT:
            return self._joint
        if agent not in self._buffers:
            seed = None if self.seed is None else self.seed << 32 | zlib.crc32(repr(agent).encode())
            buffer = ReplayBuffer(
                None,
                self.capacity,
                seed,
                priorities=self.priorities,
                directory=self.directory,
                compress=self.compress,
                agent=agent,
            )
            # The agents' nth episodes share an id, if they are added by hand.
            buffer.store.first_episode_id = self._joint.store.first_episode_id
            buffer.store.joint = weakref.ref(self._joint.store)
            self._buffers[agent], self._joint.store.agents[agent] = buffer, buffer.store
        return self._buffers[agent]

    def __contains__(self, agent: object) -> bool:
        return agent in self._buffers and self._buffers[agent].store.ring is not None

    def get(  # type: ignore[override]
        self, agent: Hashable, default: ReplayBuffer | None = None
    ) -> ReplayBuffer | None:
        """Returns an agent's buffer, and never makes one.

        Args:
            agent: The agent's name.
            default: What to return if there is no such agent.
        """
        return self._buffers[agent] if agent in self else default

    def __iter__(self) -> Iterator[Hashable]:
        return iter([agent for agent in list(self._buffers) if agent in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    # Buffers are compared by identity, as checkpoints need.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def add_block(self, agent: Hashable, block: Block) -> None:
        """How a driver writes."""
        self.store_for(agent).add_block(block)

    def store_for(self, agent: Hashable) -> Store:
        self._declared = True
        return self._buffer(agent).store

    @overload
    def sample(
        self,
        view: View[Items],
        batch_size: int,
        *,
        agents: Collection[Hashable] | None = None,
        aligned: Literal[False] = False,
        stack: Literal[False] = False,
    ) -> tuple[dict[Hashable, Items], dict[Hashable, Info]]: ...

    @overload
    def sample(
        self,
        view: View[Items],
        batch_size: int,
        *,
        agents: Collection[Hashable] | None = None,
        aligned: Literal[True],
        stack: Literal[False] = False,
    ) -> tuple[dict[Hashable, Items], dict[Hashable, JointInfo]]: ...

    @overload
    def sample(
        self,
        view: View[Items],
        batch_size: int,
        *,
        agents: Collection[Hashable] | None = None,
        aligned: Literal[True],
        stack: Literal[True],
    ) -> tuple[Items, JointInfo]: ...

    def sample(
        self,
        view: View[Items],
        batch_size: int,
        *,
        agents: Collection[Hashable] | None = None,
        aligned: bool = False,
        stack: bool = False,
    ) -> tuple[
        Items | dict[Hashable, Items], JointInfo | dict[Hashable, Info] | dict[Hashable, JointInfo]
    ]:
        """Draws one random batch for each agent. For tf.data, see `datasets.sample`.

        Args:
            view: What an item is, such as `tt.Transitions()`.
            batch_size: The number of items for each agent.
            agents: The agents to draw for. By default, all.
            aligned: Draws the same environment steps for all agents, as centralised critics need.
            stack: With `aligned`, puts agents of equal specs on one axis, in the order of `agents`:
                `[B, agents, ...]` or `[B, T, agents, ...]`.

        Returns:
            `(items, info)` as NumPy arrays. Both are dicts by agent, unless `stack`. With
            `aligned`, an info is a `JointInfo`.

        Raises:
            ValueError: An agent has no complete item of this view yet.
        """
        check_stacking(aligned, stack)
        known = list(self)
        if not known:
            raise ValueError("the buffers are empty and know no agent yet. Collect first.")
        chosen = choose_agents(known, agents)
        if not aligned:
            items, infos = {}, {}
            for agent in chosen:
                items[agent], infos[agent] = self[agent].sample(view, batch_size)
            return items, infos
        readers, key = self._joint.store.readers, (view, stack, *chosen)
        if key not in readers:
            stores = {agent: self[agent].store for agent in known}
            readers[key] = JointReader(self._joint.store, stores, view, ALL_EPISODES, chosen, stack)
        reader: JointReader = readers[key]
        return reader.draw(whole_number("batch_size", batch_size))

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, view: AnyView | None = None
    ) -> None:
        """Sets the priorities of `aligned` items. Each agent's own are set on its buffer.

        Args:
            ids: The `ids` of a `JointInfo`. Every agent's are the same.
            priorities, view: As for `ReplayBuffer.update_priorities`.
        """
        in_graph.update_priorities(self._joint.store, ids, priorities, view)

    def clear(self) -> None:
        """Forgets every row of every agent. Open datasets carry on with the rows that come next."""
        for store in self.stores().values():
            store.clear()

    def stores(self) -> dict[Hashable, Store]:
        """Each agent's store, then the joint stream's if there is one."""
        agents = [*self, *([] if self._joint.store.ring is None else [JOINT])]
        return {agent: self._buffer(agent).store for agent in agents}

    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        return [self._buffer(agent).store for agent in agents]

    def _restore(self, saved: Saved) -> None:
        super()._restore(saved)
        self._declared = self._declared or bool(self.stores())

    def __repr__(self) -> str:
        return f"<AgentBuffers: rows { ({agent: len(buffer) for agent, buffer in self.items()}) }>"
