"""What RLDS and Minari share: both hold whole episodes, where we hold streams of rows."""

import base64
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trajectory_tools.disk import filesystem
from trajectory_tools.formats import names
from trajectory_tools.formats.registry import OURS
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.formats.tfrecord.conventions import LastRows
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MARK, MID, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout, Spec

STEP_TYPE = Spec((), np.dtype(np.int32))
NOTES_VERSION = 2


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


def reframe(layout: Layout, leaves: list[Array], ends_on_action: bool) -> Array:
    """Gives the rows the step types of a whole episode, and returns their flags."""
    *kinds, flags = frame(len(leaves[0]), ends_on_action)
    for name, values in zip(("step_type", "next_step_type"), kinds):
        leaves[layout.names.index(name)] = values
    if not ends_on_action:
        assign(layout, leaves, "reward", -1, 0)
        assign(layout, leaves, "discount", -1, 1)
    return flags


def assign(layout: Layout, leaves: list[Array], part: str, rows: Array | int, value: int) -> None:
    """Sets every field of one part of these rows."""
    for i in layout.under(part):
        leaves[i] = leaves[i].copy()
        leaves[i][rows] = value


def unchanged(path: str) -> Callable[[], None]:
    """A check that a file is still as it is now. One that replaces it would have the same name."""
    before = filesystem.stamp(path)

    def check() -> None:
        if not filesystem.exists(path):
            raise FileNotFoundError(f"{path} was deleted after its dataset was opened")
        if filesystem.stamp(path) != before:
            raise OSError(f"{path} was changed after its dataset was opened. Open it again.")

    return check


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


class Notes(NamedTuple):
    """What an export of ours recorded. The dataset may have been edited since."""

    agent: Hashable
    layout: Layout
    streams: Streams | None  # None if episodes have been added or removed.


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
        return Notes(
            names.from_json(notes["agent"]), layout, streams if start == episodes else None
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file}: the notes under {OURS!r} are unusable: {error}. Without that entry the "
            "dataset is read as any other program's."
        ) from None
