"""RLDS datasets, through TensorFlow Datasets' features. Its builders may use the network."""

import contextlib
import functools
import json
import math
import os
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodes
from trajectory_tools.formats.episode_export import Export
from trajectory_tools.formats.episodes import Episode, Episodic, nested, pick
from trajectory_tools.formats.registry import OURS, load_json
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.formats.tfrecord.conventions import LastRows
from trajectory_tools.schema.nests import Path, map_leaves, path_name
from trajectory_tools.schema.rows import ACTS, ENDS, LONE_AGENT, STARTS
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.schema.trajectories import Trajectory

_FLAGS = ("is_first", "is_last", "is_terminal")
_FIELDS = {*_FLAGS, "observation", "action", "reward", "discount"}
_TERMINAL = 32  # Among our flags: `is_terminal` as it was exported, so that an edit shows.
_NAME, _TEMPLATE = "trajectories", "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_template = functools.partial(tfds.core.ShardedFileTemplate, filetype_suffix="tfrecord")


def read(folder: str, split: str | None, last_rows: LastRows | None) -> dict[Hashable, Series]:
    described = paths.join(folder, "features.json")
    features, shards = _features(described), _shards(folder, split)
    checks = {group: episodes.unchanged(path) for group, path in shards.items()}

    def steps(group: range, decode: Callable[[bytes], Any]) -> Iterator[Any]:
        try:
            checks[group]()
            for payloads in records.read(shards[group], len(group)):
                checks[group]()
                yield from map(decode, payloads)
        except records.DamagedFile as error:
            good = f"{error.good:,} of its {len(group):,} episodes"
            raise ValueError(f"{shards[group]} is damaged after {good}. Copy it again.") from None
        except (tf.errors.InvalidArgumentError, zlib.error, DecodeError, ValueError) as error:
            raise ValueError(f"{shards[group]} does not fit features.json: {error}") from None

    file = paths.join(folder, "metadata.json")
    metadata = load_json(file) if filesystem.exists(file) else {}
    notes = episodes.read_notes(metadata, sum(map(len, shards)), file)
    agent = LONE_AGENT if notes is None else notes.agent
    layout = _layout({name: field for name, field in features.items() if name != OURS}, described)
    whole = _decoder(features)
    first = next(iter(shards))
    if layout.row_bytes * len(first) > filesystem.size(shards[first]):
        next(steps(first, whole))  # Tests so large a claim before memory is set aside for it.

    if notes is not None and (own := _own_layout(notes.layout, layout, features)):
        places = episodes.places(own, _FIELDS)
        rows = sum(length for group in shards for length in steps(group, _own_length))

        def ours(group: range) -> Iterator[Episode]:
            return (_restore(own, places, found) for found in steps(group, whole))

        streams = notes.streams
        if streams is None or [group for stream in streams for group in stream] != list(shards):
            streams = [list(shards)]
        return {agent: Episodic(own, rows, streams, ours)}

    # Nothing records the number of steps, so one pass counts them and sees how episodes end.
    few = {k: v for k, v in features.items() if k in _FIELDS - {"observation"}} or features
    ends, outline = episodes.Ends(last_rows), _decoder(few)
    for group in shards:
        for found in steps(group, outline):
            ends.add(found)

    def theirs(group: range) -> Iterator[Episode]:
        for found in steps(group, whole):
            rows, flags = _rows(found, ends.acts(found))
            yield Episode(layout.leaves(rows), flags)

    return {agent: Episodic(layout, ends.rows, [list(shards)], theirs)}


def _own_layout(exported: Layout, described: Layout, features: dict[str, Any]) -> Layout | None:
    """The layout that an export had, or else the one that it has been edited to have.

    None if what we added to its steps has been taken out.
    """
    infos = {name: field.get_tensor_info() for name, field in features.items()}
    stored = Layout(map_leaves(lambda info: Spec(info.shape, np.dtype(info.np_dtype)), infos))
    found = dict(zip(stored.paths, map(str, stored.specs)))
    if found.pop((OURS, "flags"), None) is None:
        return None
    found = {place: spec for place, spec in found.items() if place[0] not in _FLAGS}
    for layout in (exported, described):
        places = episodes.places(layout, _FIELDS)
        if found == {place: str(layout.specs[i]) for i, place in places.items()}:
            return layout
    return None


def _own_length(record: bytes) -> int:
    """The steps in an episode of our own export."""
    features = tf.train.Example.FromString(record).features
    return len(features.feature[f"steps/{OURS}/flags"].int64_list.value)


def _restore(layout: Layout, places: dict[int, Path], steps: dict[str, Any]) -> Episode:
    """An episode of our own export. Where RLDS's flags have been edited, they win over ours."""
    exported = steps[OURS]["flags"]
    found = {i: pick(steps, place) for i, place in places.items()}
    leaves, flags = episodes.restored(layout, found, exported & (ACTS | STARTS | ENDS))
    expected = _rlds_flags(exported)
    first, last, terminal = (steps.get(name, expected[name]) != 0 for name in _FLAGS)
    ends_early = (terminal & ~last).any()
    if ends_early or (first != expected["is_first"]).any() or (last != expected["is_last"]).any():
        flags = episodes.reframe(layout, leaves, ends_on_action=not last[-1])
    for row in np.flatnonzero(terminal != expected["is_terminal"]).tolist():
        action = row if flags[row] & ACTS else row - 1
        if action >= 0:
            episodes.assign(layout, leaves, "discount", action, int(not terminal[row]))
    return Episode(leaves, flags)


