"""The datasets: random items, each item once, and plain rows."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Hashable, Sequence

import tensorflow as tf

from trajectory_tools.bridge import pipeline, sized
from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.datasets import placement, streaming
from trajectory_tools.datasets.mixed_feed import mixed
from trajectory_tools.datasets.mixing import Mixture
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import JOINT, choose_agents
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.filtered_series import FilteredSeries
from trajectory_tools.sources.mapped_files import MappedFiles
from trajectory_tools.sources.source import Part, Source, refuse_options
from trajectory_tools.store.anchors import CROSS
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.store import Store
from trajectory_tools.views import feeds
from trajectory_tools.views.feeds import Feed
from trajectory_tools.views.joint import JointReader, check_stacking
from trajectory_tools.views.reader import Reader
from trajectory_tools.views.view import AnyView, checked_reach

MEMORY_BUDGET = 2 << 30


def sample(
    source: Source | Mixture,
    view: AnyView,
    batch_size: int,
    seed: int | None = None,
    *,
    start: int = 0,
    agents: Collection[Hashable] | None = None,
    aligned: bool = False,
    stack: bool = False,
    memory_budget: float = MEMORY_BUDGET,
    input_context: tf.distribute.InputContext | None = None,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> tf.data.Dataset:
    """An endless dataset of random `(items, info)`. For several agents both are dicts by agent.

    Args:
        source: A buffer, files, a part of either, or a mixture. A buffer's later rows are seen.
        view: What an item is.
        batch_size: Items a batch.
        seed: Makes every iterator yield the same. Without it a buffer's own random state is used.
        start: Begins at this batch of the sequence that the seed decides, to resume a run.
        agents: Only these, of a source with several. Batches are still dicts by agent.
        aligned: Draws the same environment steps for all agents.
        stack: Then puts the agents on one axis, `[B, agents]` or `[B, T, agents]`, with no dicts.
        memory_budget: The most bytes of files to hold. What is larger is read as it is drawn.
        input_context: Each worker of `tf.distribute` reads its own episodes.
        salvage, last_rows, split, fields, image_size: Those of `tt.Files`, for a path.
    """
    options = ReadOptions(salvage, last_rows, split, fields, image_size)
    request = _Request(
        view, agents, aligned, stack, memory_budget, input_context, seed, start, is_endless=True
    )
    if not isinstance(source, Mixture):
        return request.of_one(source, options, batch_size)
    refuse_options(options)
    parts = [component.part for component in source.components]
    request.memory_budget /= max(sum(part.files is not None for part in parts), 1)
    if aligned and agents is None:
        request.agents = _common_agents(parts)
    by_source = [request.feeds(part) for part in parts]
    has_agents = any(len(part.agents) > 1 for part in parts)
    if not has_agents:  # Their names do not matter.
        by_source = [{None: feed} for found in by_source for feed in found.values()]
    if any(found.keys() != by_source[0].keys() for found in by_source):
        names = [list(found) for found in by_source]
        raise ValueError(f"the sources of a mixture have different agents: {names}")
    mixtures = {
        agent: mixed(source, [found[agent] for found in by_source], agent) for agent in by_source[0]
    }
    return request.dataset(mixtures, has_agents, batch_size)


def single_pass(
    source: Source,
    view: AnyView,
    batch_size: int,
    shuffle: bool = False,
    seed: int | None = None,
    *,
    start: int = 0,
    agents: Collection[Hashable] | None = None,
    aligned: bool = False,
    stack: bool = False,
    memory_budget: float = MEMORY_BUDGET,
    input_context: tf.distribute.InputContext | None = None,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> tf.data.Dataset:
    """Each item once, in stream order or shuffled anew for each epoch. Arguments as for `sample`.

    The last batch may be short. An agent that runs out before the others has empty batches. `start`
    leaves out that many batches of every epoch, as `skip` would, but without reading them.
    """
    if isinstance(source, Mixture):
        raise TypeError("a mixture has no end; use datasets.sample")
    request = _Request(
        view, agents, aligned, stack, memory_budget, input_context, seed, start, False, shuffle
    )
    return request.of_one(
        source, ReadOptions(salvage, last_rows, split, fields, image_size), batch_size
    )


def rows(
    source: Source,
    batch_size: int | None = None,
    *,
    agent: Hashable = None,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> tf.data.Dataset:
    """`Trajectory` rows in stream order, one at a time or in blocks of `batch_size`.

    For TFRecord files it has TensorFlow ops only, so it can be checkpointed and served by the
    tf.data service. For several agents it yields dicts by agent, which needs equally many rows;
    otherwise pass `agent=`.

    Where the next stream starts in mid-episode, the `next_step_type` before it contradicts its
    first row, so that `filter_episodes` does not join the two.
    """
    found = Part.of(
        source, ReadOptions(salvage, last_rows, split, fields, image_size)
    ).agents_series()
    if agent is not None:
        if agent not in found:
            raise ValueError(f"there is no agent {agent!r}; the source has {list(found)}")
        found = {agent: found[agent]}
    size = None if batch_size is None else whole_number("batch_size", batch_size)

    def check() -> None:
        counts = {name: series.rows for name, series in found.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"the agents' rows differ in number, {counts}. Choose one with agent=."
            )
        if not any(counts.values()):
            raise ValueError("the source is empty: it holds no row")

    made = {}
    for name, series in found.items():
        blocks = series.dataset(check)
        made[name] = blocks.unbatch() if size is None else blocks.rebatch(size)
    return sized.Untuned(tf.data.Dataset.zip(made) if len(made) > 1 else made.popitem()[1])


def _common_agents(parts: list[Part]) -> list[Hashable]:
    """In the first source's order, so that a place in a stack is one agent's in every item."""
    names = [list(part.agents) for part in parts]
    if any(set(found) != set(names[0]) for found in names):
        raise ValueError(
            f"the sources of a mixture have different agents: {names}. Name those that all have "
            "in agents=."
        )
    return names[0]


def _has_rows(series: Series, episodes: EpisodeFilter) -> bool:
    """The answer is the same for every worker."""
    if episodes.chosen:
        series = FilteredSeries(series, episodes._replace(workers=1, worker=0))
    return series.rows > 0


@dataclasses.dataclass
class _Request:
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
