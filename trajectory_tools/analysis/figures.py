"""What the plots share. They are made without pyplot, so they need no screen and show once."""

import base64
import dataclasses
import io
import os
from collections.abc import Hashable

import matplotlib.figure
import numpy as np

from trajectory_tools.analysis import episode_numbers
from trajectory_tools.disk import commit, paths
from trajectory_tools.schema import display
from trajectory_tools.schema.rows import Block, concatenate
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.sources.source import Part, Source

MOST_NAMES = 30


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that a notebook can show even if pyplot was never imported.

    It has all of Matplotlib's methods, such as `savefig`.
    """

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()


@dataclasses.dataclass(frozen=True)
class Gif:
    """An animation, which a notebook shows as a cell's last value.

    Attributes:
        data: The bytes of the GIF file.
    """

    data: bytes = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the GIF file.

        Args:
            path: A file name or a URL. A file that is there is replaced.
        """
        with commit.lone_file(paths.resolve(path)) as file:
            file.write(self.data)

    def _repr_html_(self) -> str:
        return f'<img src="data:image/gif;base64,{base64.b64encode(self.data).decode()}">'


class NumberedEpisodes:
    """Each agent's episode table, with the numbers by which the plots know their lines."""

    def __init__(self, source: Source) -> None:
        found = Part.of(source).agents_series()
        self.series = {
            agent: series
            for agent, series in found.items()
            if isinstance(series.layout.spec, Trajectory)
        }
        if not self.series:
            raise ValueError("only Trajectory rows have episodes to plot")
        tables = {agent: series.episodes() for agent, series in self.series.items()}
        self.lines = {agent: table.lines for agent, table in tables.items()}
        self.numbers = episode_numbers.numbers(tables)

    def number(self, episode: int) -> int:
        """Checks it, and counts a negative one from the end."""
        count = max(int(numbers.max(initial=-1)) + 1 for numbers in self.numbers.values())
        if not -count <= episode < count:
            raise ValueError(f"there are {count:,} episodes, numbered from 0, so none is {episode}")
        return episode % count

    def rows_at(self, agent: Hashable, stream: int, positions: Array) -> Block:
        """The rows at these rising positions of one stream."""
        parts, start = [], 0
        for block in self.series[agent].chains(whole_streams=True)[stream]:
            inside = positions[(positions >= start) & (positions < start + block.size)]
            parts.append(block.take(inside - start))
            start += block.size
            if start > np.max(positions):
                break
        return concatenate(parts)


def text(name: object) -> str:
    """A name from data, as Matplotlib will show it literally."""
    shown = display.printable(name)
    return (shown if len(shown) <= 32 else f"{shown[:20]}…{shown[-11:]}").replace("$", r"\$")
