"""Turns logged ticks into delivered rows and finished episodes."""

import dataclasses
import secrets
from collections.abc import Hashable, Mapping

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.observers import Outlets
from trajectory_tools.collectors.results import Episode
from trajectory_tools.collectors.row_maker import RowMaker
from trajectory_tools.schema.rows import JOINT, Block
from trajectory_tools.schema.specs import Array, Layout


class Ledger:
    def __init__(self, outlets: Outlets, copies: int, seed: int | None) -> None:
        self._outlets, self._copies = outlets, copies
        self._writer = secrets.token_hex(8)
        self._numbering = np.random.default_rng(seed)
        self.makers: dict[Hashable, RowMaker] = {}
        self.finished: list[Episode] = []
        self.keeps_rows = False
        self.cut()

    def admit(self, agent: Hashable, spec: AgentSpec, info: Layout) -> None:
        maker = RowMaker(spec, info, self._copies, self._writer)
        self._outlets.deliver({agent: maker.join(None, 0)[0]})
        self.makers[agent] = maker

    def cut(self, intact: bool = True) -> None:
        """Leaves the open episodes unfinished for good. `intact` says that no row was lost."""
        # Ids are unique across drivers by their high bits. Splits use the low ones, from the seed.
        self._first_episode = secrets.randbits(30) << 32 | int(self._numbering.integers(1 << 30))
        self._returns: dict[int, dict[Hashable, tuple[float, float]]] = {}
        self._rows: dict[int, dict[Hashable, list[Block]]] = {}
        for agent, maker in self.makers.items():
            boundaries = maker.cut()
            if intact and len(boundaries.marks):
                self._outlets.close_episodes(agent, boundaries)

    def settle(self, upcoming: Mapping[Hashable, Array]) -> None:
        """Delivers every complete row."""
        blocks, totals = {}, {}
        for agent, maker in self.makers.items():
            block, totals[agent] = maker.join(upcoming.get(agent), self._first_episode)
            if len(block.marks):
                blocks[agent] = block
        self._outlets.deliver(blocks)
        if self.keeps_rows:
            self._keep(blocks)
        over = totals.pop(JOINT).tolist()
        for agent, own in totals.items():
            for episode, _, _, _, reward, raw in own.tolist():
                returns = self._returns.setdefault(episode, {})
                earlier = returns.get(agent, (0.0, 0.0))  # An agent may come back to life.
                returns[agent] = earlier[0] + reward, earlier[1] + raw
        self.finished += [self._episode(*total[:4]) for total in over]

    def _keep(self, blocks: Mapping[Hashable, Block]) -> None:
        for agent, block in blocks.items():
            for episode in np.unique(block.marks["episode"]).tolist() * (agent is not JOINT):
                own = block.take(block.marks["episode"] == episode)
                self._rows.setdefault(episode, {}).setdefault(agent, []).append(own)

    def _episode(self, number: int, lane: int, length: int, raw_length: int) -> Episode:
        pairs = self._returns.pop(number, {})
        returns, raw = ({agent: pair[i] for agent, pair in pairs.items()} for i in (0, 1))
        episode = Episode(number, lane, length, raw_length, returns, raw)
        if number not in self._rows:
            return episode
        rows = {
            agent: parts[0].layout.unflatten(
                [*map(np.concatenate, zip(*(p.leaves for p in parts)))]
            )
            for agent, parts in self._rows.pop(number).items()
        }
        return dataclasses.replace(episode, rows=rows)
