"""Makes episodes of a dataset's frames. Videos and images stay encoded."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodic
from trajectory_tools.formats.episodic import Episode
from trajectory_tools.formats.lerobot import decoders, tables
from trajectory_tools.formats.lerobot.catalog import Clip, Entry
from trajectory_tools.formats.lerobot.features import DONE, SUCCESS, TRUNCATED, Feature
from trajectory_tools.formats.lerobot.info import IMAGES_FOLDER, Info
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema import metadata
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.store import encoded

_FLAG, _SECONDS = Spec((), np.dtype(np.bool_)), Spec((), np.dtype(np.float64))
_BOOKKEEPING = {
    "frame_index": tables.INTEGER,
    "task_index": tables.INTEGER,
    DONE: _FLAG,
    TRUNCATED: _FLAG,
    SUCCESS: _FLAG,
}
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

    def each(self, entries: Iterable[Entry]) -> Iterator[list[Episode]]:
        data = None
        for entry in entries:
            if data is None or data.path != entry.data_path:
                data = self.data_file(entry.data_path)
            yield [self.episode(entry, data)]

    def episode(self, entry: Entry, data: tables.DataFile) -> Episode:
        where, rows = (
            f"{data.path}, episode {entry.episode_index}",
            data.rows_of(entry.episode_index),
        )
        if len(rows) != entry.length:
            raise ValueError(
                f"{where}: expected the {entry.length:,} frames that meta/ lists, found "
                f"{len(rows):,} with this episode_index. Correct one of them, or pass salvage=True."
            )
        table = data.table(rows)
        bookkeeping = {}
        for key, spec in self._bookkeeping.items():
            with _naming(where, key, ", or pass salvage=True"):
                bookkeeping[key] = tables.array_of(_column(table, key), spec)
                self._check(key, bookkeeping[key])

        step_type, next_step_type, flags = episodic.frame(len(rows), ends_on_action=True)
        discount = np.ones(len(rows), np.float32)
        if (
            DONE in bookkeeping
            and bookkeeping[DONE][-1]
            and not (TRUNCATED in bookkeeping and bookkeeping[TRUNCATED][-1])
        ):
            discount[-1] = 0
        leaves: dict[tuple[Any, ...], Array] = {
            ("step_type",): step_type,
            ("next_step_type",): next_step_type,
            ("reward",): np.full(len(rows), np.nan, np.float32),
            ("discount",): discount,
        }
        for feature in self._features:
            with _naming(where, feature.key, f", or pass salvage=True{feature.fix}"):
                leaves[feature.path] = self._leaf(feature, entry, table, rows, bookkeeping)
        ordered = [leaves[path] for path in self.layout.paths]
        return Episode(ordered, flags, self._metadata(entry, bookkeeping))

    def _check(self, key: str, values: Array) -> None:
        """Frames that are missing or out of order would make false transitions."""
        if key == "frame_index":
            for row in np.flatnonzero(np.diff(values) != 1)[:1]:
                raise ValueError(f"expected {values[row] + 1} next, found {values[row + 1]}")
        elif key == "timestamp":
            if not (np.abs(values) < _MOST_SECONDS).all() or (np.diff(values) <= 0).any():
                raise ValueError("expected times that rise from frame to frame, found others")
        elif key == "task_index":
            if unknown := set(values.tolist()) - self._tasks.keys():
                raise ValueError(f"expected a task that meta/ lists, found {min(unknown)}")

    def _metadata(self, entry: Entry, bookkeeping: dict[str, Array]) -> metadata.Metadata:
        values: dict[str, Any] = {"episode_index": entry.episode_index}
        if "task_index" in bookkeeping:
            starts = np.append(0, np.flatnonzero(np.diff(bookkeeping["task_index"])) + 1)
            texts = [self._tasks[index] for index in bookkeeping["task_index"][starts].tolist()]
            values["task"] = texts[0]
            if len(texts) > 1:
                values |= {"tasks": texts, "task_starts": starts}
        if SUCCESS in bookkeeping:
            values["success"] = bookkeeping[SUCCESS].any()
        return metadata.flattened(values)

    def _leaf(
        self, feature: Feature, entry: Entry, table: Any, rows: range, bookkeeping: dict[str, Array]
    ) -> Array:
        if feature.storage == "column":
            return tables.array_of(_column(table, feature.key), feature.spec)
        numbers = self._container_numbers[feature.key]
        if feature.storage == "image":
            held = [self._image(cell) for cell in _column(table, feature.key).to_pylist()]
            return encoded.located(numbers[entry.data_path], np.array(rows), held)
        clip = entry.clips[feature.key]
        return encoded.located(numbers[clip.path], self._times(clip, bookkeeping["timestamp"]))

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
