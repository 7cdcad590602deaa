"""`AgentBuffers`: a replay buffer for each agent, and the stream that aligns them."""

import os
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from trajectory_tools import display, in_graph
from trajectory_tools.buffer import ReplayBuffer
from trajectory_tools.joint import JointReader
from trajectory_tools.reader import Batch
from trajectory_tools.rows import JOINT, Block
from trajectory_tools.saving import Saveable
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import Store
from trajectory_tools.views import View, check_count


class AgentBuffers(Saveable, Mapping[Hashable, ReplayBuffer]):
    """A mapping from agent to `ReplayBuffer`, each made with these arguments.

    An agent is listed once a driver has declared it, or its buffer has been given a row.
    """

    def __init__(
        self,
        capacity: int = 100_000,
        seed: int | None = 0,
        *,
        priorities: Prioritized | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self.seed, self.priorities, self.directory = seed, priorities, directory
        self._joint = ReplayBuffer(None, capacity, seed, priorities=priorities, directory=directory)
        self.capacity = self._joint.capacity
        self._buffers: dict[Hashable, ReplayBuffer] = {}

    def __getitem__(self, agent: Hashable) -> ReplayBuffer:
        if agent is JOINT:
            return self._joint
        if agent not in self._buffers:
            seed = None if self.seed is None else self.seed << 32 | zlib.crc32(repr(agent).encode())
            self._buffers[agent] = ReplayBuffer(
                None,
                self.capacity,
                seed,
                priorities=self.priorities,
                directory=self.directory,
                agent=agent,
            )
        return self._buffers[agent]

    def __contains__(self, agent: object) -> bool:
        return agent in self._buffers and self._buffers[agent].store.ring is not None

    def get(self, agent: Hashable, default: Any = None) -> Any:
        return dict(self).get(agent, default)

    def __iter__(self) -> Iterator[Hashable]:
        return iter([agent for agent in list(self._buffers) if agent in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    # Buffers are compared by identity, as checkpoints need.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def add_block(self, agent: Hashable, block: Block) -> None:
        """How a driver writes."""
        self[agent].store.add_block(block)

    def sample(self, view: View, batch_size: int, *, aligned: bool = False) -> Batch:
        """Draws `(items, info)`, both dicts by agent; if `aligned`, from the same steps for all."""
        if not aligned:
            if not self:
                raise ValueError("the buffers are empty and know no agent yet. Collect first.")
            batches = {agent: buffer.sample(view, batch_size) for agent, buffer in self.items()}
            return tuple({a: batch[i] for a, batch in batches.items()} for i in (0, 1))
        check_count("batch_size", batch_size)
        readers, key = self._joint.store.readers, (view, *self)
        if key not in readers:
            agents = {agent: buffer.store for agent, buffer in self.items()}
            readers[key] = JointReader(self._joint.store, agents, view)
        reader: JointReader = readers[key]
        return reader.draw(batch_size)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Sets the priorities of joint items. Each agent's own are set on its buffer."""
        return in_graph.update_priorities(self._joint.store, ids, priorities)

    def clear(self) -> None:
        for store in self.stores().values():
            store.clear()

    def stores(self) -> dict[Hashable, Store]:
        """Each agent's store, then the joint stream's if there is one."""
        agents = [*self, *([] if self._joint.store.ring is None else [JOINT])]
        return {agent: self[agent].store for agent in agents}

    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        return [self[agent].store for agent in agents]

    def __repr__(self) -> str:
        return f"<AgentBuffers: rows { ({agent: len(buffer) for agent, buffer in self.items()}) }>"

    def _repr_html_(self) -> str:
        return display.stores_table(self.stores())
