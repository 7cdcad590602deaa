"""Opens a LeRobot dataset. That reads `meta/`, and only asks whether the other files are there."""

import collections
import itertools
import warnings
from collections.abc import Hashable

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.episodic import BatchedRecords, EpisodicSeries
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.lerobot import catalog, salvage
from trajectory_tools.formats.lerobot.catalog import Entry
from trajectory_tools.formats.lerobot.containers import Images, Video
from trajectory_tools.formats.lerobot.episodes import EpisodeReader
from trajectory_tools.formats.lerobot.features import REWARD, Feature, layout_of, wanted_features
from trajectory_tools.formats.lerobot.info import Info
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.formats.series import OUTLINE, Series
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.store.encoded import Containers

_GROUPS = 64
_MOST_GROUPS_IN_A_FILE = 8  # Each may have to read the whole file, if that is one row group.


def read(folder: str, options: ReadOptions) -> tuple[Hashable, Series]:
    """`last_rows` has nothing to decide: every frame holds a real action."""
    if paths.is_url(folder):
        raise ValueError(f"LeRobot datasets must be local folders, found {folder}. Copy it first.")
    info = Info.of(folder)
    features = wanted_features(info, options)
    videos = [feature for feature in features if feature.storage == "video"]
    listed = catalog.entries(info, [video.key for video in videos], options.salvage)
    entries = _chosen(info, listed, options.split)
    tasks = catalog.tasks(info) if "task_index" in info.features else {}

    files, faults = _find_files(entries, videos, options.salvage)
    entries = [entry for entry in entries if entry.episode_index not in faults]
    layout, numbers = layout_of(features), _container_numbers(features, entries)
    reader = EpisodeReader(info, features, layout, tasks, files, numbers)
    if options.salvage:
        faults |= salvage.faults(entries, reader, videos, files, info.fps)
        entries = [entry for entry in entries if entry.episode_index not in faults]
    _report(info, len(entries), faults, unlisted=info.total_episodes - len(listed))

    rewards = [feature for feature in features if feature.key == REWARD]
    outline_reader = EpisodeReader(info, rewards, layout.only(*OUTLINE), tasks, files, {})
    any_size = options.image_size is not None
    longest = _longest_episodes(entries)
    containers: dict[int, Containers] = {}
    for feature in features:
        field = layout.paths.index(feature.path)
        if feature.storage == "video":
            containers[field] = [
                Video(files[path], feature, info.fps, longest[path], any_size)
                for path in numbers[feature.key]
            ]
        elif feature.storage == "image":
            containers[field] = [Images(path, feature, any_size) for path in numbers[feature.key]]
    by_index = {entry.episode_index: entry for entry in entries}
    return LONE_AGENT, EpisodicSeries(
        _records(reader, by_index),
        rows=sum(entry.length for entry in entries),
        streams=[_groups(entries)],
        origin=catalog.origin(info),
        outline_records=_records(outline_reader, by_index),
        containers=containers,
    )


def _chosen(info: Info, listed: list[Entry], split: str | None) -> list[Entry]:
    entries = [entry for entry in listed if entry.length]
    if not entries:
        raise ValueError(f"{info.folder}/meta lists no episode. Record some, or copy it again.")
    if split is None:
        return entries
    indices = info.split(split)
    entries = [entry for entry in entries if entry.episode_index in indices]
    if not entries:
        raise ValueError(f"{info.file}: the split {split!r} has no episode. Choose another.")
    return entries


def _find_files(
    entries: list[Entry], videos: list[Feature], is_salvaging: bool
) -> tuple[dict[str, StoredFile], dict[int, str]]:
    """The files by their paths, and what is wrong with each episode that lacks one."""
    files: dict[str, StoredFile] = {}
    faults = {}

    def find(path: str, other_fix: str) -> None:
        try:
            if path not in files:
                files[path] = StoredFile(path)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error}{other_fix}") from None

    for entry in entries:
        try:
            find(entry.data_path, "")
            for video in videos:
                find(entry.clips[video.key].path, f" Or leave out {video.name!r} with fields=.")
            if entry.length > filesystem.MOST_COMPRESSION * files[entry.data_path].stamp.size:
                raise ValueError(
                    f"{entry.data_path} is too small for the {entry.length:,} frames that meta/ "
                    f"lists for episode {entry.episode_index}. Copy it again."
                )
        except (FileNotFoundError, ValueError) as error:
            if not is_salvaging:
                fix = "Or pass salvage=True to leave out such episodes."
                raise type(error)(f"{error} {fix}") from None
            faults[entry.episode_index] = str(error)
    return files, faults


def _report(info: Info, kept: int, faults: dict[int, str], unlisted: int) -> None:
    notes = []
    if faults:
        first = f"The first is episode {min(faults)}: {faults[min(faults)]}"
        if not kept:
            raise ValueError(
                f"{info.folder}: all {len(faults):,} episodes are damaged or lack a file. {first}"
            )
        notes.append(
            f"left out {len(faults):,} of {len(faults) + kept:,} episodes, which are damaged or "
            f"lack a file. {first}"
        )
    if unlisted > 0:
        notes.append(
            f"info.json counts {info.total_episodes:,} episodes, and the list in meta/ lacks "
            f"{unlisted:,} of them. Copy it again, or correct total_episodes."
        )
    if notes:
        warnings.warn(f"{info.folder}: {' Also, '.join(notes)}", stacklevel=2)


def _container_numbers(features: list[Feature], entries: list[Entry]) -> dict[str, dict[str, int]]:
    """For each feature that stays encoded, the number of each file that holds some of it."""
    numbers = {}
    for feature in features:
        if feature.storage == "video":
            found = [entry.clips[feature.key].path for entry in entries]
        elif feature.storage == "image":
            found = [entry.data_path for entry in entries]
        else:
            continue
        numbers[feature.key] = {path: number for number, path in enumerate(dict.fromkeys(found))}
    return numbers


def _longest_episodes(entries: list[Entry]) -> dict[str, int]:
    """For each video file, the length of the longest episode in it."""
    longest = collections.defaultdict[str, int](int)
    for entry in entries:
        for clip in entry.clips.values():
            longest[clip.path] = max(longest[clip.path], entry.length)
    return longest


def _records(reader: EpisodeReader, by_index: dict[int, Entry]) -> BatchedRecords:
    """A record's number is its `episode_index`, so its id does not depend on the others."""
    return BatchedRecords(
        reader.layout, lambda group: reader.each([by_index[index] for index in group])
    )


def _groups(entries: list[Entry]) -> list[range]:
    """Consecutive episodes of one data file."""
    groups: list[range] = []
    for _, same_file in itertools.groupby(entries, lambda entry: entry.data_path):
        indices = [entry.episode_index for entry in same_file]
        most = max(len(entries) / _GROUPS, len(indices) / _MOST_GROUPS_IN_A_FILE)
        groups.append(range(indices[0], indices[0] + 1))
        for index in indices[1:]:
            if index == groups[-1].stop and len(groups[-1]) < most:
                groups[-1] = range(groups[-1].start, index + 1)
            else:
                groups.append(range(index, index + 1))
    return groups
