"""Makes episodes of a dataset's frames. Videos and images stay encoded."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodic
from trajectory_tools.formats.episodic import Episodes, Numbered
from trajectory_tools.formats.lerobot import decoders, tables
from trajectory_tools.formats.lerobot.catalog import Clip, Entry
from trajectory_tools.formats.lerobot.features import DONE, SUCCESS, TRUNCATED, Feature
from trajectory_tools.formats.lerobot.info import IMAGES_FOLDER, Info
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.specs import TEXT, Array, Layout, Spec
from trajectory_tools.store import encoded

_FLAG, _SECONDS = Spec((), np.dtype(np.bool_)), Spec((), np.dtype(np.float64))
_BOOKKEEPING = {
    "frame_index": tables.INTEGER,
    "task_index": tables.INTEGER,
    DONE: _FLAG,
    TRUNCATED: _FLAG,
    SUCCESS: _FLAG,
}
_RUN_BYTES = 4 << 20
_MOST_SECONDS = 1e12  # Their microseconds fit 64 bits.


class EpisodeReader:
    """Reads these features, as rows of this layout."""

    def __init__(
        self,
        info: Info,
        features: list[Feature],
        layout: Layout,
        tasks: Mapping[int, str],
        files: Mapping[str, StoredFile],
        container_numbers: Mapping[str, Mapping[str, int]],  # By feature, and then by file.
    ) -> None:
        self.layout, self._info, self._features, self._tasks = layout, info, features, tasks
        self._files, self._container_numbers = files, container_numbers
        self._bookkeeping = {
            key: spec for key, spec in _BOOKKEEPING.items() if key in info.features
        }
        if any(feature.storage == "video" for feature in features):
            self._bookkeeping["timestamp"] = _SECONDS
        self._stored = [feature.key for feature in features if feature.storage != "video"]

    def data_file(self, path: str) -> tables.DataFile:
        return tables.DataFile(self._files[path], [*self._bookkeeping, *self._stored])

    def each(self, entries: list[Entry]) -> Iterator[Numbered]:
        """They are all in one data file."""
        data = self.data_file(entries[0].data_path)
        for run in self._runs(entries, data):
            try:
                episodes = self.episodes(run, data)
            except ValueError:
                for entry in run:  # The one at fault says so.
                    self.episodes([entry], data)
                raise
            yield np.array([entry.episode_index for entry in run]), episodes

    def _runs(self, entries: list[Entry], data: tables.DataFile) -> list[list[Entry]]:
        """Episodes that follow each other in the file, a few megabytes of them at a time."""
        runs: list[list[Entry]] = []
        start, stop, most = 0, -1, _RUN_BYTES // self.layout.row_bytes
        for entry in entries:
            rows = data.rows_of(entry.episode_index)
            if rows.start != stop or rows.stop - start > most:
                runs.append([])
                start = rows.start
            runs[-1].append(entry)
            stop = rows.stop
        return runs

    def episodes(self, entries: list[Entry], data: tables.DataFile) -> Episodes:
        """Of entries that follow each other in the file. An error names the first."""
        where = f"{data.path}, episode {entries[0].episode_index}"
        for entry in entries:
            if (found := len(data.rows_of(entry.episode_index))) != entry.length:
                raise ValueError(
                    f"{where}: expected the {entry.length:,} frames that meta/ lists, found "
                    f"{found:,} with this episode_index. Correct one of them, or pass salvage=True."
                )
        ends = np.cumsum([entry.length for entry in entries])
        start = data.rows_of(entries[0].episode_index).start
        rows = range(start, start + ends[-1])
        table, bookkeeping = data.table(rows), {}
        for key, spec in self._bookkeeping.items():
            with _naming(where, key, ", or pass salvage=True"):
                bookkeeping[key] = tables.array_of(_column(table, key), spec)
                self._check(key, bookkeeping[key], ends)

        step_type, next_step_type, flags = episodic.frames(ends, end_on_actions=True)
        discount, unset = np.ones(len(rows), np.float32), np.zeros(len(rows), bool)
        terminates = bookkeeping.get(DONE, unset) & ~bookkeeping.get(TRUNCATED, unset)
        discount[ends - 1] = ~terminates[ends - 1]
        leaves: dict[tuple[Any, ...], Array] = {
            ("step_type",): step_type,
            ("next_step_type",): next_step_type,
            ("reward",): np.full(len(rows), np.nan, np.float32),
            ("discount",): discount,
        }
        for feature in self._features:
            with _naming(where, feature.key, f", or pass salvage=True{feature.fix}"):
                if feature.storage == "video":
                    times = np.split(bookkeeping["timestamp"], ends[:-1])
                    leaves[feature.path] = self._frames(feature, entries, times)
                else:
                    leaves[feature.path] = self._leaf(feature, data.path, table, rows)
        ordered = [leaves[path] for path in self.layout.paths]
        return Episodes(ordered, flags, ends, self._metadata(entries, bookkeeping, ends))

    def _check(self, key: str, values: Array, ends: Array) -> None:
        """Frames that are missing or out of order would make false transitions."""
        has_next = np.ones(len(values) - 1, bool)
        has_next[ends[:-1] - 1] = False
        if key == "frame_index":
            for row in np.flatnonzero((np.diff(values) != 1) & has_next)[:1]:
                raise ValueError(f"expected {values[row] + 1} next, found {values[row + 1]}")
        elif key == "timestamp":
            if not (np.abs(values) < _MOST_SECONDS).all() or (np.diff(values)[has_next] <= 0).any():
                raise ValueError("expected times that rise from frame to frame, found others")
        elif key == "task_index":
            if unknown := [one for one in np.unique(values).tolist() if one not in self._tasks]:
                raise ValueError(f"expected a task that meta/ lists, found {min(unknown)}")

    def _metadata(
        self, entries: list[Entry], bookkeeping: dict[str, Array], ends: Array
    ) -> list[Metadata]:
        firsts = episodic.firsts_of(ends)
        found = [{"episode_index": np.array(entry.episode_index)} for entry in entries]
        if "task_index" in bookkeeping:
            indices = bookkeeping["task_index"]
            starts = np.union1d(firsts, np.flatnonzero(np.diff(indices)) + 1)
            texts = [self._tasks[index].encode() for index in indices[starts].tolist()]
            edges = np.searchsorted(starts, np.append(0, ends)).tolist()
            for values, (first, stop) in zip(found, itertools.pairwise(edges)):
                values["task"] = np.array(texts[first], TEXT)
                if stop - first > 1:
                    values["tasks"] = np.array(texts[first:stop], TEXT)
                    values["task_starts"] = starts[first:stop] - starts[first]
        if SUCCESS in bookkeeping:
            for values, success in zip(found, np.logical_or.reduceat(bookkeeping[SUCCESS], firsts)):
                values["success"] = np.array(success)
        return list(found)

    def _leaf(self, feature: Feature, path: str, table: Any, rows: range) -> Array:
        if feature.storage == "column":
            return tables.array_of(_column(table, feature.key), feature.spec)
        held = [self._image(cell) for cell in _column(table, feature.key).to_pylist()]
        return encoded.located(self._container_numbers[feature.key][path], np.array(rows), held)

    def _frames(self, feature: Feature, entries: list[Entry], timestamps: list[Array]) -> Array:
        clips = [entry.clips[feature.key] for entry in entries]
        leaf = encoded.located(0, np.concatenate(list(map(self._times, clips, timestamps))))
        numbers = [self._container_numbers[feature.key][clip.path] for clip in clips]
        leaf["container"] = np.repeat(numbers, list(map(len, timestamps)))
        return leaf

    def _image(self, cell: Any) -> bytes:
        """Hugging Face stores an image as its bytes, or as the path of its file."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            raise ValueError(f"expected an image's bytes or path, found {type(cell).__name__}")
        relative = cell
        if cell.startswith("/") and f"/{IMAGES_FOLDER}/" in cell:  # Where it was recorded.
            relative = paths.join(IMAGES_FOLDER, cell.rpartition(f"/{IMAGES_FOLDER}/")[2])
        if not paths.stays_inside(relative):
            raise ValueError(f"expected a path inside the dataset's folder, found {cell!r}")
        return filesystem.read(StoredFile(paths.join(self._info.folder, relative)).path)

    def _times(self, clip: Clip, timestamps: Array) -> Array:
        """Where each frame is in the video file, in microseconds."""
        tolerance = decoders.tolerance(self._info.fps) / decoders.SECOND
        # Some recorders start their clock late. If the clip has no frame to spare, that is all
        # that the first timestamp can mean. If it has, the episode's start was trimmed.
        if abs(timestamps[0]) > tolerance and self._frame_count(clip) == len(timestamps):
            timestamps = timestamps - timestamps[0]
        duration = clip.stop - clip.start
        if timestamps[0] < -tolerance or timestamps[-1] >= duration - tolerance:
            raise ValueError(  # Those would be another episode's frames.
                f"expected timestamps within its {duration:.4f} s of {clip.path}, found "
                f"{timestamps[0]:.4f} to {timestamps[-1]:.4f}"
            )
        times: Array = np.rint(np.maximum(clip.start + timestamps, 0) * decoders.SECOND)
        return times.astype(np.int64)

    def _frame_count(self, clip: Clip) -> int:
        if math.isfinite(clip.stop):
            return round((clip.stop - clip.start) * self._info.fps)
        with contextlib.closing(decoders.Decoder(self._files[clip.path], self._info.fps)) as video:
            return video.listed_frames or len(video.frame_times())


def _column(table: Any, key: str) -> Any:
    if key not in table.column_names:
        raise ValueError("the file has no such column")
    return table[key]


@contextlib.contextmanager
def _naming(where: str, key: str, other_fixes: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, pa.ArrowNotImplementedError) as error:
        raise ValueError(
            f"{where}, feature {key!r}: {error}. Correct the file or meta/{other_fixes}."
        ) from None
