"""The episodes and tasks that the files in `meta/` list."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.lerobot import tables
from trajectory_tools.formats.lerobot.info import Info
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema import episode_ids

T = TypeVar("T")
_CLIP_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Clip(NamedTuple):
    """The part of a video file that shows one episode, in seconds."""

    path: str
    start: float = 0.0
    stop: float = math.inf


class Entry(NamedTuple):
    episode_index: int
    length: int
    data_path: str
    clips: dict[str, Clip]  # By feature.


def entries(info: Info, cameras: Sequence[str], salvage: bool) -> list[Entry]:
    """In order. `salvage` passes over the parts of the list that cannot be read."""
    if cameras and info.video_path is None:
        raise ValueError(f"{info.file} has the videos {cameras}, but no video_path. Add it.")
    found: dict[int, Entry] = {}
    listed = _version_2 if info.version == 2 else _version_3
    for entry in listed(info, cameras, salvage):
        if entry.episode_index in found:
            raise ValueError(
                f"{info.folder}/meta lists episode {entry.episode_index} twice. Remove one."
            )
        found[entry.episode_index] = entry
    return [found[index] for index in sorted(found)]


def tasks(info: Info) -> dict[int, str]:
    """By their `task_index`."""
    if info.version == 2:
        path = paths.join(info.folder, "meta/tasks.jsonl")
        return dict(_each_line(path, _task, salvage=False))
    path = paths.join(info.folder, "meta/tasks.parquet")
    with tables.opened(StoredFile(path)) as parquet:
        rows = parquet.read(use_threads=False).to_pylist()
    return dict(_parsed(path, _task, row) for row in rows)


def origin(info: Info) -> int:
    """From the statistics of the first episode, or the nearest thing that `meta/` has.

    So ids depend neither on the folder's name nor on which data files are there.
    """
    if info.version == 3:
        for path in _episode_files(info):
            try:
                with tables.opened(StoredFile(path)) as parquet:
                    for batch in parquet.iter_batches(1, use_threads=False):
                        return episode_ids.digest(batch.to_pylist())
            except (FileNotFoundError, ValueError):  # Only salvage gets this far with such a file.
                continue
    for name in ("episodes_stats.jsonl", "stats.json", "episodes.jsonl"):
        path = paths.join(info.folder, "meta", name)
        if filesystem.exists(path):
            with filesystem.opened(path, "rb") as file:
                is_by_episode = name == "episodes_stats.jsonl"
                return episode_ids.digest(file.readline() if is_by_episode else file.read())
    return episode_ids.digest(info.features)


def _version_2(info: Info, cameras: Sequence[str], salvage: bool) -> Iterator[Entry]:
    def entry(row: dict[str, Any]) -> Entry:
        index = _count(row, "episode_index")
        place = {"episode_chunk": index // info.chunks_size, "episode_index": index}
        clips = {key: Clip(_video(info, key, place)) for key in cameras}
        return Entry(index, _count(row, "length"), info.data_path.path(info.folder, **place), clips)

    return _each_line(paths.join(info.folder, "meta/episodes.jsonl"), entry, salvage)


def _version_3(info: Info, cameras: Sequence[str], salvage: bool) -> Iterator[Entry]:
    def place(row: dict[str, Any], prefix: str) -> dict[str, int]:
        return {name: _count(row, f"{prefix}/{name}") for name in ("chunk_index", "file_index")}

    def clip(row: dict[str, Any], key: str) -> Clip:
        start, stop = row[f"videos/{key}/from_timestamp"], row[f"videos/{key}/to_timestamp"]
        if not 0 <= start <= stop < math.inf:
            raise ValueError(f"the video {key!r} runs from {start} s to {stop} s")
        return Clip(_video(info, key, place(row, f"videos/{key}")), start, stop)

    def entry(row: dict[str, Any]) -> Entry:
        data_path = info.data_path.path(info.folder, **place(row, "data"))
        clips = {key: clip(row, key) for key in cameras}
        return Entry(_count(row, "episode_index"), _count(row, "length"), data_path, clips)

    columns = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    columns += [f"videos/{key}/{name}" for key in cameras for name in _CLIP_COLUMNS]
    files = _episode_files(info)
    if not files:
        raise FileNotFoundError(
            f"{info.folder}/meta/episodes has no Parquet file. Copy the dataset's whole folder, "
            "or call finalize() where it is recorded."
        )
    for path in files:
        rows = []
        with _passing_over(salvage), tables.opened(StoredFile(path)) as parquet:
            rows = parquet.read(columns, use_threads=False).to_pylist()
        for row in rows:
            with _passing_over(salvage):
                yield _parsed(path, entry, row)


def _episode_files(info: Info) -> list[str]:
    folder = paths.join(info.folder, "meta/episodes")
    names = [name for name in filesystem.files_below(folder) if name.endswith(".parquet")]
    return [paths.join(folder, name) for name in names if not paths.name(name).startswith(".")]


def _video(info: Info, key: str, place: dict[str, int]) -> str:
    assert info.video_path is not None
    return info.video_path.path(info.folder, video_key=key, **place)


def _task(row: dict[str, Any]) -> tuple[int, str]:
    """Version 3 has the text as pandas' index, which early releases gave no name."""
    text = row.get("task", row.get("__index_level_0__"))
    if not isinstance(text, str):
        raise ValueError(f"expected a task's text, found {row}")
    return _count(row, "task_index"), text


def _count(row: dict[str, Any], key: str) -> int:
    value = row[key]
    if not isinstance(value, int | float) or not 0 <= value <= episode_ids.NUMBER_MASK or value % 1:
        raise ValueError(f"expected a whole number as {key!r}, found {value!r}")
    return int(value)


def _each_line(path: str, parse: Callable[[Any], T], salvage: bool) -> Iterator[T]:
    for number, line in enumerate(filesystem.read(StoredFile(path).path).splitlines(), 1):
        if line.strip():
            with _passing_over(salvage):
                yield _parsed(f"{path}, line {number}", lambda text: parse(json.loads(text)), line)


def _parsed(where: str, parse: Callable[[Any], T], row: Any) -> T:
    try:
        return parse(row)
    except KeyError as error:
        raise ValueError(f"{where} has no {error}. Copy it again.") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{where} is not usable: {error}. Copy it again.") from None


def _passing_over(salvage: bool) -> contextlib.suppress:
    errors = (FileNotFoundError, ValueError) if salvage else ()
    return contextlib.suppress(*errors)
