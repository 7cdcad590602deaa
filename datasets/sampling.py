"""The datasets: random items, each item once, and plain rows."""

from collections.abc import Collection, Hashable, Sequence

import tensorflow as tf

from trajectory_tools.bridge import sized
from trajectory_tools.datasets.mixed_feed import mixed
from trajectory_tools.datasets.mixing import Mixture
from trajectory_tools.datasets.request import Request
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.sources.source import Part, Source, refuse_options
from trajectory_tools.views.view import AnyView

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
    """Makes an endless dataset of random batches.

    A buffer may still be empty, if its `data_spec` or a driver has told it what a row is.

    Args:
        source: Buffers, a path, `Files`, a `Part` of any of them, or a `Mixture`. Rows that are
            added to a buffer later are drawn too.
        view: What an item is, such as `tt.Transitions()`.
        batch_size: The number of items in a batch, for each agent.
        seed: Makes every iterator yield the same batches. Without it, a buffer's own random state
            is used.
        start: Begins at this batch of the sequence that `seed` decides, to resume a run.
        agents: The agents to draw for, of a source with several. Batches are still dicts by agent.
        aligned: Draws the same environment steps for all agents. Each info is then a `JointInfo`.
        stack: With `aligned`, puts the agents on one axis in place of the dicts: `[B, agents, ...]`
            or `[B, T, agents, ...]`.
        memory_budget: The most bytes of files to hold, by default 2 GiB. What is larger is read as
            it is drawn.
        input_context: Gives each worker of `tf.distribute` its own episodes.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        A dataset of `(items, info)`, where `info` is an `Info`. For a source with several agents,
        both are dicts by agent.

    Example:
        >>> buffer = tt.from_arrays(np.zeros((100, 3)), np.zeros(100), episode_ends=[40, 100])
        >>> items, info = next(iter(datasets.sample(buffer, tt.Windows(4), batch_size=32)))
        >>> items.observation.shape
        TensorShape([32, 4, 3])
    """
    options = ReadOptions(salvage, last_rows, split, fields, image_size)
    request = Request(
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
    """Makes a dataset that gives each item once, as for an epoch or an evaluation.

    A pass covers the items that exist when it starts. `len(dataset)` is its number of batches.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        view: What an item is, such as `tt.Windows(4)`.
        batch_size: The number of items in a batch. The last batch may be short, and an agent that
            runs out before the others has empty batches.
        shuffle: Gives each pass a new random order, in place of stream order.
        seed: Decides those orders.
        start: Leaves out this many batches of every pass, without reading them. With `shuffle`, it
            needs `seed`.
        agents, aligned, stack, memory_budget, input_context: As for `datasets.sample`.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        A dataset of `(items, info)`, like that of `datasets.sample`.
    """
    if isinstance(source, Mixture):
        raise TypeError("a mixture has no end; use datasets.sample")
    request = Request(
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
    """Makes a dataset of the stored rows in stream order, for pipelines of your own.

    For TFRecord files it has TensorFlow ops only, so it can be checkpointed and served by the
    tf.data service. Where the next stream starts in mid-episode, the `next_step_type` before it
    contradicts its first row, so that `datasets.filter_episodes` does not join the two.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        batch_size: Gives blocks of this many rows, which is faster than one at a time.
        agent: The agent to read, of a source with several.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        A dataset of `Trajectory`, with no info. For several agents and no `agent`, it yields dicts
        by agent, and all must have equally many rows.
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
