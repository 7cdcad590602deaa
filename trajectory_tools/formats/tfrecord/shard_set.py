"""The shards of one writer, changed in transactions: rows count once the manifest lists them."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names, registry
from trajectory_tools.formats.destination import Destination, reported
from trajectory_tools.formats.format import IfExists
from trajectory_tools.formats.tfrecord import manifest, runs, shards, sidecar
from trajectory_tools.formats.tfrecord.draft import SHARD_BYTES, Declared, Draft, Options, State
from trajectory_tools.formats.tfrecord.manifest import Manifest
from trajectory_tools.formats.tfrecord.runs import Run
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import label
from trajectory_tools.schema.specs import Layout


class ShardSet:
    """Call `open` inside a `try` whose `finally` calls `close`.

    A transaction can be cut short anywhere, even just after its commit. So after a failure nothing
    is assumed: the manifest on disk says whether it took effect.
    """

    def __init__(
        self,
        directory: paths.PathLike,
        *,
        if_exists: IfExists,
        is_export: bool = False,
        name: str = "",
        shard_bytes: int = SHARD_BYTES,
        keep_bytes: int | None = None,
        compression: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        if compression not in (None, "gzip"):
            raise ValueError(f'compression must be None or "gzip", found {compression!r}')
        if not re.fullmatch(r"[A-Za-z0-9_]*", name):
            raise ValueError(f"a writer's name may have only letters, digits and _, found {name!r}")
        shard_bytes = whole_number("shard_bytes", shard_bytes, most=None)
        if keep_bytes is not None:
            keep_bytes = whole_number("keep_bytes", keep_bytes, most=None)
        self.directory, self._name = paths.resolve(directory), name
        self._options = Options(self.directory, name, shard_bytes, keep_bytes, bool(compression))
        self._if_exists, self._is_export = if_exists, is_export
        self._file = manifest.file_name(name)
        self._metadata = json.loads(json.dumps(metadata or {}))  # As it will be read back.
        self._destination = Destination(self.directory, name)
        self._agents: dict[Hashable, Declared] = {}
        self._earlier: dict[Hashable, str] = {}  # A shard of each agent that has one already.
        self._others_seen: list[tuple[str, filesystem.Stamp]] = []
        self._state = State(Manifest(), {}, {})
        self._is_open = False
        self._draft: Draft | None = None  # Of a transaction that has not ended cleanly.
        self._proposed: State | None = None  # What it may have committed.

    @property
    def progress(self) -> Mapping[Hashable, int]:
        """As the last transaction that is known to have been committed left it."""
        return self._state.progress

    @property
    def streams(self) -> int:
        """How many the folder's writers have begun."""
        return self._state.manifest.streams

    def open(self) -> None:
        """May be called again after `close`. The streams then carry on, in new shards."""
        if self._is_open:
            return
        try:
            with reported(self.directory):
                self._open()
        except BaseException:
            self._destination.close()
            raise

    def _open(self) -> None:
        if_exists: IfExists = "append" if self._state.streams else self._if_exists
        run = self._destination.open(registry.TFRECORD, False, if_exists, self._is_export)
        # Numbers never start again, so that an open reader cannot take a new shard for an old one.
        numbered = max(found.streams for found in [self._state.manifest, *run.manifests.values()])
        existing = run.manifests.get(self._name)
        if existing is None:
            self._refuse_to_shadow(run)
        self._destination.begin_shards()
        if (
            existing is None
        ):  # From now on, no reader trusts a shard of this writer that is not listed.
            self._destination.put(self._file, manifest.contents(Manifest(streams=numbered)))
        if self._destination.replaced:
            strangers = {runs.writer_of(name) or "" for name in run.unlisted}
            existing = Manifest(former_writers=sorted(strangers))
        existing = existing or Manifest()
        start = dataclasses.replace(
            existing,
            shards=tuple(map(self._upgraded, existing.shards)),
            streams=numbered,
            rolling=self._options.keep_bytes is not None,
            metadata=existing.metadata | self._metadata,
        )
        streams = {
            key: dataclasses.replace(stream, shard=None)
            for key, stream in self._state.streams.items()
        }
        self._state = State(start, streams, self._state.progress)
        self._earlier, self._others_seen = (
            {entry.agent: entry.path for entry in existing.shards},
            [],
        )
        for agent, declared in self._agents.items():
            self._check_fit(agent, declared)
        self._is_open = True

    def _refuse_to_shadow(self, run: Run) -> None:
        if filesystem.exists(paths.join(self.directory, self._file)):
            raise FileExistsError(
                f"{self.directory} holds another program's {self._file}. Choose a new folder."
            )
        for name in run.unlisted:
            if runs.writer_of(name) == self._name and not run.is_stranger(name):
                raise FileExistsError(
                    f"{self.directory} holds {name} without its {self._file}, and a new one would "
                    "hide it. Choose a new folder, or another name= for the writer."
                )

    def _upgraded(self, entry: manifest.Entry) -> manifest.Entry:
        """An entry of version 1 is checked against its shard before a checksum vouches for it."""
        if entry.spec is not None:
            return entry
        shard = shards.examine(paths.join(self.directory, entry.path), entry, salvage=False)
        runs.trim(self.directory, entry)
        return dataclasses.replace(entry, spec=sidecar.checksum(shard.sidecar.layout))

    def declare(self, agent: Hashable, layout: Layout) -> None:
        """Checks that an agent's rows can be written, and that they match any already there."""
        if agent in self._agents:
            return
        names.to_json(agent)
        try:
            declared = Declared(layout, sidecar.contents(layout), sidecar.checksum(layout))
            self._check_fit(agent, declared)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None
        self._agents[agent] = declared

    def _check_fit(self, agent: Hashable, declared: Declared) -> None:
        if self._is_export:
            return
        subject = f"spec-{names.folder(agent)}"
        with (
            reported(self.directory),
            self._destination.proposing(subject, declared.checksum) as is_agreed,
        ):
            if not self._destination.replaced:
                self._check_earlier_rows(agent, declared.layout)
            if not is_agreed:
                raise ValueError(f"another writer of {self.directory} has other fields for it")

    def _check_earlier_rows(self, agent: Hashable, layout: Layout) -> None:
        if agent not in self._earlier:
            self._look_at_other_writers()
        earlier = self._earlier.get(agent)
        with contextlib.suppress(FileNotFoundError):  # keep_bytes may have deleted it since.
            if earlier is not None:
                stored = sidecar.read(paths.join(self.directory, earlier)).layout
                if difference := stored.difference(layout):
                    raise ValueError(f"{difference}, so it cannot be appended to {self.directory}")

    def _look_at_other_writers(self) -> None:
        """Reads their manifests only if those have changed: there may be thousands of agents."""
        stamps = []
        for name in filesystem.names(self.directory):
            if manifest.writer_of(name) not in (None, self._name):
                with contextlib.suppress(FileNotFoundError):
                    stamps.append((name, filesystem.stamp(paths.join(self.directory, name))))
        if stamps != self._others_seen:
            entries = Run(self.directory, but=self._name).entries.values()
            self._earlier |= {entry.agent: entry.path for entry in entries}
            self._others_seen = stamps

    def transact(self, fill: Callable[[Draft], None]) -> int:
        """Commits all that `fill` writes, or none of it. Returns the number of agents' rows."""
        with reported(self.directory):
            self.settle()
            draft = Draft(self._options, self._destination, self._agents, self._state)
            try:
                self._draft = draft
                self._check_folder()
                fill(draft)
                if draft.rows or (draft.joint_rows and self._state.streams):
                    self._commit(draft)
                elif draft.created:  # A run begins with an agent's row, or not at all.
                    self.settle()
                self._draft = None
            except BaseException:
                with contextlib.suppress(OSError):  # The next transaction tries again.
                    self.settle()
                raise
        return draft.rows

    def _check_folder(self) -> None:
        self._destination.claim.check()
        if not filesystem.exists(paths.join(self.directory, self._file)):
            raise FileNotFoundError(
                f"{self.directory}/{self._file} was deleted while its writer was open"
            )

    def _commit(self, draft: Draft) -> None:
        destination, file = self._destination, self._file
        self._proposed = draft.seal()
        filesystem.write(
            paths.join(destination.stage, file), manifest.contents(self._proposed.manifest)
        )
        destination.publish([file], alongside=draft.created)
        self._state = self._proposed
        for name in draft.obsolete:
            filesystem.remove(paths.join(self.directory, name))
        destination.end_doubts()
        destination.admit_others()
        self._proposed = None

    def settle(self) -> None:
        """Brings the state and the folder into line after a transaction that was cut short."""
        if self._draft is None:
            return
        with contextlib.suppress(OSError):
            self._draft.close_file()
        self._destination.tidy()
        if self._proposed is not None:
            found = Run(self.directory).manifests.get(self._name)
            if found is not None and found.commit == self._proposed.manifest.commit:
                self._state = self._proposed
                self._destination.admit_others()
        self._draft = self._proposed = None

    def close(self) -> None:
        """Frees the folder, unless it cannot be told whether the last transaction took effect."""
        if self._is_open and not self._is_export:
            with reported(self.directory):
                self.settle()
        self._is_open = False
        self._destination.close(is_clean=self._draft is None and bool(self._state.streams))
