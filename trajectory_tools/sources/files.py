"""`Files`: finds what a path, glob, folder or list holds."""

import functools
import os
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import natsort

from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats import registry as formats
from trajectory_tools.formats.search import Found, Search
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord import runs, sidecar
from trajectory_tools.formats.tfrecord import shards as tfrecord
from trajectory_tools.formats.tfrecord.conventions import LastRows
from trajectory_tools.formats.tfrecord.runs import Run
from trajectory_tools.schema import display
from trajectory_tools.schema.rows import JOINT, LONE_AGENT

Location = paths.PathLike | Sequence[paths.PathLike]
_ATTEMPTS = 3


class Files:
    """Experience on disk, as it stands now. Any function that takes a source takes one of these.

    Args:
        path: A file, a glob, a folder or a list of them, on any `tf.io.gfile` file system.
        salvage: Reads the good rows of a damaged file, and passes over a missing one.
        last_rows: Whether other programs' LAST rows are "filler" or hold a "real" action. By
            default the data decides.
        split: Of an RLDS dataset; by default "train", or its only one.
    """

    def __init__(
        self,
        path: Location,
        *,
        salvage: bool = False,
        last_rows: LastRows | None = None,
        split: str | None = None,
    ) -> None:
        if last_rows not in (None, "filler", "real"):
            raise ValueError(f'last_rows must be "filler" or "real", found {last_rows!r}')
        if not isinstance(path, str | os.PathLike | list | tuple):
            raise TypeError(f"expected a buffer, a path or a list of paths, found {path!r}")
        given = [path] if isinstance(path, str | os.PathLike) else path
        self._patterns = [paths.resolve(one) for one in given]
        self._salvage, self._last_rows, self._split = salvage, last_rows, split
        for attempts_left in reversed(range(_ATTEMPTS)):
            search = Search()
            try:
                self._open(search)
                return
            except (OSError, ValueError):  # A dataset may have been replaced under our hands.
                if not attempts_left or not search.may_be_stale():
                    raise

    def _open(self, search: Search) -> None:
        self.paths = [match for pattern in self._patterns for match in _expand(pattern)]
        self.metadata: dict[str, Any] = {}
        self.series: dict[Hashable, Series] = {}
        shown = ", ".join(self._patterns[:3])
        found: dict[str, Found] = {}  # Links and overlapping patterns may lead to a file twice.
        for one in self.paths:
            if filesystem.is_folder(one):
                for each in search.below(one):
                    found.setdefault(paths.canonical(each.path), each)
            elif not search.is_leftover(one):
                found.setdefault(paths.canonical(one), Found(one, formats.TFRECORD))
        shards = [each.path for each in found.values() if each.format == formats.TFRECORD]
        for folder, format in found.values():
            if format != formats.TFRECORD:
                own = formats.module(format).read(folder, self._split, self._last_rows)
                if shards or own.keys() & self.series.keys():
                    raise ValueError(f"{shown} holds several datasets, such as {folder}. Name one.")
                self.series |= own
        strangers = search.strangers(shards)
        if shards:
            self._add_shards([path for path in shards if path not in strangers], search)
        if strangers:
            warnings.warn(
                f"{min(strangers)} (one of {len(strangers):,}) is not in its run's manifest, and "
                "so is no part of the run. To read it, name it without the run's own shards.",
                stacklevel=3,
            )
        if not self.agents:
            raise FileNotFoundError(
                f"{shown} holds no experience: no RLDS or Minari dataset, and no TFRecord rows "
                "that their writer has committed"
            )

    def reopened(self) -> "Files":
        """The same paths, as they stand now."""
        return Files(
            self._patterns, salvage=self._salvage, last_rows=self._last_rows, split=self._split
        )

    @property
    def agents(self) -> list[Hashable]:
        return [agent for agent in self.series if agent is not JOINT]

    def _add_shards(self, files: list[str], search: Search) -> None:
        salvage, last_rows = self._salvage, self._last_rows
        shards: dict[Hashable, list[tfrecord.Shard]] = {}
        siblings, visit = functools.cache(_predecessors), functools.cache(self._visit)
        for path in files:
            run, relative = search.place(path) or (None, "")
            entry, is_rolling, agents = None, False, {}
            if run is not None and (
                relative in run.entries or runs.writer_of(relative) is not None
            ):
                agents = visit(run)
                entry, is_rolling = run.entries.get(relative), run.is_rolling(relative)
            try:
                shard = tfrecord.examine(path, entry, salvage)
            except FileNotFoundError:
                if filesystem.exists(path):
                    raise
                if is_rolling or salvage:
                    continue
                raise FileNotFoundError(
                    f"{path} is in the manifest but missing. salvage=True reads the rest."
                ) from None
            shard.may_vanish = is_rolling
            folder = paths.parent(path)
            if entry is not None:
                agent = entry.agent
            elif not shard.kind.ours:
                agent, shard.sibling = LONE_AGENT, siblings(folder).get(path, "")
            elif ".steps" in paths.name(path):
                agent = JOINT
            else:
                agent = agents.get(paths.name(folder), paths.name(folder))
            shards.setdefault(agent, []).append(shard)
        self.series = {agent: tfrecord.Shards(own, last_rows) for agent, own in shards.items()}

    def _visit(self, run: Run) -> dict[str, Hashable]:
        """Takes in a run's metadata, and returns its agents by the names of their folders."""
        if not self._salvage:
            run.refuse_damage("Copy it again, or pass salvage=True to read the shards without it.")
        for damage in run.damage.values():
            warnings.warn(f"reading the shards without a manifest: {damage}", stacklevel=2)
        for found in run.manifests.values():
            self.metadata |= found.metadata
        agents = {entry.agent for entry in run.entries.values()}
        return {names.folder(agent): agent for agent in agents}

    def __repr__(self) -> str:
        return f"<Files: rows { ({agent: self.series[agent].rows for agent in self.agents}) }>"

    def _repr_html_(self) -> str:
        lines = [
            [agent, f"{series.rows:,}", display.size(series.rows * series.layout.row_bytes)]
            + [display.part(series.layout, name) for name in ("observation", "action")]
            for agent, series in self.series.items()
            if agent is not JOINT
        ]
        return display.table(["agent", "rows", "size", "observation", "action"], lines)


def _predecessors(folder: str) -> dict[str, str]:
    """For each shard in a folder, the one before it."""
    listing = set(filesystem.names(folder))
    shards = natsort.natsorted(
        paths.join(folder, name)
        for name in listing
        if {name + sidecar.SUFFIX, name.removesuffix(".gz") + sidecar.SUFFIX} & listing
    )
    return dict(zip(shards[1:], shards))


def _expand(path: str) -> list[str]:
    """A name that exists is taken as it is; any other is a glob."""
    if filesystem.is_folder(path):
        return [path]
    if filesystem.exists(path):
        shard = path.removesuffix(sidecar.SUFFIX)
        return [shard if filesystem.exists(shard) else path]
    matches = [
        match
        for match in filesystem.matching(path)
        if not match.endswith((sidecar.SUFFIX, ".json", ".partial", commit.RECORD))
        or filesystem.is_folder(match)
    ]
    if not matches:
        raise FileNotFoundError(f"no file or folder matches {path}")
    return natsort.natsorted(matches)
