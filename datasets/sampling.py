"""The datasets: random items, each item once, and plain rows."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import pipeline
from trajectory_tools.datasets import streaming
from trajectory_tools.datasets.parts import Mixture, Part, mixed
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import JOINT, choose_agents
from trajectory_tools.sources import sources
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.sources import Source
from trajectory_tools.views import feeds
from trajectory_tools.views.feeds import Feed
from trajectory_tools.views.joint import JointReader
from trajectory_tools.views.reader import Reader
from trajectory_tools.views.view import View

MEMORY_BUDGET = 2 << 30


def sample(
    source: Source | Part | Mixture,
    view: View,
    batch_size: int,
    seed: int | None = None,
    *,
    agents: Collection[Hashable] | None = None,
    aligned: bool = False,
    memory_budget: int = MEMORY_BUDGET,
    input_context: Any = None,
    **options: Any,
) -> Any:
    """An endless dataset of random `(items, info)`. For several agents both are dicts by agent.

    Args:
        source: A buffer, files, or the result of `split` or `mix`. A buffer's later rows are seen.
        view: What an item is.
        batch_size: Items a batch.
        seed: Makes every iterator yield the same. Without it a buffer's own random state is used.
        agents: Only these, of a source with several. Batches are still dicts by agent.
        aligned: Draws the same environment steps for all agents.
        memory_budget: Files that decode to more bytes than this stream through a shuffle pool.
        input_context: A `tf.distribute.InputContext`. Each worker reads its own episodes.
        **options: Those of `tt.Files`, for a path.
    """
    seeds = _Seeds(seed, input_context)

    def feeds_of(part: Part) -> dict[Hashable, Feed]:
        return _feeds(part, view, agents, aligned, memory_budget, input_context, seeds, None)

    if not isinstance(source, Mixture):
        part = Part.of(source, **options)
        return _dataset(feeds_of(part), len(part.agents) > 1, batch_size, True)
    sources.refuse_options(options)
    each = [feeds_of(part) for part in source.parts]
    if all(len(part.agents) == 1 for part in source.parts):
        each = [{None: feed} for own in each for feed in own.values()]
    if any(own.keys() != each[0].keys() for own in each):
        raise ValueError(f"the sources of a mixture have different agents: {[*map(list, each)]}")
    mixes = {a: mixed([own[a] for own in each], source.weights, seeds.next()) for a in each[0]}
    return _dataset(mixes, None not in mixes, batch_size, True)


def single_pass(
    source: Source | Part,
    view: View,
    batch_size: int,
    shuffle: bool = False,
    seed: int | None = None,
    *,
    agents: Collection[Hashable] | None = None,
    aligned: bool = False,
    memory_budget: int = MEMORY_BUDGET,
    input_context: Any = None,
    **options: Any,
) -> Any:
    """Each item once, in stream order or shuffled anew for each epoch. Arguments as for `sample`.

    The last batch may be short. An agent that runs out before the others has empty batches.
    """
    if isinstance(source, Mixture):
        raise TypeError("a mixture has no end; use datasets.sample")
    part, seeds = Part.of(source, **options), _Seeds(seed, input_context)
    found = _feeds(part, view, agents, aligned, memory_budget, input_context, seeds, shuffle)
    return _dataset(found, len(part.agents) > 1, batch_size, False)


def rows(
    source: Source, batch_size: int | None = None, *, agent: Hashable = None, **options: Any
) -> Any:
    """`Trajectory` rows in stream order, one at a time or in blocks of `batch_size`.

    For TFRecord files it has TensorFlow ops only, so it can be checkpointed and served by the
    tf.data service. For several agents it yields dicts by agent, which needs equally many rows;
    otherwise pass `agent=`.
    """
    found = {a: s for a, s in sources.series_of(source, **options).items() if a is not JOINT}
    if agent is not None:
        if agent not in found:
            raise ValueError(f"there is no agent {agent!r}; the source has {list(found)}")
        found = {agent: found[agent]}
    if batch_size is not None:
        whole_number("batch_size", batch_size)

    def check() -> None:
        counts = {a: series.rows for a, series in found.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"the agents' rows differ in number, {counts}. Choose one with agent=."
            )
        if not any(counts.values()):
            raise ValueError("the source is empty: it holds no row")

    blocks = {a: series.dataset(check) for a, series in found.items()}
    made = {a: b.rebatch(batch_size) if batch_size else b.unbatch() for a, b in blocks.items()}
    return tf.data.Dataset.zip(made) if len(made) > 1 else next(iter(made.values()))


class _Seeds:
    """Independent seeds for the agents, sources and workers of one dataset."""

    def __init__(self, seed: int | None, context: Any) -> None:
        worker = 0 if context is None else context.input_pipeline_id
        self._random = None if seed is None else np.random.default_rng([seed, worker])

    def next(self) -> int | None:
        return None if self._random is None else int(self._random.integers(1 << 62))


def _feeds(
    part: Part,
    view: View,
    chosen: Collection[Hashable] | None,
    aligned: bool,
    budget: int,
    context: Any,
    seeds: _Seeds,
    shuffle: bool | None,
) -> dict[Hashable, Feed]:
    """A feed for each agent, or one for all. It is endless where `shuffle` is None."""
    share, stores = part.share, part.whole
    if chosen is None and isinstance(stores, Files):  # An agent with no rows there never gets any.
        chosen = [agent for agent in part.agents if stores.series[agent].rows] or None
    chosen = choose_agents(part.agents, chosen)
    if context is not None:
        share = share._replace(
            workers=context.num_input_pipelines, worker=context.input_pipeline_id
        )
    if isinstance(stores, Files):
        wanted = stores.series if aligned else {a: stores.series[a] for a in chosen}
        size = sum(s.rows * (s.layout.row_bytes + streaming.ROW_OVERHEAD) for s in wanted.values())
        if size > budget and aligned:
            raise ValueError(
                f"aligned samples need all rows at hand, and the files' {size:,} bytes exceed the "
                "memory_budget. Raise it, or map them from disk with tt.load(path, directory=...)."
            )
        if size > budget:
            return {
                agent: streaming.streamed(
                    agent, series, view, share, int(budget) // len(wanted),
                    shuffle=shuffle is not False, endless=shuffle is None, seed=seeds.next(),
                )
                for agent, series in wanted.items()
            }  # fmt: skip
        stores = sources.load_all(wanted, seed=None).stores()
    agents = {agent: store for agent, store in stores.items() if agent is not JOINT}
    readers: dict[Hashable, Reader]
    if aligned:
        readers = {JOINT: JointReader(stores.get(JOINT), agents, view, share, chosen)}
    else:
        readers = {agent: Reader(agents[agent], view, share) for agent in chosen}
    if shuffle is None:
        return {agent: feeds.endless(reader, seeds.next()) for agent, reader in readers.items()}
    return {a: feeds.each_once(reader, shuffle, seeds.next()) for a, reader in readers.items()}


def _dataset(found: dict[Hashable, Feed], by_agent: bool, batch_size: int, endless: bool) -> Any:
    whole_number("batch_size", batch_size)
    lone = JOINT in found or not by_agent
    return pipeline.dataset(next(iter(found.values())) if lone else found, batch_size, endless)
