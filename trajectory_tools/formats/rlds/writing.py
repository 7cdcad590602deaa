"""Writes RLDS datasets."""

import functools
import os
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from trajectory_tools.formats import episode_export
from trajectory_tools.formats.episode_export import Export
from trajectory_tools.formats.episodic import Episodes
from trajectory_tools.formats.format import OURS, Format, WriteRequest
from trajectory_tools.formats.rlds import TEMPLATE, encoding
from trajectory_tools.formats.rlds.features import FLAGS, STANDARD_FIELDS
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema import metadata, nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import ACTS, STARTS, TERMINAL
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.store import step_fields

shard_template = functools.partial(tfds.core.ShardedFileTemplate, filetype_suffix="tfrecord")
_NAME = "trajectories"


def write(request: WriteRequest, format: Format) -> None:
    episode_export.write(request, format, _write)


def _write(export: Export) -> None:
    layout, places = export.layout, episode_export.places(export.layout, STANDARD_FIELDS)
    specs = {place: layout.specs[field] for field, place in places.items()}
    specs |= {(name,): Spec((), np.dtype(bool)) for name in FLAGS}
    specs[OURS, "flags"] = Spec((), np.dtype(np.uint8))
    tensors = {place: _feature(spec, _encoding(spec)) for place, spec in specs.items()}
    steps = {"steps": tfds.features.Dataset(nests.from_paths(tensors))}

    shards: list[str] = []
    size, episode_fields = 0, _EpisodeFields()
    for episodes, opens_group in export.batches(flags_gaps=True):
        pieces = episode_fields.pieces(episodes.metadata)
        for place, leaf in _steps(layout, places, episodes).items():
            key = path_name(("steps", *place))
            pieces += encoding.feature(key, _encoding(specs[place]), leaf, episodes.ends)
        payloads = encoding.records(pieces)
        size += sum(map(len, payloads))
        if max(map(len, payloads)) > records.MAX_RECORD_BYTES:
            raise export.refuse(("steps",), 'an episode is over 1 GiB. Use format="tfrecord".')
        if opens_group:
            shards.append(os.path.join(export.directory, str(len(shards))))
        with open(shards[-1], "ab") as file:
            file.write(records.frame(payloads))

    notes = export.notes()
    template = shard_template(export.directory, TEMPLATE, _NAME, "train")
    for old, new in zip(shards, template.sharded_filepaths(len(shards))):
        os.rename(old, new)
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), export.directory, "")
    info = tfds.core.DatasetInfo(
        builder=identity,
        features=tfds.features.FeaturesDict(steps | episode_fields.features()),
        metadata=tfds.core.MetadataDict({OURS: notes}),
    )
    info.set_file_format("tfrecord")
    counts = [count for stream in export.groups for count in stream]
    train = tfds.core.SplitInfo("train", counts, size, filename_template=template)
    info.set_splits(tfds.core.SplitDict([train]))
    info.write_to_directory(export.directory)


def _steps(layout: Layout, places: dict[int, Path], episodes: Episodes) -> dict[Path, Array]:
    # `TERMINAL` records `is_terminal` as it was exported, so that an edit shows.
    stops = step_fields.stops(layout, episodes.leaves)
    stops[episodes.ends - 1] = False
    flags = episodes.flags.copy()
    flags[np.append(False, stops[:-1]) & (flags & ACTS == 0)] |= TERMINAL
    values: dict[Path, Array] = {place: episodes.leaves[i] for i, place in places.items()}
    values |= {(name,): column for name, column in rlds_flags(flags).items()}
    return values | {(OURS, "flags"): flags}


class _EpisodeFields:
    """RLDS has a field only if all episodes have it, with one shape, which shows only at the end.

    So each record also holds all its metadata as one string, which is declared if it is needed.
    """

    def __init__(self) -> None:
        self._shared: dict[str, Spec] | None = None
        self._has_others = False

    def pieces(self, episodes: list[Metadata]) -> encoding.Pieces:
        shared = self._narrowed(episodes)
        nothing, ends = metadata.to_json({}), np.arange(len(episodes)) + 1
        texts = [(metadata.to_json(one) if one else nothing).encode() for one in episodes]
        pieces = encoding.feature(OURS, "none", np.array(texts, object), ends)
        for name, spec in shared.items():
            values = np.stack([one[name] for one in episodes])
            pieces += encoding.feature(name, _episode_encoding(spec), values, ends)
        return pieces

    def _narrowed(self, episodes: list[Metadata]) -> dict[str, Spec]:
        """The fields that these and all before them share."""
        if self._shared is None:
            specs = {name: Spec(array.shape, array.dtype) for name, array in episodes[0].items()}
            self._shared = {name: specs[name] for name in specs if _is_storable(name, specs)}
        for name, spec in list(self._shared.items()):
            found = (one.get(name) for one in episodes)
            if any(x is None or (x.shape, x.dtype) != (spec.shape, spec.dtype) for x in found):
                del self._shared[name]
                self._has_others = True
        self._has_others |= max(map(len, episodes)) > len(self._shared)
        return self._shared

    def _shared_features(self) -> dict[str, Any]:
        return nests.from_paths(
            {
                tuple(name.split("/")): _feature(spec, _episode_encoding(spec))
                for name, spec in (self._shared or {}).items()
            }
        )

    def features(self) -> dict[str, Any]:
        return self._shared_features() | ({OURS: tfds.features.Text()} if self._has_others else {})


def _is_storable(name: str, specs: dict[str, Spec]) -> bool:
    keys = name.split("/")
    has_fields = any(other.startswith(f"{name}/") for other in specs)
    is_plain = specs[name].size > 0 and specs[name].dtype.kind != "c"
    return all(keys) and keys[0] not in ("steps", OURS) and not has_fields and is_plain


def _feature(spec: Spec, encoding: str) -> Any:
    return tfds.features.Tensor(shape=spec.shape, dtype=spec.dtype.type, encoding=encoding)


def _is_rounded(spec: Spec) -> bool:
    """Whether a list of float32 or int64 would lose some of it."""
    return spec.dtype.kind not in "iub" and spec.dtype != np.float32 and not spec.is_text


def _encoding(spec: Spec) -> str:
    if _is_rounded(spec):
        return "bytes"
    is_narrow = spec.dtype.kind in "iub" and spec.dtype.itemsize < 4
    return "zlib" if is_narrow and spec.size > 4 else "none"


def _episode_encoding(spec: Spec) -> str:
    return "bytes" if _is_rounded(spec) else "none"


def rlds_flags(flags: Array) -> dict[str, Array]:
    """`is_last` tells readers to ignore the step's action, so only boundary rows have it."""
    return dict(zip(FLAGS, (flags & STARTS != 0, flags & ACTS == 0, flags & TERMINAL != 0)))
