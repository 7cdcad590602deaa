"""What a run hands back."""

import dataclasses
import functools
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.schema import display
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory


@dataclasses.dataclass(frozen=True)
class Episode:
    """One finished episode of one copy of the environment.

    Attributes:
        id: Its id in `tt.episode_table`, which is unique across runs.
        env: The number of the copy that played it.
        length: Its number of environment steps.
        raw_length: That number before any of our wrappers, such as `FrameSkip`.
        returns: The sum of the rewards of each agent that took part.
        raw_returns: Those sums before any of our wrappers, such as `ScaleRewards`.
        rows: Each agent's `Trajectory [T]`. Only `MultiAgentDriver.episodes` fills it.
        infos: By agent, the values of its last info that `make_env(info=...)` keeps, or NaN.
    """

    id: int = dataclasses.field(compare=False)
    env: int
    length: int
    raw_length: int
    returns: Mapping[Hashable, float]
    raw_returns: Mapping[Hashable, float]
    rows: Mapping[Hashable, Trajectory] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )
    infos: Mapping[Hashable, Mapping[str, Array]] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name in ("returns", "raw_returns", "rows", "infos"):
            object.__setattr__(self, name, types.MappingProxyType(dict(getattr(self, name))))

    def __reduce__(self) -> tuple[Any, ...]:
        """Read-only mappings cannot be pickled."""
        mappings = dict(self.returns), dict(self.raw_returns), dict(self.rows), dict(self.infos)
        return Episode, (self.id, self.env, self.length, self.raw_length, *mappings)


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run or an evaluation did.

    Attributes:
        steps: The environment steps that it took, summed over the copies.
        finished: Each `Episode` that ended in it.
        agents: The environment's agents. One that finished no episode has empty `returns`.
    """

    steps: int
    finished: tuple[Episode, ...]
    agents: tuple[Hashable, ...] = dataclasses.field(default=(), compare=False)

    @property
    def episodes(self) -> int:
        """The number of episodes that ended."""
        return len(self.finished)

    @functools.cached_property
    def returns(self) -> Mapping[Hashable, Array]:
        """By agent, an array of its return in each episode that it took part in."""
        return _by_agent((episode.returns for episode in self.finished), self.agents)

    @functools.cached_property
    def raw_returns(self) -> Mapping[Hashable, Array]:
        """The `returns` before any of our wrappers, such as `ScaleRewards`."""
        return _by_agent((episode.raw_returns for episode in self.finished), self.agents)

    @functools.cached_property
    def infos(self) -> Mapping[Hashable, Mapping[str, Array]]:
        """Each episode's last kept info, or NaN, by agent and key and in line with `returns`."""
        found = {}
        for agent in self.returns:
            lasts = [one.infos.get(agent, {}) for one in self.finished if agent in one.returns]
            found[agent] = {key: np.array([last[key] for last in lasts]) for key in lasts[0]}
        return types.MappingProxyType(found)

    @property
    def lengths(self) -> Array:
        """An array of each episode's number of environment steps."""
        return np.array([episode.length for episode in self.finished], np.int64)

    @property
    def raw_lengths(self) -> Array:
        """The `lengths` before any of our wrappers, such as `FrameSkip`."""
        return np.array([episode.raw_length for episode in self.finished], np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.steps, self.finished, self.agents)

    def __repr__(self) -> str:
        means = {agent: round(float(returns.mean()), 3) for agent, returns in self.returns.items()}
        return f"<Result: {self.steps:,} steps, {self.episodes:,} episodes, mean returns {means}>"

    def _repr_html_(self) -> str:
        lines = []
        for agent, returns in self.returns.items():
            figures = returns.mean(), returns.std(), returns.min(), returns.max()
            lines.append([agent, len(returns), *(f"{figure:.4g}" for figure in figures)])
        header = ["agent", "episodes", "mean return", "deviation", "lowest", "highest"]
        return display.table(header, lines, f"{self.steps:,} steps, {self.episodes:,} episodes")


class _Returns(dict[Hashable, Array]):
    agents: tuple[Hashable, ...]

    def __missing__(self, agent: Hashable) -> Array:
        if agent not in self.agents:
            raise KeyError(
                f"expected one of the agents {[*(self.agents or self)]}, found {agent!r}"
            )
        return np.empty(0)


def _by_agent(
    episodes: Iterable[Mapping[Hashable, float]], agents: tuple[Hashable, ...]
) -> Mapping[Hashable, Array]:
    lists: dict[Hashable, list[float]] = {}
    for returns in episodes:
        for agent, value in returns.items():
            lists.setdefault(agent, []).append(value)
    arrays = _Returns({agent: np.array(values) for agent, values in lists.items()})
    arrays.agents = agents
    for array in arrays.values():
        array.flags.writeable = False
    return types.MappingProxyType(arrays)
