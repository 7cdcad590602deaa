"""Files that show a bar while they are read."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from trajectory_tools.formats.series import Chain, Series, Wrapped
from trajectory_tools.sources.files import Files


class _Counted(Wrapped):
    def __init__(self, series: Series, bar: Any) -> None:
        super().__init__(series)
        self._bar = bar

    def changed(self, chain: Chain) -> Chain:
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
                for agent in files.agents:
                    files.series[agent].whole = _Counted(files.series[agent].whole, bar)
            yield files
