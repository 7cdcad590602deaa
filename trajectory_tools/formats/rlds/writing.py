"""Our own RLDS datasets: writing them, and reading their steps back as they are now."""

import functools
import os
import zlib
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from trajectory_tools.formats import episode_export, episodic
from trajectory_tools.formats.episode_export import Export
from trajectory_tools.formats.episodic import Episode
from trajectory_tools.formats.format import OURS, Format, WriteRequest
from trajectory_tools.formats.rlds import TEMPLATE
from trajectory_tools.formats.rlds.features import FLAGS, STANDARD_FIELDS, Steps
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema import metadata, nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import ACTS, STARTS, TERMINAL, WRITERS_FLAGS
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
    serialized = tfds.features.FeaturesDict(steps).get_serialized_info()
    serializer = tfds.core.example_serializer.ExampleSerializer(serialized)

    shards: list[str] = []
    size, episode_fields = 0, _EpisodeFields()
    for episode, opens_group in export.episodes(flags_gaps=True):
        # `TERMINAL` records `is_terminal` as it was exported, so that an edit shows.
        follows_stop = np.append(False, step_fields.stops(layout, episode.leaves)[:-1])
        flags = episode.flags.copy()
        flags[follows_stop & (flags & ACTS == 0)] |= TERMINAL
        values: dict[Path, Array] = {place: episode.leaves[i] for i, place in places.items()}
        values |= {(name,): column for name, column in _rlds_flags(flags).items()}
        values[OURS, "flags"] = flags
        encoded = {place: _encode(specs[place], leaf) for place, leaf in values.items()}
        payload = serializer.serialize_example({"steps": nests.from_paths(encoded)})
        payload += episode_fields.serialize(episode.metadata)  # Protobuf merges the two.
        size += len(payload)
        if len(payload) > records.MAX_RECORD_BYTES:
            raise export.refuse(("steps",), 'an episode is over 1 GiB. Use format="tfrecord".')
        if opens_group:
            shards.append(os.path.join(export.directory, str(len(shards))))
        with open(shards[-1], "ab") as file:
            file.write(records.frame([payload]))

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


class _EpisodeFields:
    """RLDS has a field only if all episodes have it, with one shape, which shows only at the end.

    So each record also holds all its metadata as one string, which is declared if it is needed.
    """

    def __init__(self) -> None:
        self._shared: dict[str, Spec] | None = None
        self._has_others = False
        self._serializer = functools.lru_cache(maxsize=1)(self._new_serializer)

    def serialize(self, values: Metadata) -> bytes:
        specs = {name: Spec(array.shape, array.dtype) for name, array in values.items()}
        if self._shared is None:
            self._shared = {name: specs[name] for name in specs if _is_storable(name, specs)}
        shared = {name: s for name, s in self._shared.items() if str(specs.get(name)) == str(s)}
        self._has_others |= not len(shared) == len(self._shared) == len(specs)
        self._shared = shared
        if not values:
            return self._without_metadata
        example = nests.from_paths({tuple(name.split("/")): values[name] for name in shared})
        example[OURS] = metadata.to_json(values)
        return bytes(self._serializer(tuple(shared))(example))

    @functools.cached_property
    def _without_metadata(self) -> bytes:
        return bytes(self._serializer(())({OURS: metadata.to_json({})}))

    def _new_serializer(self, names: tuple[str, ...]) -> Any:
        features = self._shared_features() | {OURS: tfds.features.Text()}
        return tfds.features.FeaturesDict(features).serialize_example

    def _shared_features(self) -> dict[str, Any]:
        return nests.from_paths(
            {
                tuple(name.split("/")): _feature(spec, "bytes" if _is_rounded(spec) else "none")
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


def restored_metadata(found: Metadata) -> Metadata:
    """Fields that other programs see win over our string of them all."""
    if OURS not in found:
        return found
    visible = {name: value for name, value in found.items() if name != OURS}
    return {**metadata.from_json(found[OURS].item()), **visible}


def _feature(spec: Spec, encoding: str) -> Any:
    return tfds.features.Tensor(shape=spec.shape, dtype=spec.dtype.type, encoding=encoding)


def _is_rounded(spec: Spec) -> bool:
    """Whether TFDS would store it as float32."""
    return spec.dtype.kind in "fc" and spec.dtype != np.float32


def _encoding(spec: Spec) -> str:
    if _is_rounded(spec):
        return "bytes"
    is_narrow = spec.dtype.kind in "iub" and spec.dtype.itemsize < 4
    return "zlib" if is_narrow and spec.size > 4 else "none"


def _encode(spec: Spec, leaf: Array) -> Array:
    if (encoding := _encoding(spec)) == "none":
        return leaf
    parts = np.frombuffer(leaf.tobytes(), f"V{spec.nbytes}").tolist()
    if encoding == "zlib":
        parts = [zlib.compress(part, 1) for part in parts]
    return np.array(parts, object)


def _rlds_flags(flags: Array) -> dict[str, Array]:
    """`is_last` tells readers to ignore the step's action, so only boundary rows have it."""
    return dict(zip(FLAGS, (flags & STARTS != 0, flags & ACTS == 0, flags & TERMINAL != 0)))


def restored(
    layout: Layout, places: dict[int, Path], steps: Steps, found: Metadata, is_part: bool
) -> Episode:
    """An episode of our own export. Where RLDS's flags have been edited, they win over ours."""
    exported = steps[OURS]["flags"]
    flags = exported & WRITERS_FLAGS
    leaves = [
        nests.value_at(steps, places[field]) if spec.size else spec.zeros((len(flags),))
        for field, spec in enumerate(layout.specs)
    ]
    expected = _rlds_flags(exported)
    first, last, terminal = (steps.get(name, expected[name]) != 0 for name in FLAGS)
    is_moved = (first != expected["is_first"]).any() or (last != expected["is_last"]).any()
    if is_moved or (terminal & ~last).any() or (is_part and not last[-1]):
        flags = episodic.reframe(layout, leaves, ends_on_action=not last[-1])
    for row in np.flatnonzero(terminal != expected["is_terminal"]).tolist():
        action = row if flags[row] & ACTS else row - 1
        if action >= 0:
            episodic.assign(layout, leaves, "discount", action, 0 if terminal[row] else 1)
    return Episode(leaves, flags, restored_metadata(found))
