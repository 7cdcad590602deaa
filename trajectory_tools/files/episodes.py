"""What RLDS and Minari share: both hold whole episodes, where we hold streams of rows."""

import base64
import dataclasses
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.compat import Trajectory
from trajectory_tools.files import names, sidecar
from trajectory_tools.files.conventions import LastRows
from trajectory_tools.files.series import Chain, Series
from trajectory_tools.rows import ACTS, BREAK, ENDS, FIRST, LAST, MARK, MID, STARTS, Block, label
from trajectory_tools.specs import Array, Layout, Path, Spec, path_name

OURS = "trajectory_tools"
"""The key of what we add to a dataset, both in its steps and in its metadata."""

STEP_TYPE = Spec((), np.dtype(np.int32))
_VERSION = 1
_GROUPS, _GROUP_BYTES = 16, 64 << 20


class Episode(NamedTuple):
    """All that is known of one episode. Its start or its end may be missing."""

    leaves: list[Array]
    flags: Array  # ACTS, STARTS and ENDS of each row.


Streams = list[list[range]]
"""For each stream, its groups of episodes by number. A group is the least that a chain reads."""


@dataclasses.dataclass
class Episodic(Series):
    layout: Layout
    rows: int
    streams: Streams
    read: Callable[[range], Iterator[Episode]]

    def chains(self, whole_streams: bool, repair: bool = True) -> list[Chain]:
        parts = self.streams if whole_streams else [[g] for stream in self.streams for g in stream]
        return [self._chain(groups) for groups in parts]

    def _chain(self, groups: list[range]) -> Chain:
        for group in groups:
            for number, (leaves, flags) in enumerate(self.read(group), group.start):
                marks = np.zeros(len(flags), MARK)
                marks["episode"], marks["step"] = -1 - number, np.arange(len(flags))
                marks["flags"] = flags
                if len(flags):
                    yield Block(self.layout, leaves, marks, "file", 1)


def frame(count: int, ends_on_action: bool) -> tuple[Array, Array, Array]:
    """The step types, next step types and flags of a whole episode."""
    kinds, flags = np.full(count, MID, np.int32), np.full(count, ACTS, np.uint8)
    kinds[:1], kinds[-1:] = FIRST, LAST
    flags[-1:] = ENDS | ACTS * ends_on_action
    flags[:1] |= STARTS
    following = np.roll(kinds, -1)
    following[-1:] = FIRST
    return kinds, following, flags


def pick(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def nested(values: Mapping[Path, Any]) -> dict[str, Any]:
    """Dicts that hold each value at its path."""
    root: dict[str, Any] = {}
    for path, value in values.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return root


def places(layout: Layout, reserved: set[str]) -> dict[int, Path]:
    """Where each leaf that holds values is stored among the fields of a step.

    The entries of a `policy_info` dict become fields themselves, unless their names are taken.
    """
    info = layout.spec.policy_info
    spread = isinstance(info, dict) and not info.keys() & {OURS, *reserved}
    found = {}
    for i, path in enumerate(layout.paths):
        if path[0] in ("step_type", "next_step_type"):
            path = (OURS, *path)
        elif path[0] == "policy_info" and spread:
            path = path[1:]
        if layout.specs[i].size:
            found[i] = tuple(map(str, path))
    return found


def restored(layout: Layout, leaves: Mapping[int, Array], flags: Array) -> Episode:
    """An episode of our own export, given the leaves that have a place."""
    full = [
        leaves[i] if spec.size else np.zeros((len(flags), *spec.shape), spec.dtype)
        for i, spec in enumerate(layout.specs)
    ]
    return Episode(full, flags)


def stops(layout: Layout, leaves: list[Array]) -> Array:
    """Which rows have a discount of zero."""
    found = np.full(len(leaves[0]), bool(layout.under("discount")))
    for i in layout.under("discount"):
        found &= ~leaves[i].reshape(len(found), -1).any(axis=1)
    return found


def length(steps: dict[str, Any]) -> int:
    return len(tf.nest.flatten(steps)[0])


def _holds(steps: dict[str, Any], names: tuple[str, ...], row: int = -1) -> bool:
    """Whether one of these fields has a value on that row that is neither zero, empty nor NaN."""
    values = [leaf[row:][:1] for name in names for leaf in tf.nest.flatten(steps.get(name, ()))]
    return any((value.astype(bool) & (value == value)).any() for value in values)


class Ends:
    """Decides whether RLDS last steps are filler or hold a real action."""

    def __init__(self, last_rows: LastRows | None) -> None:
        self._given, self.rows = last_rows, 0
        self._flagged = self._of_filler = self._of_real = False

    def add(self, steps: dict[str, Any]) -> None:
        self.rows += length(steps)
        if _holds(steps, ("is_last", "is_terminal")):
            self._flagged = True
            self._of_real |= _holds(steps, ("action", "reward"))
            if "discount" in steps and length(steps) > 1 and not _holds(steps, ("discount",), -2):
                # A driver's filler has the policy's action, and follows the row that terminated.
                self._of_filler |= not _holds(steps, ("reward",))

    def acts(self, steps: dict[str, Any]) -> bool:
        if self._given:
            return self._given == "real"
        if not self._flagged or (self._of_real and not self._of_filler):
            return True
        if _holds(steps, ("is_last", "is_terminal")):
            return _holds(steps, ("reward",))
        return _holds(steps, ("action", "reward"))  # Its recording was interrupted.


class Export:
    """One agent's rows on their way out, and the notes that will bring them back unchanged."""

    def __init__(self, agent: Hashable, series: Series, directory: str) -> None:
        self.agent, self.series, self.directory = agent, series, directory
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
            "version": _VERSION,
            "agent": names.to_json(self.agent),
            "rows": self.rows,
            "groups": self.groups,
            "spec": base64.b64encode(sidecar.encode(self.layout.spec)).decode(),
        }


def exports(series: Mapping[Hashable, Series], directory: str) -> Iterator[Export]:
    """A lone agent gets the directory itself, and several a subfolder each."""
    if not any(own.rows for own in series.values()):
        raise ValueError("there is nothing to export: the source is empty. Collect first.")
    for agent, own in series.items():
        if not own.rows:
            warnings.warn(f"{label(agent)}it has no rows, so it gets no dataset", stacklevel=2)
            continue
        folder = os.path.join(directory, names.folder(agent)) if len(series) > 1 else directory
        os.makedirs(folder)
        yield Export(agent, own, folder)


class Notes(NamedTuple):
    agent: Hashable
    layout: Layout
    rows: int
    streams: Streams


def read_notes(metadata: Mapping[str, Any], episodes: int, file: str) -> Notes | None:
    """What `Export.notes` recorded, if we wrote this dataset."""
    if OURS not in metadata:
        return None
    try:
        notes = metadata[OURS]
        if notes["version"] > _VERSION:
            raise ValueError("a newer release wrote them, so upgrade trajectory-tools")
        streams: Streams = []
        start = 0
        for counts in notes["groups"]:
            streams.append([])
            for count in counts:
                streams[-1].append(range(start, start + count))
                start += count
        if start != episodes:
            raise ValueError(f"they describe {start} episodes, and the dataset has {episodes}")
        layout = sidecar.decode(base64.b64decode(notes["spec"]))
        return Notes(names.from_json(notes["agent"]), layout, int(notes["rows"]), streams)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file}: the notes under {OURS!r} are unusable: {error}. Without that entry the "
            "dataset is read as any other program's."
        ) from None
