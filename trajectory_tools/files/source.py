"""`Files`: finds what a path, glob, folder or list holds."""

import functools
import glob
import importlib
import os
import posixpath
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import natsort
import tensorflow as tf

from trajectory_tools import display
from trajectory_tools.files import manifest, sidecar, tfrecord
from trajectory_tools.files.conventions import LastRows
from trajectory_tools.files.manifest import Entry
from trajectory_tools.files.series import Series
from trajectory_tools.rows import JOINT, LONE_AGENT

Location = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

OTHER_FORMATS = {"rlds": "features.json", "minari": "data/metadata.json"}
"""The module for each format, and the file that marks one of its datasets."""


def format_module(name: str) -> Any:
    """A module with `read(folder, split, last_rows)` and `write(series_by_agent, directory)`."""
    try:
        return importlib.import_module(f"trajectory_tools.files.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this format needs {error.name}. Install trajectory-tools with its `{name}` extra."
        ) from error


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
        paths = [path] if isinstance(path, str | os.PathLike) else path
        self.paths = [match for one in paths for match in _expand(one)]
        self.metadata: dict[str, Any] = {}
        self.series: dict[Hashable, Series] = {}
        self._listed: dict[str, dict[str, tuple[Entry, bool]]] = {}

        files, others = [], []
        for one in self.paths:
            for found, kind in self._search(one) if tf.io.gfile.isdir(one) else [(one, "")]:
                others.append((found, kind)) if kind else files.append(found)
        for folder, kind in others:
            own = format_module(kind).read(folder, split, last_rows)
            if files or own.keys() & self.series.keys():
                raise ValueError(f"{path} holds several datasets, such as {folder}. Name one.")
            self.series |= own
        if not others:
            self._add_shards(list(dict.fromkeys(files)), salvage, last_rows)
        if not self.agents:
            raise FileNotFoundError(f"{path} holds no experience: no TFRecord, RLDS or Minari data")

    @property
    def agents(self) -> list[Hashable]:
        return [agent for agent in self.series if agent is not JOINT]

    def _search(self, folder: str) -> Iterator[tuple[str, str]]:
        """The shards and the other formats' datasets below a folder."""
        if listed := self._entries(folder):
            yield from ((path, "") for path in natsort.natsorted(listed))
            return
        for name, marker in OTHER_FORMATS.items():
            if tf.io.gfile.exists(posixpath.join(folder, marker)):
                yield folder, name
                return
        if self._entries(posixpath.dirname(folder)):  # One agent's folder of a run.
            inside = [
                p for p in self._entries(posixpath.dirname(folder)) if p.startswith(f"{folder}/")
            ]
            if inside:
                yield from ((path, "") for path in natsort.natsorted(inside))
                return
        children = {name.rstrip("/") for name in tf.io.gfile.listdir(folder)}
        if any(name.startswith("manifest") for name in children) and manifest.find(folder):
            return  # Ours, with nothing committed yet.
        for name in natsort.natsorted(children):
            path = posixpath.join(folder, name)
            if name.startswith(".") or name.endswith(sidecar.SUFFIX):
                continue
            if tf.io.gfile.isdir(path):
                yield from self._search(path)
            elif ".tfrecord" in name or name + sidecar.SUFFIX in children:
                yield path, ""

    def _entries(self, folder: str) -> dict[str, tuple[Entry, bool]]:
        """What a folder's manifests say of each shard, and whether it may have been deleted."""
        if folder not in self._listed:
            self._listed[folder] = {}
            try:
                manifests = manifest.find(folder)
            except tf.errors.PermissionDeniedError:  # A parent that we only glanced at.
                manifests = {}
            for found in manifests.values():
                self.metadata |= found.metadata
                for entry in found.shards:
                    self._listed[folder][posixpath.join(folder, entry.path)] = entry, found.rolling
        return self._listed[folder]

    def _add_shards(self, paths: list[str], salvage: bool, last_rows: LastRows | None) -> None:
        shards: dict[Hashable, list[tfrecord.Shard]] = {}
        siblings = functools.cache(_predecessors)
        for path in paths:
            folder = posixpath.dirname(path)
            listed = self._entries(folder).get(path) or self._entries(
                posixpath.dirname(folder)
            ).get(path)
            entry, rolling = listed or (None, False)
            try:
                if not tf.io.gfile.exists(path):
                    raise FileNotFoundError(
                        f"{path} is in the manifest but missing. salvage=True reads the rest."
                    )
                shard = tfrecord.examine(path, entry, salvage)
            except (FileNotFoundError, tf.errors.NotFoundError):
                if (rolling or salvage) and not tf.io.gfile.exists(path):
                    continue
                raise
            shard.may_vanish = rolling
            agent: Hashable = LONE_AGENT
            if entry is not None:
                agent = entry.agent
            elif shard.kind.ours:
                agent = (
                    JOINT if ".steps" in posixpath.basename(path) else posixpath.basename(folder)
                )
            else:
                shard.sibling = siblings(folder).get(path, "")
            shards.setdefault(agent, []).append(shard)
        self.series = {agent: tfrecord.Shards(own, last_rows) for agent, own in shards.items()}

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
    names = set(tf.io.gfile.listdir(folder))
    shards = natsort.natsorted(
        posixpath.join(folder, name)
        for name in names
        if {name + sidecar.SUFFIX, name.removesuffix(".gz") + sidecar.SUFFIX} & names
    )
    return dict(zip(shards[1:], shards))


def _expand(location: str | os.PathLike[str]) -> list[str]:
    """A name that exists is taken as it is; any other is a glob."""
    path = os.fspath(location)
    local = "://" not in path
    path = os.path.abspath(os.path.expanduser(path)) if local else path.rstrip("/")
    if tf.io.gfile.exists(path):
        if path.endswith(sidecar.SUFFIX):
            return [path.removesuffix(sidecar.SUFFIX)]
        return [path]
    if local:
        pattern = os.path.expanduser(os.fspath(location))
        matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
    else:
        matches = tf.io.gfile.glob(path)
    matches = [m for m in matches if not m.endswith((sidecar.SUFFIX, ".json", ".partial"))]
    if not matches:
        raise FileNotFoundError(f"no file or folder matches {os.fspath(location)}")
    return natsort.natsorted(matches)
