"""Files whose episodes have been mapped. A function is no key, so nothing of them is cached."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from trajectory_tools.formats import selection
from trajectory_tools.formats.series import Series, Wrapped
from trajectory_tools.sources import indexing
from trajectory_tools.sources.files import Files
from trajectory_tools.store.episodes import EpisodeTable
from trajectory_tools.store.ring import Ring


class UncachedSeries(Wrapped):
    """Does what a `FileSeries` does, with indexes that last only as long as itself."""

    def __init__(self, whole: Series, rings: dict[tuple[str, ...], Ring] | None = None) -> None:
        super().__init__(whole)
        self._rings = {} if rings is None else rings  # By their fields.

    def narrowed(self, fields: Sequence[str] | None) -> "UncachedSeries":
        return UncachedSeries(selection.selected(self.whole, fields), self._rings)

    def episodes(self) -> EpisodeTable:
        return self.whole.episodes()

    def indexed(self) -> Ring:
        fields = tuple(self.layout.names)
        if fields not in self._rings:
            self._rings[fields] = indexing.ring_of(self.whole, None, lambda _: None)
        return self._rings[fields]

    def counted(self, question: object, count: Callable[[], int]) -> int:
        return count()


@dataclasses.dataclass(frozen=True, eq=False)
class MappedFiles:
    files: Files
    series: dict[Hashable, UncachedSeries]
