"""What a run hands back."""

import dataclasses
import functools
import types
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.schema import display
from trajectory_tools.schema.specs import Array


@dataclasses.dataclass(frozen=True)
class Episode:
    """One finished episode of one copy. Raw figures are from before any wrapper."""

    id: int
    env: int
    length: int  # Environment steps.
    raw_length: int
    returns: Mapping[Hashable, float]  # Of the agents that took part.
    raw_returns: Mapping[Hashable, float]
    rows: Mapping[Hashable, Any] = dataclasses.field(default_factory=dict, repr=False)
    """From `MultiAgentDriver.episodes`: each agent's `Trajectory [T]`."""

    def __post_init__(self) -> None:
        for name in ("returns", "raw_returns", "rows"):
            object.__setattr__(self, name, types.MappingProxyType(dict(getattr(self, name))))

    def __reduce__(self) -> tuple[Any, ...]:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return Episode, (*values[:4], *map(dict, values[4:]))

    def __eq__(self, other: object) -> bool:
        """Ids are unique across runs, so they do not count."""
        return (
            isinstance(other, Episode) and self.__reduce__()[1][1:6] == other.__reduce__()[1][1:6]
        )


@dataclasses.dataclass(frozen=True)
class Result:
    """The steps that a run took, summed over copies, and the episodes that ended in it."""

    steps: int
    finished: tuple[Episode, ...]

    @property
    def episodes(self) -> int:
        return len(self.finished)

    @functools.cached_property
    def returns(self) -> Mapping[Hashable, Array]:
        """Each agent's return in each episode that it took part in."""
        return self._by_agent("returns")

    @functools.cached_property
    def raw_returns(self) -> Mapping[Hashable, Array]:
        return self._by_agent("raw_returns")

    @property
    def lengths(self) -> Array:
        return np.array([episode.length for episode in self.finished], np.int64)

    @property
    def raw_lengths(self) -> Array:
        return np.array([episode.raw_length for episode in self.finished], np.int64)

    def _by_agent(self, name: str) -> Mapping[Hashable, Array]:
        lists: dict[Hashable, list[float]] = {}
        for episode in self.finished:
            for agent, value in getattr(episode, name).items():
                lists.setdefault(agent, []).append(value)
        arrays = {agent: np.array(values) for agent, values in lists.items()}
        for array in arrays.values():
            array.flags.writeable = False
        return types.MappingProxyType(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.steps, self.finished)

    def __repr__(self) -> str:
        means = {agent: round(float(own.mean()), 3) for agent, own in self.returns.items()}
        return f"<Result: {self.steps:,} steps, {self.episodes:,} episodes, mean returns {means}>"

    def _repr_html_(self) -> str:
        lines = [
            [agent, len(own), *(f"{x:.4g}" for x in (own.mean(), own.std(), own.min(), own.max()))]
            for agent, own in self.returns.items()
        ]
        header = ["agent", "episodes", "mean return", "deviation", "lowest", "highest"]
        return display.table(header, lines, f"{self.steps:,} steps, {self.episodes:,} episodes")
