"""A series with only some of its episodes."""

import numpy as np

from trajectory_tools.formats.series import Chain, Series, Wrapped
from trajectory_tools.schema.rows import BREAK
from trajectory_tools.store.episodes import EpisodeTable
from trajectory_tools.store.filters import EpisodeFilter


class FilteredSeries(Wrapped):
    def __init__(self, whole: Series, episodes: EpisodeFilter) -> None:
        self.whole, self.layout, self._episodes = whole, whole.layout, episodes
        self.origin, self.containers = whole.origin, whole.containers

    @property
    def rows(self) -> int:  # type: ignore[override]
        """Counted each time, as a buffer's change."""
        return int(self.episodes().lines["rows"].sum())

    def episodes(self) -> EpisodeTable:
        lines, metadata = self.whole.episodes()
        lines = lines[self._episodes.mask(lines["id"])]
        rows_before = np.cumsum(lines["rows"]) - lines["rows"]
        stream_starts = lines["stream"].searchsorted(lines["stream"])
        lines["first_row"] = rows_before - rows_before[stream_starts]
        kept = metadata.keys() & lines["id"].tolist()
        return EpisodeTable(lines, {episode: metadata[episode] for episode in kept})

    def newest_are_cut(self) -> list[bool]:
        lines = self.episodes().lines
        may_go_on = set(lines["stream"][lines["is_newest"]].tolist())
        return [stream not in may_go_on for stream in range(len(self.whole.outline()))]

    def changed(self, chain: Chain) -> Chain:
        """A row is marked if the one before it is left out, so that nothing joins across a gap."""
        follows_gap = False
        for block in chain:
            is_kept = self._episodes.mask(block.row_info["episode"])
            is_after_gap = np.append(follows_gap, ~is_kept[:-1])
            follows_gap = not is_kept[-1]
            if is_kept.any():
                kept = block.take(is_kept)
                kept.row_info["flags"][is_after_gap[is_kept]] |= BREAK
                yield kept
