"""A *run* is a folder that our writers fill. This module knows which files in it are whose."""

import os
import re
from collections.abc import Collection, Hashable

from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.files import manifest, names, sidecar
from trajectory_tools.files.manifest import Entry, Manifest
from trajectory_tools.rows import JOINT

_STEM = r"(?:(\w+)-)?\d{5,}-\d{5,}"
_SHARD = re.compile(rf"(?:joint-{_STEM}\.steps|[\w-]+/{_STEM}\.tfrecord)(?:\.gz)?(?:\.spec)?")
_PAGE = re.compile(r"page\d{5,}-manifest(?:-(\w+))?\.json")


def shard_name(agent: Hashable, writer: str, stream: int, part: int, is_gzip: bool) -> str:
    stem = f"{stream:05}-{part:05}"
    if writer:
        stem = f"{writer}-{stem}"
    name = f"joint-{stem}.steps" if agent is JOINT else f"{names.folder(agent)}/{stem}.tfrecord"
    return f"{name}.gz" if is_gzip else name


def writer_of(relative: str) -> str | None:
    """The writer that gives this name to a shard, a sidecar or a page, if any does."""
    match = _SHARD.fullmatch(relative) or _PAGE.fullmatch(relative)
    if match is None:
        return None
    return next(filter(None, match.groups()), "")


class Run:
    """What is committed in a folder now. A folder that is no run has no manifests."""

    def __init__(self, folder: str, but: str | None = None) -> None:
        """`but` is a writer whose manifest is not wanted."""
        self.folder = folder
        self.manifests: dict[str, Manifest] = {}  # By writer.
        self.damage: dict[str, str] = {}  # What is wrong with the other manifests, by writer.
        listing = filesystem.names(folder)
        self.commit = commit.pending(folder) if commit.RECORD in listing else None
        home = folder if self.commit is None else paths.join(folder, self.commit.stage)
        for name in listing if self.commit is None else self.commit.placed:
            writer = manifest.writer_of(name)
            if writer is not None and writer != but:
                self._read(home, writer)
        self.entries: dict[str, Entry] = {
            entry.path: entry for found in self.manifests.values() for entry in found.shards
        }

    def _read(self, home: str, writer: str) -> None:
        try:
            found = manifest.read(home, writer)
        except FileNotFoundError:
            if home != self.folder:
                raise
            return  # A writer that closes without a row removes its manifest.
        except ValueError as error:
            self.damage[writer] = str(error)
            return
        if found is not None:
            self.manifests[writer] = found

    def refuse_damage(self) -> None:
        if self.damage:
            raise ValueError(" ".join(self.damage.values()))

    def is_rolling(self, relative: str) -> bool:
        found = self.manifests.get(writer_of(relative) or "")
        return found is not None and found.rolling

    def is_leftover(self, relative: str) -> bool:
        """Whether a file is no data: it was never committed, or a commit has replaced it."""
        if relative in self.entries:
            return False
        if self.commit is not None and relative in self.commit.removed:
            return True
        return writer_of(relative) in self.manifests

    def named_files(self) -> dict[str, str]:
        """The shards, sidecars and pages on disk, committed or not, each with its writer."""
        found = []
        for name in filesystem.names(self.folder):
            path = paths.join(self.folder, name)
            if writer_of(name) is not None:
                found.append(name)
            elif re.fullmatch(r"[\w-]+", name) and filesystem.is_folder(path):
                try:
                    found += [f"{name}/{inner}" for inner in filesystem.names(path)]
                except PermissionError:  # Such as lost+found.
                    continue
        return {name: writer for name in found if (writer := writer_of(name)) is not None}

    def files(self) -> list[str]:
        """What the manifests list, and what their writers left in the same folders."""
        folders = {"", *(name.rpartition("/")[0] for name in self.entries)}
        found = {manifest.file_name(writer) for writer in self.manifests}
        for name in self.entries:
            found |= {name, name + sidecar.SUFFIX}
        for name, writer in self.named_files().items():
            if writer in self.manifests and name.rpartition("/")[0] in folders:
                found.add(name)
        return sorted(found)

    def unlisted(self, writer: str) -> list[str]:
        """The files with this writer's names that its manifest does not list."""
        pages = range(self.manifests.get(writer, Manifest()).pages)
        listed = {*self.entries, *(manifest.page_name(writer, number) for number in pages)}
        return [
            name
            for name, owner in self.named_files().items()
            if owner == writer and name.removesuffix(sidecar.SUFFIX) not in listed
        ]

    def tidy(self, writer: str, spared: Collection[str]) -> None:
        """Undoes what a writer did not commit, which would trip up other programs' readers."""
        self.refuse_damage()
        if writer not in self.manifests:
            return
        for name in self.unlisted(writer):
            if name not in spared:
                filesystem.remove(paths.join(self.folder, name))
                if "/" in name:
                    filesystem.remove_if_empty(paths.parent(paths.join(self.folder, name)))
        for entry in self.manifests[writer].shards:
            if entry.spec is not None:  # Its size is only trusted under a checksum.
                trim(self.folder, entry)

    def remove_if_empty(self, writer: str) -> None:
        found = self.manifests.get(writer)
        if found is not None and not found.shards:
            filesystem.remove(paths.join(self.folder, manifest.file_name(writer)))


def trim(folder: str, entry: Entry) -> None:
    """Cuts off a shard's uncommitted end. A remote shard is never appended to, so it has none."""
    path = paths.join(folder, entry.path)
    if os.path.isfile(path) and os.path.getsize(path) > entry.bytes:
        os.truncate(path, entry.bytes)
