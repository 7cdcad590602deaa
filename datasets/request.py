"""From what a dataset is asked to be, and a source, to the feeds that make it."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Hashable

import tensorflow as tf

from trajectory_tools.bridge import pipeline, sized
from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.datasets import placement, streaming
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import JOINT, choose_agents
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.filtered_series import FilteredSeries
from trajectory_tools.sources.mapped_files import MappedFiles
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.anchors import CROSS
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.store import Store
from trajectory_tools.views import feeds
from trajectory_tools.views.feeds import Feed
from trajectory_tools.views.joint import JointReader, check_stacking
from trajectory_tools.views.reader import Reader
from trajectory_tools.views.view import AnyView, checked_reach


def _has_rows(series: Series, episodes: EpisodeFilter) -> bool:
    """The answer is the same for every worker."""
    if episodes.chosen:
        series = FilteredSeries(series, episodes._replace(workers=1, worker=0))
    return series.rows > 0


@dataclasses.dataclass
class Request:
    """What a dataset is to be, whatever its source."""

    view: AnyView
    agents: Collection[Hashable] | None
    aligned: bool
    stack: bool
    memory_budget: float
    context: tf.distribute.InputContext | None
    seed: int | None
    start: int
    is_endless: bool
    shuffle: bool = True

    def __post_init__(self) -> None:
        self._workers, self._worker = 1, 0
        if self.context is not None:
            self._workers = self.context.num_input_pipelines
            self._worker = self.context.input_pipeline_id
        checked_reach(self.view)
        if not isinstance(self.memory_budget, numbers.Real) or not self.memory_budget >= 0:
            found = self.memory_budget
            raise ValueError(
                f"memory_budget must be a number of bytes such as 2e9, found {found!r}"
            )
        check_stacking(self.aligned, self.stack)
        if self.start and self.shuffle and self.seed is None:
            raise ValueError("start= resumes the batches that a seed decides. Pass seed= too.")

    def of_one(self, source: Source, options: ReadOptions, batch_size: int) -> tf.data.Dataset:
        part = Part.of(source, options, self.view.needed_fields if self.agents is None else None)
        made = self.dataset(self.feeds(part), len(part.agents) > 1, batch_size)
        if not self.aligned or self.agents is not None or not isinstance(source, AgentBuffers):
            return made

        @functools.lru_cache(maxsize=1)
        def with_agents(count: int) -> tf.data.Dataset | None:
            """A dataset's structure is fixed, so agents that join need a new one."""
            return None if count == len(part.agents) else self.of_one(source, options, batch_size)

        return sized.renewed(made, lambda: with_agents(len(source)))

    def dataset(
        self, found: dict[Hashable, Feed], by_agent: bool, batch_size: int
    ) -> tf.data.Dataset:
        seed = None if self.seed is None else [self.seed, self._worker]
        made = found if by_agent and JOINT not in found else next(iter(found.values()))
        return pipeline.dataset(made, whole_number("batch_size", batch_size), seed, self.start)

    def feeds(self, part: Part) -> dict[Hashable, Feed]:
        """A feed for each agent, or one for all."""
        episodes = part.episodes._replace(workers=self._workers, worker=self._worker)
        if episodes.leaves_gaps and self.view.reach().at_end == CROSS:
            raise ValueError(
                "Rollouts cross episodes, so they cannot be split or selected by episode. Draw "
                "them from tt.load(part), whose streams stop wherever an episode was left out."
            )
        if not isinstance(part.whole, dict):
            return self._of_files(part.whole, episodes)
        chosen = choose_agents(part.agents, self.agents)
        return self._of_stores(part.whole, chosen, episodes, is_seeded=self.seed is not None)

    def _of_files(
        self, files: Files | MappedFiles, episodes: EpisodeFilter
    ) -> dict[Hashable, Feed]:
        chosen = choose_agents(Part(files).agents, self.agents)
        if self.agents is None and len(chosen) > 1 and not self.aligned:
            # An agent with no rows there never gets any.
            chosen = [
                agent for agent in chosen if _has_rows(files.series[agent], episodes)
            ] or chosen
        wanted: dict[Hashable, placement.OnDisk] = dict(files.series) if self.aligned else {}
        wanted |= {agent: files.series[agent].narrowed(self.view.needed_fields) for agent in chosen}
        if stores := placement.stores(wanted, self.memory_budget):
            return {
                agent: dataclasses.replace(feed, live=(), is_fixed=True)
                for agent, feed in self._of_stores(stores, chosen, episodes, is_seeded=True).items()
            }
        if self.aligned:
            raise ValueError(
                "aligned samples need any row at hand, but these files exceed the memory_budget, "
                "and are gzipped, remote or being rolled over. Raise it, or tt.export a plain copy."
            )
        budget = int(self.memory_budget) // len(wanted)
        order = streaming.Order(self.shuffle, self.is_endless)
        return {
            agent: streaming.feed(agent, series, self.view, episodes, budget, order)
            for agent, series in wanted.items()
        }

    def _of_stores(
        self,
        stores: dict[Hashable, Store],
        chosen: list[Hashable],
        episodes: EpisodeFilter,
        is_seeded: bool,
    ) -> dict[Hashable, Feed]:
        if self.aligned:
            agents = {agent: store for agent, store in stores.items() if agent is not JOINT}
            reader = JointReader(stores.get(JOINT), agents, self.view, episodes, chosen, self.stack)
            return {JOINT: self._feed(reader, is_seeded)}
        return {
            agent: self._feed(Reader(stores[agent], self.view, episodes), is_seeded)
            for agent in chosen
        }

    def _feed(self, reader: Reader, is_seeded: bool) -> Feed:
        if self.is_endless:
            return feeds.endless(reader, is_seeded)
        return feeds.each_once(reader, self.shuffle)
