"""Files that show a bar while they are read."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.sources.files import Files


class _Counted(Series):
    def __init__(self, series: Series, bar: Any) -> None:
        self._series, self._bar = series, bar
        self.layout, self.rows = series.layout, series.rows

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return [self._count(chain) for chain in self._series.chains(whole_streams, as_written)]

    def outline(self) -> list[Chain]:
        return [self._count(chain) for chain in self._series.outline()]

    @property
    def text_bytes(self) -> int:
        return self._series.text_bytes

    def _count(self, chain: Chain) -> Chain:
        for block in chain:
            if self._bar.n >= self._bar.total:  # Another pass.
                self._bar.reset()
            self._bar.update(block.size)
            yield block


@contextlib.contextmanager
def opened(paths: Sequence[str], doing: str, **options: Any) -> Iterator[Files]:
    """Whatever another library prints meanwhile stays out of the command's output."""
    with contextlib.redirect_stdout(sys.stderr):
        files = Files(paths[0] if len(paths) == 1 else paths, **options)
        total = sum(files.series[agent].rows for agent in files.agents)
        style: Any = {"unit": " rows", "unit_scale": True, "delay": 1, "leave": False}
        with tqdm(desc=doing, total=total, disable=None, **style) as bar:
            if not bar.disable:
                files.series = {
                    agent: series if agent is JOINT else _Counted(series, bar)
                    for agent, series in files.series.items()
                }
            yield files
