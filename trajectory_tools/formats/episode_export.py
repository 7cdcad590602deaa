"""Exports to the formats that hold whole episodes: RLDS and Minari."""

import base64
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats import registry as formats
from trajectory_tools.formats.destination import Destination
from trajectory_tools.formats.episodes import NOTES_VERSION, STEP_TYPE, Episode, stops
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import ACTS, BREAK, ENDS, FIRST, LAST, STARTS, Block, label
from trajectory_tools.schema.specs import Layout
from trajectory_tools.schema.trajectories import Trajectory

_GROUPS, _GROUP_BYTES = 16, 64 << 20


def write(series: Mapping[Hashable, Series], destination: Destination, format: str) -> None:
    """A lone agent gets the folder itself, and several a subfolder each."""
    has_parts = len(series) > 1
    for agent, own in series.items():
        if not own.rows:
            warnings.warn(f"{label(agent)}it has no rows, so it gets no dataset", stacklevel=4)
            continue
        name, staged = paths.name(destination.folder), destination.stage
        if has_parts:
            name = names.folder(agent)
            staged = paths.join(staged, name)
            filesystem.make_folders(staged)
        formats.module(format).write(Export(agent, own, staged, name, has_parts))
    destination.publish(filesystem.files_below(destination.stage))


class Export:
    """One agent's rows on their way out, and the notes that will bring them back unchanged."""

    def __init__(
        self, agent: Hashable, series: Series, directory: str, name: str, is_part: bool
    ) -> None:
        """It is written in `directory`, and its folder will have this `name`."""
        self.agent, self.series, self.directory = agent, series, directory
        self.name, self._is_part = name, is_part
        spec = series.layout.spec
        if not isinstance(spec, Trajectory):
            raise ValueError(
                f"{label(agent)}only Trajectory rows have episodes, found the fields "
                f'{series.layout.names}. Export them with format="tfrecord".'
            )
        kinds = {
            name: dataclasses.replace(getattr(spec, name), dtype=STEP_TYPE.dtype)
            for name in ("step_type", "next_step_type")
        }
        self.layout = Layout(spec._replace(**kinds))
        self._kind, self._next_kind = map(self.layout.names.index, kinds)
        sidecar.contents(self.layout)  # Refuses keys that are not strings, or that collide.
        self.groups: list[list[int]] = []  # For each stream, the episodes in each of its groups.
        self.rows = 0

    def refuse(self, path: Path, reason: str) -> ValueError:
        return ValueError(f"{label(self.agent)}field {path_name(path)!r}: {reason}")

    def episodes(
        self, fits: Callable[[Episode], bool] = lambda _: True
    ) -> Iterator[tuple[Episode, bool]]:
        """Each episode that fits the format, and whether it opens a group."""
        most = min(self.series.rows // _GROUPS, _GROUP_BYTES // self.layout.row_bytes)
        for chain in self.series.chains(whole_streams=True):
            follows, held = False, 0
            for episode, broken in self._split(chain):
                if not fits(episode):
                    follows = False
                    continue
                if broken or not follows:
                    self.groups.append([])
                if opens := not self.groups[-1] or held > most:
                    self.groups[-1].append(0)
                    held = 0
                self.groups[-1][-1] += 1
                held += len(episode.flags)
                self.rows += len(episode.flags)
                follows = bool(episode.flags[-1] & ENDS)
                yield episode, opens

    def _split(self, chain: Chain) -> Iterator[tuple[Episode, bool]]:
        """Cuts where the store would. Also says whether a gap comes before the episode."""
        parts: list[Block] = []
        for block in (block for block in chain if len(block.marks)):
            marks, kinds = block.marks.copy(), block.leaves[self._kind]
            marks["flags"] |= np.where(kinds == LAST, ENDS, ACTS).astype(np.uint8)
            marks["flags"][kinds == FIRST] |= STARTS
            block = block._replace(marks=marks)
            before = np.concatenate([parts[-1].marks[-1:] if parts else marks[:1], marks[:-1]])
            opens = (marks["flags"] & (STARTS | BREAK) != 0) | (before["flags"] & ENDS != 0)
            opens |= marks["episode"] != before["episode"]
            edges = [0, *(np.flatnonzero(opens[1:]) + 1).tolist(), len(marks)]
            for start, stop in zip(edges, edges[1:]):
                if parts and opens[start]:
                    yield self._join(parts, marks["flags"][start] & (STARTS | BREAK) == STARTS)
                    parts = []
                parts.append(block.take(slice(start, stop)))
        if parts:
            yield self._join(parts, False)

    def _join(self, parts: list[Block], followed: bool) -> tuple[Episode, bool]:
        leaves = [np.concatenate(leaf) for leaf in zip(*(part.leaves for part in parts))]
        for i in (self._kind, self._next_kind):
            leaves[i] = leaves[i].astype(np.int32)
        flags = np.concatenate([part.marks["flags"] for part in parts])
        if followed and (leaves[self._next_kind][-1] == LAST or stops(self.layout, leaves)[-1]):
            flags[-1] |= ENDS  # It was over, and its boundary row was left out.
        return Episode(leaves, flags & (ACTS | STARTS | ENDS)), bool(flags[0] & BREAK)

    def notes(self) -> dict[str, Any]:
        if not self.rows:
            raise ValueError(f"{label(self.agent)}there is no episode to export. Collect more.")
        return {
            "version": NOTES_VERSION,
            "agent": names.to_json(self.agent),
            "is_part": self._is_part,
            "groups": self.groups,
            "spec": base64.b64encode(sidecar.encode(self.layout.spec)).decode(),
        }
