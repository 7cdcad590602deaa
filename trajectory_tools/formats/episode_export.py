"""Exports to the formats that hold whole episodes, and the notes that bring them back unchanged."""

import base64
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats.destination import Destination, reported
from trajectory_tools.formats.episodic import Episode, Streams
from trajectory_tools.formats.format import OURS, Format, WriteRequest
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import ACTS, BREAK, ENDS, JOINT, STARTS, label
from trajectory_tools.schema.specs import Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import step_fields
from trajectory_tools.store.episodes import each_episode

NOTES_VERSION = 2
_GROUPS, _GROUP_BYTES = 16, 64 << 20


def write(request: WriteRequest, format: Format, write_one: Callable[["Export"], None]) -> None:
    """A lone agent gets the folder itself, and several a subfolder each."""
    folder = paths.resolve_local(request.folder, f"an export to {format.name}")
    destination, has_parts = Destination(folder), request.agent_count > 1
    try:
        with reported(folder):
            destination.open(format, has_parts, request.if_exists, alone=True)
            for agent, series in request.series().items():
                if agent is JOINT:
                    continue
                if not series.rows:
                    message = f"{label(agent)}it has no rows, so it gets no dataset"
                    warnings.warn(message, stacklevel=4)
                    continue
                name, staged = paths.name(folder), destination.stage
                if has_parts:
                    name = names.folder(agent)
                    staged = paths.join(staged, name)
                    filesystem.make_folders(staged)
                write_one(Export(agent, series, staged, name, has_parts))
            destination.publish(filesystem.files_below(destination.stage))
        destination.close()  # If Ctrl-C comes within this, the next one still frees the folder.
    finally:
        destination.close()


class Export:
    """One agent's rows on their way out."""

    def __init__(
        self, agent: Hashable, series: Series, directory: str, name: str, is_part: bool
    ) -> None:
        """It is written in `directory`, and its folder will have this `name`."""
        self.agent, self.series, self.directory = agent, series, directory
        self.name, self._is_part = name, is_part
        spec: Any = series.layout.spec
        if not isinstance(series.layout.spec, Trajectory):
            raise ValueError(
                f"{label(agent)}only Trajectory rows have episodes, found the fields "
                f'{series.layout.names}. Export them with format="tfrecord".'
            )
        step_types = {
            name: dataclasses.replace(getattr(spec, name), dtype=np.dtype(np.int32))
            for name in step_fields.NAMES
        }
        self.layout = Layout(spec._replace(**step_types))
        sidecar.contents(self.layout)  # Refuses keys that are not strings, or that collide.
        self.groups: list[list[int]] = []  # For each stream, the episodes in each of its groups.
        self._cut_streams: list[int] = []

    def refuse(self, path: Path, reason: str) -> ValueError:
        return ValueError(f"{label(self.agent)}field {path_name(path)!r}: {reason}")

    def episodes(
        self, fits: Callable[[Episode], bool] = lambda _: True, flags_gaps: bool = False
    ) -> Iterator[tuple[Episode, bool]]:
        """Each episode that fits the format, and whether it opens a group.

        A gap in a stream starts another. With `flags_gaps`, a gap between an end and a start
        is marked by BREAK instead, so that a selection does not take a group for each episode.
        """
        most_rows = min(self.series.rows // _GROUPS, _GROUP_BYTES // self.layout.row_bytes)
        for chain in self.series.chains(whole_streams=True):
            follows, rows_in_group, streams_before = False, 0, len(self.groups)
            has_ended = False
            for block in each_episode(chain):
                leaves = [
                    leaf.astype(spec.dtype, copy=False)
                    for leaf, spec in zip(block.leaves, self.layout.specs)
                ]
                flags = block.row_info["flags"]
                metadata = block.metadata.get(int(block.row_info["episode"][0]), {})
                episode = Episode(leaves, flags & (ACTS | STARTS | ENDS), metadata)
                if not fits(episode):
                    follows = False
                    continue
                if flags_gaps and follows and has_ended and flags[0] & STARTS:
                    episode.flags[0] |= flags[0] & BREAK
                elif flags[0] & BREAK or not follows:
                    self.groups.append([])
                opens_group = not self.groups[-1] or rows_in_group > most_rows
                if opens_group:
                    self.groups[-1].append(0)
                    rows_in_group = 0
                self.groups[-1][-1] += 1
                rows_in_group += block.size
                follows, has_ended = True, bool(flags[-1] & ENDS)
                yield episode, opens_group
            self._cut_streams += range(streams_before, len(self.groups) - 1)

    def notes(self) -> dict[str, Any]:
        if not self.groups:
            raise ValueError(f"{label(self.agent)}there is no episode to export. Collect more.")
        return {
            "version": NOTES_VERSION,
            "agent": names.to_json(self.agent),
            "is_part": self._is_part,
            "groups": self.groups,
            "cut_streams": self._cut_streams,
            "spec": base64.b64encode(sidecar.encode(self.layout.spec)).decode(),
        }


class Notes(NamedTuple):
    """What an export of ours recorded. The dataset may have been edited since."""

    agent: Hashable
    layout: Layout
    streams: Streams | None  # None if episodes have been added or removed.
    cut_streams: list[int]


def read_notes(metadata: Mapping[str, Any], episodes: int, file: str) -> Notes | None:
    """What `Export.notes` recorded, if we wrote this dataset."""
    if OURS not in metadata:
        return None
    try:
        notes = metadata[OURS]
        if notes["version"] > NOTES_VERSION:
            raise ValueError("a newer release wrote them, so upgrade trajectory-tools")
        streams: Streams = []
        start = 0
        for counts in notes["groups"]:
            streams.append([])
            for count in counts:
                if count < 1:
                    raise ValueError(f"they describe a group of {count} episodes")
                streams[-1].append(range(start, start + count))
                start += count
        layout = sidecar.decode(base64.b64decode(notes["spec"]))
        agent = names.from_json(notes["agent"])
        if start != episodes:
            return Notes(agent, layout, None, [])
        return Notes(agent, layout, streams, list(map(int, notes.get("cut_streams", ()))))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file}: the notes under {OURS!r} are unusable: {error}. Without that entry the "
            "dataset is read as any other program's."
        ) from None


def places(layout: Layout, reserved: set[str]) -> dict[int, Path]:
    """Where each leaf that holds values is stored among the fields of a step.

    The entries of a `policy_info` dict become fields themselves, unless their names are taken.
    """
    info = layout.spec.policy_info
    is_spread = isinstance(info, dict) and not info.keys() & {OURS, *reserved}
    found = {}
    for field, path in enumerate(layout.paths):
        if path[0] in step_fields.NAMES:
            path = (OURS, *path)
        elif path[0] == "policy_info" and is_spread:
            path = path[1:]
        if layout.specs[field].size:
            found[field] = tuple(map(str, path))
    return found