def _rlds_flags(flags: Array) -> dict[str, Array]:
    """`is_last` tells readers to ignore the step's action, so only boundary rows have it."""
    return dict(zip(_FLAGS, (flags & STARTS != 0, flags & ACTS == 0, flags & _TERMINAL != 0)))


def _shards(folder: str, split: str | None) -> dict[range, str]:
    """The files of a split, by the numbers of their episodes."""
    file = paths.join(folder, "dataset_info.json")
    info = load_json(file)
    splits = {entry["name"]: entry for entry in info.get("splits", [])}
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise ValueError(f"{file} has no split {split!r}. Pass split=, one of {list(splits)}.")
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"{file}: its files are {kind}. Convert them to tfrecord with TFDS.")
    counts = [int(count) for count in splits[split].get("shardLengths", [])]
    if not sum(counts):
        raise ValueError(f"{file}: the split {split!r} has no episode")
    template = splits[split].get("filepathTemplate") or _TEMPLATE
    listed = _template(".", template, info["name"], split).sharded_filenames(len(counts))
    present = set(filesystem.names(folder))
    if missing := [name for name in listed if name not in present]:
        raise FileNotFoundError(f"{file} lists {missing[0]}, which is missing. Copy it again.")
    prefix = f"{info['name']}-{split}.tfrecord"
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


def _layout(fields: dict[str, Any], file: str) -> Layout:
    def convert(info: Any, path: Path) -> Any:
        if isinstance(info, dict):
            return {key: convert(child, (*path, key)) for key, child in info.items()}
        if None in info.shape or info.sequence_rank or info.dataset_lvl:
            raise ValueError(
                f"{file}: field {path_name(path)!r} has no fixed shape. Describe it in that file "
                "as a Tensor or an Image of known size if it is one, or else remove it there."
            )
        if not 0 <= math.prod(max(size, 1) for size in info.shape) <= records.MAX_RECORD_BYTES:
            raise ValueError(
                f"{file}: field {path_name(path)!r} has the shape {info.shape}, which is over the "
                "limit of 1 GiB a step"
            )
        return np.zeros((0, *info.shape), info.np_dtype)

    steps = {name: convert(field.get_tensor_info(), (name,)) for name, field in fields.items()}
    return Layout.of(_rows(steps, ends_on_action=True)[0])


def _rows(steps: dict[str, Any], ends_on_action: bool) -> tuple[Any, Array]:
    count = episodes.length(steps)
    kinds, following, flags = episodes.frame(count, ends_on_action)
    reward = map_leaves(np.array, steps.get("reward", np.full(count, np.nan, np.float32)))
    discount = map_leaves(np.array, steps.get("discount", np.ones(count, np.float32)))
    terminal = np.flatnonzero(steps.get("is_terminal", ()))
    for leaf in tf.nest.flatten(discount):
        # Where last steps act, the flag says that the step's own action ended the episode.
        leaf[terminal if ends_on_action else terminal[terminal > 0] - 1] = 0
        if not ends_on_action:
            leaf[-1:] = 1
    for leaf in () if ends_on_action else tf.nest.flatten(reward):
        leaf[-1:] = np.nan_to_num(leaf[-1:])
    extras = {name: value for name, value in steps.items() if name not in {OURS, *_FIELDS}}
    observation, action = steps["observation"], steps.get("action", ())
    return Trajectory(kinds, observation, action, extras or (), following, reward, discount), flags


def _features(file: str) -> dict[str, Any]:
    """The features of one step. TFDS imports any class that the file names, so we look first."""
    described = load_json(file)
    known = {
        name
        for kind in vars(tfds.features).values()
        if isinstance(kind, type) and issubclass(kind, tfds.features.FeatureConnector)
        for name in (f"{kind.__module__}.{kind.__name__}", *getattr(kind, "ALIASES", ()))
    }
    if unknown := sorted(set(_class_names(described)) - known):
        raise ValueError(
            f"{file} names the class {unknown[0]!r}, which is not one of TFDS's features, and code "
            "that a dataset names is never imported. Replace it with the feature that it extends."
        )
    try:
        steps = tfds.features.FeatureConnector.from_json(described)["steps"]
        return {"observation": steps["observation"], **dict(steps.feature.items())}
    except Exception as error:  # TFDS and protobuf raise many kinds.
        raise ValueError(f"{file} describes no 'steps' with an 'observation': {error!r}") from None


def _class_names(node: Any) -> Iterator[str]:
    if isinstance(node, str) and node.lstrip().startswith(("{", "[")):  # JSON within JSON.
        with contextlib.suppress(ValueError):
            node = json.loads(node)
    if isinstance(node, dict):
        for key in ("pythonClassName", "python_class_name", "type"):
            if isinstance(node.get(key), str):
                yield node[key]
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _class_names(child)


