"""Finds the experience below a folder. Readers read it, and writers take care not to hide it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import natsort

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import hdf5, minari, registry, unknown
from trajectory_tools.formats.format import Format
from trajectory_tools.formats.tfrecord import runs, sidecar
from trajectory_tools.formats.tfrecord.runs import Run

_DEEPEST_PART = 4  # How far below its dataset's folder a file may lie.
_UNREAD_SUFFIXES = (".npz", ".npy", ".pkl", ".pickle", ".parquet", ".csv", ".mp4")


class Found(NamedTuple):
    path: str  # Of one file for TFRecord and HDF5, and of a dataset's folder for other formats.
    format: Format
    is_certain: bool = True  # An HDF5 file that cannot be opened may be anything.


class Search:
    """Reads each folder's manifests once, so that all its answers are of one moment."""

    def __init__(self) -> None:
        self._runs: dict[str, Run] = {}
        self._visited: set[str] = set()
        self._passed_over: str | None = None

    def run(self, folder: str) -> Run:
        if folder not in self._runs:
            self._runs[folder] = Run(folder)
        return self._runs[folder]

    def _run_above(self, folder: str) -> Run | None:
        """The run or the pending commit, one folder up, that this folder may be a part of."""
        try:
            return self.run(paths.parent(folder))
        except OSError:  # A parent that may not be listed.
            return None

    def place(self, shard: str) -> tuple[Run, str] | None:
        """The run that has a file, or would if it were ours, and the file's path within that."""
        folder, name = paths.parent(shard), paths.name(shard)
        if runs.writer_of(name) is not None:
            return self.run(folder), name
        above = self._run_above(folder)
        return None if above is None else (above, f"{paths.name(folder)}/{name}")

    def file(self, path: str) -> Found:
        """A file that the user has named. Opening a shard finds out if it is none."""
        if filesystem.exists(sidecar.path_of(path)):
            return Found(path, registry.TFRECORD)
        folder = paths.parent(path)
        if paths.name(path) in (minari.HDF5_FILE, "metadata.json"):
            if minari.data_folder(folder) == folder and registry.MINARI.is_dataset(folder):
                return Found(minari.dataset_folder(folder), registry.MINARI)
        if hdf5.has_signature(path):
            return Found(path, registry.HDF5)
        if whole := _dataset_with(path):
            raise ValueError(
                f"{path} is one file of a dataset in the {whole.format.name} format. Name its "
                f"folder, {whole.path}."
            )
        if path.lower().endswith(hdf5.SUFFIXES) and not unknown.is_pointer(path):
            return Found(path, registry.HDF5)
        return Found(path, registry.TFRECORD)

    def hint(self) -> str:
        """For a search that found nothing: a sentence about data that it passed over, if any."""
        if self._passed_over is None:
            return ""
        if self._passed_over.lower().endswith(hdf5.SUFFIXES):
            return f"{self._passed_over} is an HDF5 file of another layout. {unknown.USE_ARRAYS}"
        return unknown.about(self._passed_over)

    def is_leftover(self, shard: str) -> bool:
        place = self.place(shard)
        return place is not None and place[0].is_leftover(place[1])

    def below(self, folder: str) -> Iterator[Found]:
        """Beside other experience, an HDF5 file that cannot be opened is taken for a model's."""
        found = list(self._below(folder))
        if not found and unknown.is_zarr(folder):
            raise ValueError(unknown.about(folder))
        if any(one.format != registry.HDF5 for one in found):
            found = [one for one in found if one.is_certain]
        yield from found

    def _below(self, folder: str) -> Iterator[Found]:
        """A dataset is the end of the search: what else its folder holds is not part of it."""
        if paths.canonical(folder) in self._visited:  # By way of a link.
            return
        self._visited.add(paths.canonical(folder))
        run, above = self.run(folder), self._run_above(folder)
        prefix = f"{paths.name(folder)}/"
        if run.entries:
            yield from self._shards(run, "")
        elif run.commit is not None:
            yield from self._below(paths.join(folder, run.commit.stage))
        elif above and above.commit and any(n.startswith(prefix) for n in above.commit.placed):
            staged = paths.join(above.folder, above.commit.stage, paths.name(folder))
            yield from self._below(staged)
        elif format := registry.format_of(folder):
            yield Found(minari.dataset_folder(folder), format)
        elif above and paths.name(folder) in above.agent_folders:
            yield from self._shards(above, prefix)  # One agent's folder.
        else:
            yield from self.children(folder)

    def _shards(self, run: Run, prefix: str) -> Iterator[Found]:
        """Those that a run lists, those that have lost their manifest, and strangers among them."""
        unlisted = [
            name
            for name in run.unlisted
            if not run.is_stranger(name) or name.rpartition("/")[0] in run.agent_folders
        ]
        inside = [name for name in [*run.entries, *unlisted] if name.startswith(prefix)]
        for name in natsort.natsorted(inside):
            yield Found(paths.join(run.folder, name), registry.TFRECORD)

    def strangers(self, shards: list[str]) -> set[str]:
        """Those that lie in a run that is also being read, whose manifests do not list them."""
        places = {shard: place for shard in shards if (place := self.place(shard))}
        read = {run.folder for run, name in places.values() if name in run.entries}
        return {
            shard
            for shard, (run, name) in places.items()
            if run.folder in read and run.is_stranger(name)
        }

    def may_be_stale(self) -> bool:
        """Whether a writer has come, gone or been committing in a folder that was searched."""
        return any(
            run.commit is not None or run.listing != filesystem.names(folder)
            for folder, run in self._runs.items()
        )

    def children(self, folder: str) -> Iterator[Found]:
        """What is found in a folder if it is not itself taken for a dataset."""
        listing = set(filesystem.names(folder))
        for name in natsort.natsorted(listing):
            path = paths.join(folder, name)
            if name.startswith("."):
                continue
            if name.endswith((".zarr", *_UNREAD_SUFFIXES)):
                self._passed_over = self._passed_over or path
            if filesystem.is_folder(path):
                yield from self._below(path)
            elif name.endswith(sidecar.SUFFIX):
                continue
            elif ".tfrecord" in name or name + sidecar.SUFFIX in listing:
                if not self.is_leftover(path):
                    yield Found(path, registry.TFRECORD)
            elif name.lower().endswith(hdf5.SUFFIXES):
                holds_experience = registry.HDF5.holds_experience(path)
                if holds_experience is False:
                    self._passed_over = self._passed_over or path
                else:
                    yield Found(path, registry.HDF5, is_certain=bool(holds_experience))


def _dataset_with(file: str) -> Found | None:
    folder = file
    for _ in range(_DEEPEST_PART):
        folder = paths.parent(folder)
        with contextlib.suppress(OSError, ValueError):
            if (format := registry.format_of(folder)) and file in format.files_of(folder):
                return Found(minari.dataset_folder(folder), format)
    return None
