"""Opens an RLDS dataset, ours or another program's."""

import functools
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episode_export, episodic
from trajectory_tools.formats.episode_export import Notes
from trajectory_tools.formats.episodic import Episode, EpisodicSeries, Records
from trajectory_tools.formats.format import OURS, ReadOptions, load_json
from trajectory_tools.formats.rlds import DatasetInfo, writing
from trajectory_tools.formats.rlds.features import Features, decoder
from trajectory_tools.formats.rlds.steps import (
    FLAGS,
    STANDARD_FIELDS,
    LastSteps,
    episodes_in,
    length,
    rows_of,
)
from trajectory_tools.formats.series import OUTLINE, Series
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema import episode_ids, nests
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import STRING_OVERHEAD, Layout, text_bytes

T = TypeVar("T")


def read(folder: str, options: ReadOptions) -> tuple[Hashable, Series]:
    features = Features.of(paths.join(folder, "features.json"))
    split = _Split(folder, options.split)
    file = paths.join(folder, "metadata.json")
    metadata = load_json(file) if filesystem.exists(file) else {}
    notes = episode_export.read_notes(metadata, sum(map(len, split.shards)), file)
    no_steps = {path: spec.zeros((0,)) for path, spec in features.step_specs().items()}
    layout = Layout.of(rows_of(nests.from_paths(no_steps), ends_on_action=True)[0])

    first = next(iter(split.shards))
    if layout.row_bytes * len(first) > filesystem.size(split.shards[first]):
        # Tests so large a claim before memory is set aside for it.
        next(split.decoded(first, decoder(features.steps, {})))
    if notes is None:
        return LONE_AGENT, _theirs(split, features, layout, LastSteps(options.last_rows))
    if (exported := _exported_layout(notes, layout, features)) is None:
        return notes.agent, _theirs(split, features, layout, LastSteps(options.last_rows))
    return notes.agent, _ours(split, features, exported, notes)


