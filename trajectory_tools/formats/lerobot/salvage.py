"""Finds the episodes that can be read. It reads every wanted file, and decodes no frame."""

import contextlib
import functools
from collections.abc import Mapping

import numpy as np

from trajectory_tools.formats.lerobot import decoders
from trajectory_tools.formats.lerobot.catalog import Entry
from trajectory_tools.formats.lerobot.episodes import EpisodeReader
from trajectory_tools.formats.lerobot.features import Feature
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema.specs import Array


def faults(
    entries: list[Entry],
    reader: EpisodeReader,
    videos: list[Feature],
    files: Mapping[str, StoredFile],
    fps: float,
) -> dict[int, str]:
    """What is wrong with each damaged episode, by its index."""

    @functools.lru_cache(len(videos))
    def frames_in(path: str) -> tuple[Array, float]:
        with contextlib.closing(decoders.Decoder(files[path], fps)) as decoder:
            return np.array([*decoder.frame_times(), np.inf]), decoder.tolerance

    def check_video(path: str, wanted: Array) -> None:
        times, tolerance = frames_in(path)
        nearest = times[np.searchsorted(times, wanted - tolerance)]
        for time in wanted[nearest > wanted + tolerance][:1]:
            raise ValueError(f"{path} has no frame at {time / decoders.SECOND:.4f} s.")

    data_file, found = functools.lru_cache(1)(reader.data_file), {}
    for entry in entries:
        try:
            leaves = reader.episodes([entry], data_file(entry.data_path)).leaves
            for video in videos:
                leaf = leaves[reader.layout.paths.index(video.path)]
                check_video(entry.clips[video.key].path, leaf["offset"])
        except (FileNotFoundError, ValueError) as error:
            found[entry.episode_index] = str(error)
    return found