def _packed(fields: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The tensors that are stored as bytes. TFDS would decode those one step at a time."""
    for key, field in fields.items():
        if isinstance(field, tfds.features.FeaturesDict):
            yield from _packed(field, (*path, key))
        elif type(field) is tfds.features.Tensor and field.to_json_content().encoding != "none":
            yield (*path, key), field


def _decoder(fields: dict[str, Any]) -> Callable[[bytes], dict[str, Any]]:
    """A function from an episode's record to these fields of its steps, as arrays."""
    packed = dict(_packed(fields))
    zipped = {path for path, f in packed.items() if f.to_json_content().encoding == "zlib"}
    skipped = {"steps": nested({path: tfds.decode.SkipDecoding() for path in packed})}
    episode = tfds.features.FeaturesDict({"steps": tfds.features.Sequence(fields)})

    def parse(record: Any) -> Any:
        return episode.deserialize_example(record, decoders=skipped if packed else None)["steps"]

    # Calling the function itself would warn of retracing once several datasets have been opened.
    parsed = tf.function(parse, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))

    def decode(record: bytes) -> dict[str, Any]:
        steps: dict[str, Any] = map_leaves(lambda leaf: leaf.numpy(), parsed(tf.constant(record)))
        for path, field in packed.items():
            parts = pick(steps, path)
            spec = Spec(field.shape, np.dtype(field.np_dtype))
            if path in zipped:
                parts = [zlib.decompressobj().decompress(part, spec.nbytes + 1) for part in parts]
            raw = bytearray().join(parts)
            if len(raw) != len(parts) * spec.nbytes:
                raise ValueError(f"field {path_name(path)!r} is not {spec}")
            leaf = np.frombuffer(raw, spec.dtype).reshape(len(parts), *spec.shape)
            pick(steps, path[:-1])[path[-1]] = leaf
        if len({len(leaf) for leaf in tf.nest.flatten(steps)}) > 1:
            raise ValueError(f"its fields differ in length, {map_leaves(len, steps)}")
        return steps

    return decode


def _encoding(spec: Spec) -> str:
    if spec.dtype.kind in "fc" and spec.dtype != np.float32:
        return "bytes"  # Without it TFDS rounds to float32.
    return "zlib" if spec.dtype.kind in "iub" and spec.dtype.itemsize < 4 < spec.size else "none"


def _encode(spec: Spec, leaf: Array) -> Array:
    if (encoding := _encoding(spec)) == "none":
        return leaf
    parts = np.frombuffer(leaf.tobytes(), f"V{spec.nbytes}").tolist()
    return np.array([zlib.compress(p, 1) for p in parts] if encoding == "zlib" else parts, object)


def write(export: Export) -> None:
    layout, places = export.layout, episodes.places(export.layout, _FIELDS)
    specs = {place: layout.specs[i] for i, place in places.items()}
    specs |= {(name,): Spec((), np.dtype(bool)) for name in _FLAGS}
    specs[OURS, "flags"] = Spec((), np.dtype(np.uint8))
    tensors = {
        place: tfds.features.Tensor(shape=s.shape, dtype=s.dtype.type, encoding=_encoding(s))
        for place, s in specs.items()
    }
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(nested(tensors))})
    serializer = tfds.core.example_serializer.ExampleSerializer(features.get_serialized_info())

    scratch: list[str] = []
    size = 0
    for (leaves, flags), opens in export.episodes():
        stopped = np.concatenate([[False], episodes.stops(layout, leaves)[:-1]])
        flags = np.where(stopped & (flags & ACTS == 0), flags | _TERMINAL, flags)
        values: dict[Any, Array] = {place: leaves[i] for i, place in places.items()}
        values |= {(name,): column for name, column in _rlds_flags(flags).items()}
        values[OURS, "flags"] = flags
        encoded = {place: _encode(specs[place], leaf) for place, leaf in values.items()}
        payload = serializer.serialize_example({"steps": nested(encoded)})
        size += len(payload)
        if len(payload) > records.MAX_RECORD_BYTES:
            raise export.refuse(("steps",), 'an episode is over 1 GiB. Use format="tfrecord".')
        if opens:
            scratch.append(os.path.join(export.directory, str(len(scratch))))
        with open(scratch[-1], "ab") as file:
            file.write(records.frame([payload]))

    notes = export.notes()
    template = _template(export.directory, _TEMPLATE, _NAME, "train")
    for old, new in zip(scratch, template.sharded_filepaths(len(scratch))):
        os.rename(old, new)
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), export.directory, "")
    info = tfds.core.DatasetInfo(
        builder=identity, features=features, metadata=tfds.core.MetadataDict({OURS: notes})
    )
    info.set_file_format("tfrecord")
    counts = [count for stream in export.groups for count in stream]
    train = tfds.core.SplitInfo("train", counts, size, filename_template=template)
    info.set_splits(tfds.core.SplitDict([train]))
    info.write_to_directory(export.directory)
