"""The files of an RLDS split, and which of their records a split expression means."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodic
from trajectory_tools.formats.rlds import TEMPLATE, DatasetInfo, writing
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.schema.specs import Array

_MOST_EPISODES = 100_000_000
SALVAGE = "Copy it again, or pass salvage=True to leave out what is damaged."


class Run(NamedTuple):
    """Consecutive records of one file."""

    numbers: range  # Within their split.
    payloads: Payloads

    def take(self, start: int, stop: int) -> "Run":
        starts, ends = self.payloads.starts[start:stop], self.payloads.ends[start:stop]
        return Run(self.numbers[start:stop], self.payloads._replace(starts=starts, ends=ends))

    def where(self, is_kept: Array) -> list["Run"]:
        edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).tolist()
        return list(map(self.take, edges[::2], edges[1::2]))


class Shard:
    def __init__(self, path: str, numbers: range) -> None:
        self.path, self.numbers = path, numbers
        self.exists = filesystem.exists(path)
        if self.exists:
            self._check = episodic.unchanged(path)

    def runs(self, salvage: bool) -> Iterator[Run]:
        """A few megabytes at a time. With `salvage`, of the records that are sound."""
        if not self.exists:
            return
        self._check()
        number, position = self.numbers.start, 0
        try:
            for chunk in records.chunks(self.path, len(self.numbers)):
                self._check()
                numbers = range(number, number + chunk.count)
                try:
                    yield from [Run(numbers, payloads) for payloads in chunk.payloads()]
                except records.DamagedFile:
                    if not salvage:
                        raise
                    yield from _sound_records(chunk, numbers, position)
                number, position = numbers.stop, position + chunk.used
        except records.DamagedFile as error:
            if not salvage:
                good = f"{error.good:,} of its {len(self.numbers):,} episodes"
                raise ValueError(f"{self.path} is damaged after {good}. {SALVAGE}") from None


def _sound_records(chunk: records.Chunk, numbers: range, position: int) -> Iterator[Run]:
    for number, data, is_sound in zip(numbers, *chunk.checked()):
        if is_sound:
            edges = np.array([0]), np.array([len(data)])
            yield Run(
                range(number, number + 1), Payloads(data, *edges, position + records.HEADER_BYTES)
            )
        position += len(data) + records.FRAME_BYTES


def _counts(info: DatasetInfo, split: str) -> list[int]:
    return [int(count) for count in info.splits[split].get("shardLengths", [])]


def chosen(info: DatasetInfo, expression: str | None) -> dict[str, Array]:
    """For each split that an expression names, which of its records it means."""
    if expression is None:
        expression = next(iter(info.splits)) if len(info.splits) == 1 else "train"
    masks = {name: np.zeros(_total(info, name), bool) for name in info.splits}
    if expression in masks:
        return {expression: ~masks[expression]}
    template = writing.shard_template(".", TEMPLATE, "whole")
    try:
        splits = [
            tfds.core.SplitInfo(name, _counts(info, name), 0, template.replace(split=name))
            for name in masks
        ]
        parts = tfds.core.SplitDict(splits)[expression].file_instructions
    except (AssertionError, KeyError, ValueError):
        parts = []
    if not parts:
        raise ValueError(
            f"{info.file} has no split {expression!r}. Pass split=, one of {list(info.splits)}, "
            'or a part of one that has episodes, such as "train[:95%]".'
        )
    firsts = {
        file: (split.name, first)
        for split in splits
        for file, first in zip(split.filenames, np.cumsum([0, *split.shard_lengths]))
    }
    found = {}
    for part in parts:
        name, first = firsts[paths.name(part.filename)]
        found[name], is_chosen = masks[name], masks[name][first + part.skip :][: part.take]
        if is_chosen.any():
            raise ValueError(f"the split {expression!r} names some episodes twice")
        is_chosen[:] = True
    return found


def _total(info: DatasetInfo, split: str) -> int:
    counts = _counts(info, split)
    if min(counts, default=0) < 0 or sum(counts) > _MOST_EPISODES:
        raise ValueError(
            f"{info.file} is damaged, or over the limit of {_MOST_EPISODES:,} episodes: it lists "
            f"{sum(counts):,}"
        )
    return sum(counts)


def of_split(folder: str, info: DatasetInfo, split: str, salvage: bool) -> list[Shard]:
    file, counts = info.file, _counts(info, split)
    if info.file_format != "tfrecord":
        raise ValueError(
            f"{file}: its files are {info.file_format}. Convert them to tfrecord with TFDS."
        )
    if not sum(counts):
        raise ValueError(f"{file}: the split {split!r} has no episode")
    template = info.splits[split].get("filepathTemplate") or TEMPLATE
    listed = writing.shard_template(".", template, info.name, split).sharded_filenames(len(counts))
    present = set(filesystem.names(folder))
    prefix = f"{info.name}-{split}.tfrecord"
    if stray := sorted(name for name in present - set(listed) if name.startswith(prefix)):
        fix = "To read them, add their numbers of episodes to shardLengths."
        warnings.warn(f"{file} does not list {stray}, as after a crash. {fix}", stacklevel=2)
    for name, count in () if salvage else zip(listed, counts):
        if name not in present:
            raise FileNotFoundError(f"{file} lists {name}, which is missing. {SALVAGE}")
        if count > filesystem.size(paths.join(folder, name)):
            raise ValueError(
                f"{folder}/{name} is damaged, or {file} is: it lists {count:,} episodes. {SALVAGE}"
            )
    edges = np.cumsum([0, *counts]).tolist()
    groups = zip(listed, map(range, edges, edges[1:]))
    return [Shard(paths.join(folder, name), numbers) for name, numbers in groups if numbers]
