"""`Files`: finds what a path, glob, folder or list holds."""

import os
import re
from collections.abc import Hashable, Sequence
from typing import Any

import natsort

from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.formats import registry, selection
from trajectory_tools.formats.format import Format, ReadOptions
from trajectory_tools.formats.joined import joined
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.search import Found, Search
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema import display
from trajectory_tools.schema.arguments import field_names, whole_number
from trajectory_tools.schema.rows import JOINT, label
from trajectory_tools.sources.file_series import FileSeries

Location = paths.PathLike | Sequence[paths.PathLike]
_ATTEMPTS = 3
_VERSION = re.compile(r"(/\d+\.\d+\.\d+|-v\d+)(?=(\.\w+)?$)")  # As TFDS, Minari and D4RL write it.
_MOST_SIDE = 1 << 14


class Files:
    """Experience on disk, as it stands now. Any function that takes a source takes one of these.

    It finds the format by itself: TFRecord, RLDS, Minari, HDF5 or LeRobot. Those functions also
    take a plain path, so make one to open a dataset once for several calls, or to pass these
    options where a function lacks them.

    Args:
        path: A file, a glob, a folder or a list of them, on any `tf.io.gfile` file system.
        salvage: Reads the good rows of a damaged file, and passes over a missing one.
        last_rows: Whether the LAST rows of another program's data are "filler" or hold a "real"
            action. By default the data decides.
        split: A split of an RLDS dataset, such as "train[:95%]"; by default "train", or its only
            one. It also names one of robomimic's masks, or of LeRobot's splits.
        fields: The parts of a dict observation to keep. The others are never decoded, need no fixed
            shape, and need no files.
        image_size: The `(height, width)` at which the observation's images are decoded.

    Raises:
        FileNotFoundError: Nothing matches the path, or what does holds no experience.
        ValueError: A file is damaged, or the datasets that were found do not fit together.
    """

    def __init__(
        self,
        path: Location,
        *,
        salvage: bool = False,
        last_rows: LastRows | None = None,
        split: str | None = None,
        fields: Sequence[str] | None = None,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        if last_rows not in (None, "filler", "real"):
            raise ValueError(f'last_rows must be "filler" or "real", found {last_rows!r}')
        if not isinstance(path, str | os.PathLike | list | tuple):
            raise TypeError(f"expected a buffer, a path or a list of paths, found {path!r}")
        if field_names(fields) == ():
            raise ValueError("fields names no field. Leave it out to keep them all.")
        given = [path] if isinstance(path, str | os.PathLike) else path
        self._patterns = [paths.resolve(one) for one in given]
        self.options = ReadOptions(
            salvage, last_rows, split, field_names(fields), _size(image_size)
        )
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
        by_format: dict[Format, list[str]] = {}
        self._found = self._search(search)
        for found in self._found:
            by_format.setdefault(found.format, []).append(found.path)
        by_agent: dict[Hashable, dict[str, Series]] = {}
        for format, found_paths in by_format.items():
            contents = format.read(found_paths, self.options, search)
            for agent, series in contents.series.items():
                by_agent.setdefault(agent, {})[found_paths[0]] = self._selected(agent, series)
            self.metadata |= contents.metadata
        if len(by_format) > 1:  # It would describe only some of the steps.
            by_agent.pop(JOINT, None)
        name = [paths.canonical(found.path) for found in self._found], self.options
        self.series = {
            agent: FileSeries(joined(parts), (name, agent), self.stored_files)
            for agent, parts in by_agent.items()
        }
        if not self.agents:
            raise FileNotFoundError(
                f"{', '.join(self._patterns[:3])} holds no experience: no RLDS, Minari, HDF5 or "
                "LeRobot dataset, and no TFRecord rows that their writer has committed. "
                f"{search.hint()}".rstrip()
            )
        has_images = any(selection.image_fields(self.series[agent]) for agent in self.agents)
        if self.options.image_size and not has_images:
            found_specs = display.part(self.series[self.agents[0]].layout, "observation")
            raise ValueError(
                "image_size needs an observation field that is an image [H, W, C], and those "
                f"read are {found_specs}. Leave it out."
            )

    def _selected(self, agent: Hashable, series: Series) -> Series:
        if agent is JOINT:
            return series
        try:
            return selection.selected(series, self.options.fields, self.options.image_size)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None

    def _search(self, search: Search) -> list[Found]:
        found: dict[str, Found] = {}  # Links and overlapping patterns may lead to a file twice.
        for path in self.paths:
            if filesystem.is_folder(path):
                for below in _one_kind(path, list(search.below(path))):
                    found.setdefault(paths.canonical(below.path), below)
            elif not search.is_leftover(path):
                found.setdefault(paths.canonical(path), search.file(path))
        return list(found.values())

    def stored_files(self) -> list[str]:
        return [file for found in self._found for file in found.format.files_of(found.path)]

    def reopened(self) -> "Files":
        """Returns new `Files` of the same paths and options, with what has been written since."""
        return Files(self._patterns, **self.options._asdict())

    @property
    def agents(self) -> list[Hashable]:
        """The agents that the files have rows of."""
        return [agent for agent in self.series if agent is not JOINT]

    def __repr__(self) -> str:
        return f"<Files: rows { ({agent: self.series[agent].rows for agent in self.agents}) }>"

    def _repr_html_(self) -> str:
        lines = []
        for agent in self.agents:
            series = self.series[agent]
            size = display.size(series.rows * series.layout.row_bytes + series.most_text_bytes())
            parts = [display.part(series.layout, name) for name in ("observation", "action")]
            lines.append([agent, f"{series.rows:,}", size, *parts])
        return display.table(["agent", "rows", "size", "observation", "action"], lines)


def _one_kind(folder: str, found: list[Found]) -> list[Found]:
    """Refuses datasets that may well be copies of each other, unless the user names each."""
    unversioned: dict[str, str] = {}
    for one in found:
        twin = found[0].path if one.format != found[0].format else one.path
        if one.format != registry.TFRECORD:
            name = _VERSION.sub("", one.path)
            twin = unversioned.setdefault(name, twin)
        if twin != one.path:
            raise ValueError(
                f"{folder} holds several datasets that may be the same episodes, such as {twin} "
                f"and {one.path}. Name one, or list those that you want."
            )
    return found


def _size(image_size: object) -> tuple[int, int] | None:
    if image_size is None:
        return None
    if not isinstance(image_size, tuple | list) or len(image_size) != 2:
        raise ValueError(f"image_size must be (height, width), found {image_size!r}")
    height, width = (whole_number("image_size", side, most=_MOST_SIDE) for side in image_size)
    return height, width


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
