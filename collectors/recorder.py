"""Turns logged ticks into delivered rows and finished episodes."""

import collections
import contextlib
import dataclasses
import secrets
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.joining import Total
from trajectory_tools.collectors.observers import Observers
from trajectory_tools.collectors.results import Episode
from trajectory_tools.collectors.rollouts import RolloutLog
from trajectory_tools.collectors.row_maker import Joined, RowMaker
from trajectory_tools.schema.episode_ids import NUMBER_BITS
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import path_name
from trajectory_tools.schema.rows import ENDS, JOINT, Block, concatenate
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory


@dataclasses.dataclass
class _OpenEpisode:
    returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    raw_returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    blocks: dict[Hashable, list[Block]] = dataclasses.field(default_factory=dict)
    infos: dict[Hashable, Metadata] = dataclasses.field(default_factory=dict)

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
            infos=self.infos,
        )


class EpisodeRecorder:
    def __init__(self, observers: Observers, copies: int) -> None:
        self._observers, self._copies = observers, copies
        self._writer = secrets.token_hex(8)
        self._first_episode = 0
        self._open: dict[int, _OpenEpisode] = collections.defaultdict(_OpenEpisode)
        self._finished: list[Episode] = []
        self._unrecorded: set[Hashable] = set()  # Only their returns are kept.
        self._rollout: RolloutLog | None = None
        self.makers: dict[Hashable, RowMaker] = {}
        self.keeps_rows = False

    def declare(self, agent: Hashable, spec: AgentSpec, info: Layout, is_recorded: bool) -> None:
        maker = RowMaker(spec, info, self._copies, self._writer)
        if is_recorded:
            self._observers.deliver({agent: maker.join(None, self._first_episode)})
        else:
            self._unrecorded.add(agent)
        self.makers[agent] = maker

    def widen(self, agent: Hashable, spec: AgentSpec, info: Layout) -> None:
        """Gives an agent an info with more fields."""
        before = self.makers[agent]
        try:
            self.declare(agent, spec, info, is_recorded=True)
        except ValueError as error:
            raise ValueError(
                f"{error} This policy records more than the one before, and not every observer can "
                "gain fields. Give the driver this policy first, and the other with set_policy."
            ) from None
        self.makers[agent].continue_from(before, agent in self._observers.always_random)

    def forget(self, agent: Hashable) -> None:
        del self.makers[agent]
        self._unrecorded.discard(agent)

    @contextlib.contextmanager
    def logging_to(self, rollout: RolloutLog) -> Iterator[None]:
        self._rollout = rollout
        try:
            yield
        finally:
            self._rollout = None

    def flush(self, upcoming: Mapping[Hashable, Array]) -> None:
        """Delivers every complete row."""
        rows, totals = {}, {}
        for agent, maker in self.makers.items():
            joined = maker.join(upcoming.get(agent), self._first_episode)
            if joined.totals:
                totals[agent] = joined.totals
                if maker.has_kept_infos:
                    joined.metadata = self._last_infos(agent, joined.block())
            if agent in self._unrecorded:
                continue
            if self._rollout is not None:
                self._rollout.add(agent, joined)
            if len(joined.row_info):
                rows[agent] = joined
        self._observers.deliver(rows)
        if self.keeps_rows:
            self._keep(rows)
        ended = totals.pop(JOINT, ())
        for agent, agent_totals in totals.items():
            for total in agent_totals:
                self._open[total.episode].add(agent, total)
        for total in ended:
            self._finished.append(self._open[total.episode].finish(total))
            del self._open[total.episode]

    def _last_infos(self, agent: Hashable, block: Block) -> dict[int, Metadata]:
        """Gives the kept infos of final observations to their episodes. Returns them by id."""
        layout, metadata = block.layout, dict[int, Metadata]()
        fields = layout.under("policy_info", "info"), layout.under("policy_info", "has_info")
        for row in np.flatnonzero(block.row_info["flags"] & ENDS).tolist():
            episode, present, absent = block.row_info["episode"].item(row), {}, {}
            for field, flag in zip(*fields):
                name, value = path_name(layout.paths[field][2:]), np.array(block.leaves[field][row])
                if block.leaves[flag][row]:
                    present[name] = value
                else:
                    absent[name] = np.full(value.shape, np.nan)
            self._open[episode].infos[agent] = present | absent
            if present:
                metadata[episode] = present
        return metadata

    def take_finished(self) -> tuple[Episode, ...]:
        finished, self._finished = self._finished, []
        return tuple(finished)

    def cut(self, *, rows_were_lost: bool = False) -> None:
        """Leaves the open episodes unfinished for good."""
        boundaries = {agent: maker.cut(self._first_episode) for agent, maker in self.makers.items()}
        self._open.clear()
        if not rows_were_lost:  # Otherwise these observations may not follow the rows delivered.
            for agent, block in boundaries.items():
                self._observers.close_episodes(agent, block)

    def number_from(self, seeded: int) -> None:
        """Ids are unique across drivers by their high bits. Splits use the low, seeded ones."""
        self._first_episode = secrets.randbits(30) << NUMBER_BITS | seeded % (1 << 30)

    def _keep(self, rows: Mapping[Hashable, Joined]) -> None:
        for agent, joined in rows.items():
            if agent is JOINT:
                continue
            block = joined.block()
            for episode in np.unique(block.row_info["episode"]).tolist():
                part = block.take(block.row_info["episode"] == episode)
                self._open[episode].blocks.setdefault(agent, []).append(part)


def _concatenated(blocks: list[Block]) -> Trajectory:
    whole = concatenate(blocks)
    rows: Trajectory = whole.layout.unflatten(whole.leaves)
    return rows
