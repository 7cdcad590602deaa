"""`map_episodes`: a source with a function applied to each of its episodes."""

from collections.abc import Hashable

from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.rows import JOINT, label
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.sources import loading
from trajectory_tools.sources.episode_function import EpisodeFunction
from trajectory_tools.sources.mapped_files import MappedFiles, UncachedSeries
from trajectory_tools.sources.mapped_series import MappedSeries
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.store import Store


def map_episodes(source: Source, function: EpisodeFunction) -> Part:
    """Applies a function to each episode that a source has now.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        function: Gets a copy of one agent's episode as a NumPy `Trajectory [T]`. It returns one
            with the same step types and any other fields, alike for all episodes. It is called at
            once, and once for each episode. Encoded images arrive as placeholders, which it may
            move, rename or drop.

    Returns:
        A source with the new episodes. Over buffers it is a copy, which has no priorities and gets
        no later rows.

    Example:
        >>> buffer = tt.from_arrays([10, 11], [0, 1], rewards=[1, 2])
        >>> scaled = datasets.map_episodes(buffer, lambda e: e._replace(reward=e.reward * 10))
        >>> tt.episode_table(scaled)["total_reward"].tolist()
        [30.0]
    """
    if not callable(function):
        raise TypeError(f"expected a function from a Trajectory to another, found {function!r}")
    part = Part.of(source)
    with part.held_still():
        found = part.series()
        mapped = {agent: _mapped(agent, series, function) for agent, series in found.items()}
        if not any(mapped[agent].rows for agent in part.agents):
            raise ValueError("there is no episode to map: the source is empty. Collect first.")
        # The filter stays, so that a later split is independent of the earlier ones.
        if isinstance(part.whole, dict):
            return Part(_copied(mapped, next(iter(part.whole.values()))), part.episodes)
    assert part.files is not None
    uncached = {agent: UncachedSeries(series) for agent, series in mapped.items()}
    return Part(MappedFiles(part.files, uncached), part.episodes)


def _mapped(agent: Hashable, series: Series, function: EpisodeFunction) -> Series:
    if agent is JOINT:
        return series
    if not isinstance(series.layout.spec, Trajectory):
        raise ValueError(
            f"{label(agent)}only Trajectory rows have episodes to map, found the fields "
            f"{series.layout.names}. Change such rows with the dataset's own map."
        )
    return MappedSeries(agent, series, function)


def _copied(found: dict[Hashable, Series], like: Store) -> dict[Hashable, Store]:
    capacity = loading.rows_needed(found)
    buffers = AgentBuffers(capacity, None, directory=like.directory, compress=like.compress)
    loading.fill(buffers, found)
    return buffers.stores()
