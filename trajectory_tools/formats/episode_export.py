"""Exports to the formats that hold whole episodes, and the notes that bring them back unchanged."""

import base64
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodic, names
from trajectory_tools.formats.destination import Destination, reported
from trajectory_tools.formats.episodic import Episodes, Streams
from trajectory_tools.formats.format import OURS, Format, WriteRequest
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import ACTS, BREAK, ENDS, JOINT, STARTS, Block, concatenate, label
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import rule, step_fields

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

    def batches(
        self, fit: Callable[[Episodes], Array] | None = None, flags_gaps: bool = False
    ) -> Iterator[tuple[Episodes, bool]]:
        """The episodes that `fit` the format, some of a group at a time, and whether they open it.

        A gap in a stream starts another. With `flags_gaps`, a gap between an end and a start
        is marked by BREAK instead, so that a selection does not take a group for each episode.
        """
        most_rows = min(self.series.rows // _GROUPS, _GROUP_BYTES // self.layout.row_bytes)
        for chain in self.series.chains(whole_streams=True):
            streams_before, rows_in_group = len(self.groups), 0
            for episodes, opens_stream in self._runs(chain, fit, flags_gaps):
                if opens_stream:
                    self.groups.append([])
                start, firsts = 0, episodic.firsts_of(episodes.ends)
                while start < len(firsts):
                    opens_group = not self.groups[-1] or rows_in_group > most_rows
                    if opens_group:
                        self.groups[-1].append(0)
                        rows_in_group = 0
                    last_first = firsts[start] + most_rows - rows_in_group
                    stop = int(np.searchsorted(firsts, last_first, "right"))
                    part = episodes.take(start, stop)
                    self.groups[-1][-1] += stop - start
                    start, rows_in_group = stop, rows_in_group + len(part.flags)
                    yield part, opens_group
            self._cut_streams += range(streams_before, len(self.groups) - 1)

    def _runs(
        self, chain: Chain, fit: Callable[[Episodes], Array] | None, flags_gaps: bool
    ) -> Iterator[tuple[Episodes, bool]]:
        """Episodes with no gap between them, and whether there is one before them."""
        last_fitted = last_ended = False
        for block in _whole_episodes(chain):
            episodes = self._episodes(block)
            firsts = episodic.firsts_of(episodes.ends)
            fits = np.ones(len(firsts), bool) if fit is None else fit(episodes)
            has_ended = episodes.flags[episodes.ends - 1] & ENDS != 0
            follows = np.append(last_fitted, fits[:-1])
            follows_end = follows & np.append(last_ended, has_ended[:-1])
            last_fitted, last_ended = fits[-1], has_ended[-1]
            first_flags = block.row_info["flags"][firsts]
            has_gap = first_flags & BREAK != 0
            is_flagged = has_gap & follows_end & (first_flags & STARTS != 0) & flags_gaps
            episodes.flags[firsts[is_flagged]] |= BREAK
            opens = ~follows | (has_gap & ~is_flagged)
            edges = np.union1d([0, len(fits)], np.flatnonzero(opens | ~fits)).tolist()
            for start, stop in itertools.pairwise(edges):
                if fits[start]:
                    yield episodes.take(start, stop), bool(opens[start])

    def _episodes(self, block: Block) -> Episodes:
        specs, row_info = self.layout.specs, block.row_info
        leaves = [leaf.astype(spec.dtype, copy=False) for leaf, spec in zip(block.leaves, specs)]
        ends = np.append(np.flatnonzero(rule.opens_episode(row_info)[1:]) + 1, block.size)
        ids = row_info["episode"][episodic.firsts_of(ends)].tolist()
        metadata = [block.metadata.get(one, {}) for one in ids]
        return Episodes(leaves, row_info["flags"] & (ACTS | STARTS | ENDS), ends, metadata)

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


def _whole_episodes(chain: Chain) -> Iterator[Block]:
    """The same rows, in blocks that divide no episode."""
    waiting: list[Block] = []
    for block in chain:
        firsts = np.flatnonzero(rule.opens_episode(block.row_info))
        if len(firsts) and (waiting or firsts[-1]):
            yield concatenate([*waiting, block.take(slice(firsts[-1]))])
            waiting, block = [], block.take(slice(firsts[-1], None))
        waiting.append(block)
    if waiting:
        yield concatenate(waiting)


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