class _Split:
    """The files of one split, by the numbers of their records."""

    def __init__(self, folder: str, name: str | None) -> None:
        self.folder, info = folder, DatasetInfo.of(folder)
        name = name or (next(iter(info.splits)) if len(info.splits) == 1 else "train")
        self.shards = _shards(folder, info, name)
        self._checks = {group: episodic.unchanged(path) for group, path in self.shards.items()}
        fingerprint = next(self.decoded(next(iter(self.shards)), google_crc32c.value))
        self.origin = episode_ids.digest(info.name, name, fingerprint)

    def decoded(self, group: range, decode: Callable[[bytes], T]) -> Iterator[T]:
        path, check = self.shards[group], self._checks[group]
        try:
            check()
            for payloads in records.read(path, len(group)):
                check()
                yield from map(decode, payloads)
        except records.DamagedFile as error:
            good = f"{error.good:,} of its {len(group):,} episodes"
            raise ValueError(f"{path} is damaged after {good}. Copy it again.") from None
        except (tf.errors.InvalidArgumentError, zlib.error, DecodeError, ValueError) as error:
            raise ValueError(f"{path} does not fit features.json: {error}") from None

    def all_decoded(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        for group in self.shards:
            yield from self.decoded(group, decode)


def _shards(folder: str, info: DatasetInfo, split: str) -> dict[range, str]:
    file = info.file
    if split not in info.splits:
        raise ValueError(f"{file} has no split {split!r}. Pass split=, one of {list(info.splits)}.")
    if info.file_format != "tfrecord":
        raise ValueError(
            f"{file}: its files are {info.file_format}. Convert them to tfrecord with TFDS."
        )
    counts = [int(count) for count in info.splits[split].get("shardLengths", [])]
    if not sum(counts):
        raise ValueError(f"{file}: the split {split!r} has no episode")
    template = info.splits[split].get("filepathTemplate") or writing.TEMPLATE
    listed = writing.shard_template(".", template, info.name, split).sharded_filenames(len(counts))
    present = set(filesystem.names(folder))
    if missing := [name for name in listed if name not in present]:
        raise FileNotFoundError(f"{file} lists {missing[0]}, which is missing. Copy it again.")
    prefix = f"{info.name}-{split}.tfrecord"
    if stray := sorted(name for name in present - set(listed) if name.startswith(prefix)):
        fix = "To read them, add their numbers of episodes to shardLengths."
        warnings.warn(f"{file} does not list {stray}, as after a crash. {fix}", stacklevel=2)
    for name, count in zip(listed, counts):
        if not 0 <= count <= filesystem.size(paths.join(folder, name)):
            raise ValueError(
                f"{folder}/{name} is damaged, or {file} is: it lists {count:,} episodes"
            )
    edges = np.cumsum([0, *counts]).tolist()
    groups = zip(listed, map(range, edges, edges[1:]))
    return {group: paths.join(folder, name) for name, group in groups if group}


def _theirs(split: _Split, features: Features, layout: Layout, last_steps: LastSteps) -> Series:
    """Nothing records the number of steps, so one pass counts them and sees how episodes end."""
    specs = features.step_specs()
    light = {
        path: feature
        for path, feature in features.steps.items()
        if path[0] in STANDARD_FIELDS - {"observation"} or specs[path].is_text
    }
    light = light or features.steps
    rows = texts = 0
    for steps, _ in split.all_decoded(decoder(light, {})):
        rows += length(steps)
        texts += sum(text_bytes(leaf) for path, leaf in nests.walk(steps) if specs[path].is_text)
        for episode in episodes_in(steps):
            last_steps.add(episode)
    last_steps.decide(split.folder)

    def records_of(wanted: Layout, fields: dict[nests.Path, object]) -> Records:
        decode = functools.cache(lambda: decoder(fields, features.episode))

        def read_group(group: range) -> Iterator[list[Episode]]:
            for steps, metadata in split.decoded(group, decode()):
                episodes = []
                for part in episodes_in(steps):
                    found, flags = rows_of(part, last_steps.acts(part))
                    leaves = [nests.value_at(found, path) for path in wanted.paths]
                    episodes.append(Episode(leaves, flags, writing.restored_metadata(metadata)))
                yield episodes

        return Records(wanted, read_group)

    whole, outline = records_of(layout, features.steps), records_of(layout.only(*OUTLINE), light)
    return EpisodicSeries(whole, rows, [list(split.shards)], split.origin, outline, texts)


def _exported_layout(notes: Notes, described: Layout, features: Features) -> Layout | None:
    """The layout that an export had, or else the one that it has been edited to have.

    None if what we added to its steps has been taken out.
    """
    found = {path: str(spec) for path, spec in features.step_specs().items()}
    if found.pop((OURS, "flags"), None) is None:
        return None
    found = {place: spec for place, spec in found.items() if place[0] not in FLAGS}
    for layout in (notes.layout, described):
        places = episode_export.places(layout, STANDARD_FIELDS)
        if found == {place: str(layout.specs[field]) for field, place in places.items()}:
            return layout
    return None


def _ours(split: _Split, features: Features, layout: Layout, notes: Notes) -> Series:
    places = episode_export.places(layout, STANDARD_FIELDS)
    text_keys = [nests.path_name(("steps", *places[i])) for i in layout.text_fields if i in places]
    rows = texts = 0
    for example in split.all_decoded(tf.train.Example.FromString):  # Faster than an op.
        stored = example.features.feature
        rows += len(stored[f"steps/{OURS}/flags"].int64_list.value)
        for key in text_keys:
            texts += sum(len(text) + STRING_OVERHEAD for text in stored[key].bytes_list.value)
    decode = decoder(features.steps, features.episode)

    def read_group(group: range) -> Iterator[list[Episode]]:
        for steps, metadata in split.decoded(group, decode):
            parts = episodes_in(steps)
            yield [
                writing.restored(layout, places, part, metadata, len(parts) > 1) for part in parts
            ]

    streams, cut_streams = notes.streams, notes.cut_streams
    if streams is None or [group for stream in streams for group in stream] != list(split.shards):
        streams, cut_streams = [list(split.shards)], []
    found = Records(layout, read_group)
    return EpisodicSeries(found, rows, streams, split.origin, None, texts, cut_streams)
