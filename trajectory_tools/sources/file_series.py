"""One agent's rows in files, with what is cached of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trajectory_tools._lazy import tf
from trajectory_tools.formats import cache, selection
from trajectory_tools.formats.series import Series, Wrapped
from trajectory_tools.schema import metadata
from trajectory_tools.sources import indexing
from trajectory_tools.store.episodes import LINE, EpisodeTable
from trajectory_tools.store.ring import Ring


class FileSeries(Wrapped):
    def __init__(self, whole: Series, name: object, files: Callable[[], list[str]]) -> None:
        """`name` tells it from every other series, and `files` lists what it is read from."""
        super().__init__(whole)
        self._name, self._files = name, files

    def narrowed(self, fields: Sequence[str] | None) -> "FileSeries":
        return FileSeries(selection.selected(self.whole, fields), self._name, self._files)

    def dataset(self, check: Callable[[], None]) -> "tf.data.Dataset":
        return self.whole.dataset(check)

    def episodes(self) -> EpisodeTable:
        key = self._table_key()
        if key.size < cache.WORTH_KEEPING_BYTES:
            return self.whole.episodes()
        return cache.read(key, lambda draft: _write(self.whole.episodes(), draft), _table_in)

    def indexed(self) -> Ring:
        """A ring whose values stay in the files."""
        key = self._key("index", self.layout.describe())
        table_key = self._table_key()

        def keep(table: EpisodeTable) -> None:
            cache.read(table_key, lambda draft: _write(table, draft), lambda _: None)

        return indexing.ring_of(self.whole, key, keep)

    def counted(self, question: object, count: Callable[[], int]) -> int:
        """A number that takes a pass to find. `question` tells it from others."""
        return int(cache.remembered(self._key("count", question), count))

    def _table_key(self) -> cache.Key:
        return self._key("episodes")

    def _key(self, *question: object) -> cache.Key:
        return cache.Key.of((self._name, *question), self._files(), self.rows)


def _write(table: EpisodeTable, draft: cache.Draft) -> dict[str, Any]:
    texts = [(episode, metadata.to_json(values)) for episode, values in table.metadata.items()]
    return {"count": len(table.lines), "lines": draft.add_array(table.lines), "metadata": texts}


def _table_in(entry: cache.Entry) -> EpisodeTable:
    lines = entry.fill(np.empty(entry.summary["count"], LINE), entry.summary["lines"])
    texts = entry.summary["metadata"]
    return EpisodeTable(lines, {episode: metadata.from_json(text) for episode, text in texts})
