"""A *run* is a folder that our writers fill. This module knows which files in it are whose."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Hashable

from trajectory_tools.disk import claims, commit, filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats.tfrecord import manifest, sidecar
from trajectory_tools.formats.tfrecord.manifest import Entry, Manifest
from trajectory_tools.schema.rows import JOINT

IN_DOUBT = "in-doubt-"
"""Starts the marks of a claim that list the files that its writer is creating or dropping.

Such a file is data if a manifest lists it, and is otherwise a *leftover*. No file is ever removed
for its name alone.
"""

_STEM = r"(?:(\w+)-)?\d{5,7}-\d{5,7}(?:\.[0-9a-f]{8})?"
_SHARD = re.compile(rf"(?:joint-{_STEM}\.steps|[\w-]+/{_STEM}\.tfrecord)(?:\.gz)?")
_READINGS = 5
NO_WRITING = "Nothing is written to such a folder. Choose a new one."


def shard_name(agent: Hashable, writer: str, numbers: str, is_gzip: bool) -> str:
    stem = f"{writer}-{numbers}" if writer else numbers
    name = f"joint-{stem}.steps" if agent is JOINT else f"{names.folder(agent)}/{stem}.tfrecord"
    return f"{name}.gz" if is_gzip else name


def writer_of(relative: str) -> str | None:
    """The writer that would give this name to a shard, if any would."""
    match = _SHARD.fullmatch(relative)
    if match is None:
        return None
    return next(filter(None, match.groups()), "")


def stream_number(shard: str) -> int:
    """Streams are numbered as they first come, so this gives agents the order of their source."""
    match = re.search(r"(\d{5,7})-\d{5,7}\.[^/]*$", shard)
    return 0 if match is None else int(match[1])


def in_doubt(claim: str) -> set[str]:
    """A mark that is half written counts for nothing: its files are only made after it."""
    found = set()
    with contextlib.suppress(PermissionError):
        for mark in filesystem.names(claim):
            if mark.startswith(IN_DOUBT):
                with contextlib.suppress(FileNotFoundError, TypeError, ValueError):
                    found |= set(json.loads(filesystem.read(paths.join(claim, mark))))
    return {name for name in found if isinstance(name, str) and paths.stays_inside(name)}


class Run:
    """What is committed in a folder now. A folder that is no run has no manifests."""

    def __init__(self, folder: str, but: str | None = None) -> None:
        """`but` is a writer whose manifest is not wanted."""
        self.folder = folder
        for _ in range(_READINGS - 1):
            with contextlib.suppress(FileNotFoundError):  # A commit has come in between.
                self._read(but)
                return
        self._read(but)

    def _read(self, but: str | None) -> None:
        self.manifests: dict[str, Manifest] = {}  # By writer.
        self.damage: dict[str, str] = {}  # What is wrong with the other manifests, by writer.
        self.listing, self.commit = filesystem.names(self.folder), None
        if commit.RECORD in self.listing:
            self.commit = commit.pending(self.folder)
            if self.commit is None and self.listing != filesystem.names(self.folder):
                raise FileNotFoundError(f"{self.folder} is being replaced. Open it again.")
        home = self.folder if self.commit is None else paths.join(self.folder, self.commit.stage)
        for name in self.listing if self.commit is None else self.commit.placed:
            writer = manifest.writer_of(name)
            if writer is not None and writer != but:
                try:
                    if found := manifest.read(paths.join(home, name), self.folder):
                        self.manifests[writer] = found
                except ValueError as error:
                    self.damage[writer] = str(error)
        self.entries: dict[str, Entry] = {
            entry.path: entry for found in self.manifests.values() for entry in found.shards
        }
        self.writers = set(self.manifests).union(
            *(found.former_writers for found in self.manifests.values())
        )

    def refuse_damage(self, fix: str) -> None:
        if self.damage:
            raise ValueError(f"{'. '.join(self.damage.values())}. {fix}")

    def is_rolling(self, relative: str) -> bool:
        found = self.manifests.get(writer_of(relative) or "")
        return found is not None and found.rolling

    @functools.cached_property
    def agent_folders(self) -> set[str]:
        return {name.rpartition("/")[0] for name in self.entries} - {""}

    @functools.cached_property
    def unlisted(self) -> set[str]:
        """The shards with our kind of name that no manifest lists, and that are not leftovers.

        Their manifest is lost or damaged, or they were copied in.
        """
        found = set(self.listing)
        for name in self.listing:
            path = paths.join(self.folder, name)
            if re.fullmatch(r"[\w-]+", name) and filesystem.is_folder(path):
                with contextlib.suppress(PermissionError):  # Such as lost+found.
                    found |= {f"{name}/{inner}" for inner in filesystem.names(path)}
        found = {name for name in found - self.entries.keys() if writer_of(name) is not None}
        if not found:
            return found
        # In this order, a shard that a live writer commits or drops meanwhile shows in one of them.
        found -= set().union(*map(in_doubt, claims.claims_in(self.folder)))
        now = Run(self.folder)
        found -= now.entries.keys()
        for each in (self, now):
            found -= set(each.commit.removed if each.commit else ())
        beginners = {writer for writer in now.manifests if not now.manifests[writer].shards}
        return {
            name
            for name in found
            if writer_of(name) not in beginners and filesystem.exists(paths.join(self.folder, name))
        }

    def is_leftover(self, relative: str) -> bool:
        """Whether a file is no data: it was never committed, or a commit has replaced it."""
        if relative in self.entries:
            return False
        if self.commit is not None and relative in self.commit.removed:
            return True
        is_run = bool(self.manifests or self.damage)
        return is_run and writer_of(relative) is not None and relative not in self.unlisted

    def is_stranger(self, relative: str) -> bool:
        """Whether a shard is no part of this run, though it has the name of one."""
        return relative not in self.entries and writer_of(relative) in self.writers

    def files(self) -> list[str]:
        """The manifests, and all that they list."""
        found = [manifest.file_name(writer) for writer in self.manifests]
        found += [page for listed in self.manifests.values() for page in listed.pages]
        return found + [name + suffix for name in self.entries for suffix in ("", sidecar.SUFFIX)]

    def undo(self, writer: str, claim: str) -> None:
        """Removes what a writer did not commit, which would trip up other programs' readers."""
        self.refuse_damage(NO_WRITING)
        for name in sorted(in_doubt(claim) - set(self.files())):
            path = paths.join(self.folder, name)
            filesystem.remove(path)
            if "/" in name:
                filesystem.remove_if_empty(paths.parent(path))
        for entry in self.manifests.get(writer, Manifest()).shards:
            if entry.spec is not None:  # Its size is only trusted under a checksum.
                trim(self.folder, entry)

    def remove_if_empty(self, writer: str) -> None:
        found = self.manifests.get(writer)
        if found is not None and not found.shards:
            filesystem.remove(paths.join(self.folder, manifest.file_name(writer)))


def trim(folder: str, entry: Entry) -> None:
    """Cuts off a shard's uncommitted end. A remote shard is never appended to, so it has none."""
    path = paths.join(folder, entry.path)
    if not paths.is_url(path) and filesystem.exists(path) and filesystem.size(path) > entry.bytes:
        os.truncate(path, entry.bytes)
