"""Turns logged ticks into delivered rows and finished episodes."""

import collections
import dataclasses
import secrets
from collections.abc import Hashable, Mapping

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.observers import Observers
from trajectory_tools.collectors.results import Episode
from trajectory_tools.collectors.row_maker import RowMaker, Total
from trajectory_tools.schema.episode_ids import NUMBER_BITS
from trajectory_tools.schema.rows import JOINT, Block, concatenate
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory


@dataclasses.dataclass
class _OpenEpisode:
    returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    raw_returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    blocks: dict[Hashable, list[Block]] = dataclasses.field(default_factory=dict)

    def add(self, agent: Hashable, total: Total) -> None:
        """An agent that comes back to life has several totals."""
        self.returns[agent] = self.returns.get(agent, 0.0) + total.reward
        self.raw_returns[agent] = self.raw_returns.get(agent, 0.0) + total.raw_reward

    def finish(self, total: Total) -> Episode:
        return Episode(
            id=total.episode,
            env=total.lane,
            length=total.length,
            raw_length=total.raw_length,
            returns=self.returns,
            raw_returns=self.raw_returns,
            rows={agent: _concatenated(blocks) for agent, blocks in self.blocks.items()},
        )


class EpisodeRecorder:
    def __init__(self, observers: Observers, copies: int, seed: int | None) -> None:
        self._observers, self._copies = observers, copies
        self._writer = secrets.token_hex(8)
        self._numbering = np.random.default_rng(seed)
        self._first_episode = self._draw_first_episode()
        self._open: dict[int, _OpenEpisode] = collections.defaultdict(_OpenEpisode)
        self._finished: list[Episode] = []
        self.makers: dict[Hashable, RowMaker] = {}
        self.keeps_rows = False

    def add_agent(self, agent: Hashable, spec: AgentSpec, info: Layout) -> None:
        maker = RowMaker(spec, info, self._copies, self._writer)
        no_rows, _ = maker.join(None, self._first_episode)
        self._observers.deliver({agent: no_rows})
        self.makers[agent] = maker

    def flush(self, upcoming: Mapping[Hashable, Array]) -> None:
        """Delivers every complete row."""
        blocks, totals = {}, {}
        for agent, maker in self.makers.items():
            block, totals[agent] = maker.join(upcoming.get(agent), self._first_episode)
            if block.size:
                blocks[agent] = block
        self._observers.deliver(blocks)
        if self.keeps_rows:
            self._keep(blocks)
        ended = totals.pop(JOINT)
        for agent, agent_totals in totals.items():
            for total in agent_totals:
                self._open[total.episode].add(agent, total)
        for total in ended:
            self._finished.append(self._open[total.episode].finish(total))
            del self._open[total.episode]

    def take_finished(self) -> tuple[Episode, ...]:
        finished, self._finished = self._finished, []
        return tuple(finished)

    def cut(self, *, rows_were_lost: bool = False) -> None:
        """Leaves the open episodes unfinished for good."""
        boundaries = {agent: maker.cut(self._first_episode) for agent, maker in self.makers.items()}
        self._first_episode = self._draw_first_episode()
        self._open.clear()
        if not rows_were_lost:  # Otherwise these observations may not follow the rows delivered.
            for agent, block in boundaries.items():
                self._observers.close_episodes(agent, block)

    def _draw_first_episode(self) -> int:
        """Ids are unique across drivers by their high bits. Splits use the low, seeded ones."""
        return secrets.randbits(30) << NUMBER_BITS | int(self._numbering.integers(1 << 30))

    def _keep(self, blocks: Mapping[Hashable, Block]) -> None:
        for agent, block in blocks.items():
            if agent is JOINT:
                continue
            for episode in np.unique(block.row_info["episode"]).tolist():
                part = block.take(block.row_info["episode"] == episode)
                self._open[episode].blocks.setdefault(agent, []).append(part)


def _concatenated(blocks: list[Block]) -> Trajectory:
    whole = concatenate(blocks)
    rows: Trajectory = whole.layout.unflatten(whole.leaves)
    return rows
