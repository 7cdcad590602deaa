"""Reads Minari datasets, through Minari's own storage classes."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from PIL import UnidentifiedImageError

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episodes, minari_export
from trajectory_tools.formats.episodes import Episode, Episodic
from trajectory_tools.formats.registry import OURS
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord.conventions import LastRows
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Array, Layout, Spec, as_array
from trajectory_tools.schema.trajectories import Trajectory

_CHAINS = 64
_HDF5_FILE = "main_data.hdf5"
_OUR_FLAGS = f"infos/{OURS}/flags"

write = minari_export.write


def read(folder: str, split: str | None, last_rows: LastRows | None) -> dict[Hashable, Series]:
    """`last_rows` has nothing to decide: every Minari episode has its final observation."""
    if paths.is_url(folder):
        raise ValueError(f"Minari reads local folders only, found {folder}. Copy it first.")
    if split is not None:
        raise ValueError(f"{folder} is a Minari dataset, which has no splits. Leave out split=.")
    data = paths.join(folder, "data")
    file = paths.join(data, "metadata.json")
    try:
        metadata = MinariStorage.read_raw_metadata(data)
        for key in ("observation_space", "action_space"):
            if key not in metadata:  # Minari would run the environment's code to find it.
                raise ValueError(f"it has no {key}. Add it, from Minari's serialize_space")
        storage = MinariStorage.read(data)
        count = int(metadata["total_episodes"])
        if count < 1:
            raise ValueError("it has no episode")
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is not usable: {error}") from None
    is_hdf5 = metadata["data_format"] == "hdf5"
    check = episodes.unchanged(paths.join(data, _HDF5_FILE) if is_hdf5 else file)
    outline = _outline_of_hdf5(data, count) if is_hdf5 else _outline(storage, count)
    samples = outline.samples

    def each(numbers: Sequence[int], convert: Callable[[dict[str, Any]], Any]) -> Iterator[Any]:
        done = 0
        try:
            for found in storage.get_episodes(numbers):
                check()
                yield convert(found)
                done += 1
        except (AssertionError, LookupError, OSError, TypeError, ValueError) as error:
            check()
            raise ValueError(f"{data}, episode {numbers[done]}: {error}") from error

    size = -(-count // _CHAINS)
    streams = [[range(start, min(start + size, count)) for start in range(0, count, size)]]
    notes = episodes.read_notes(metadata, count, file)
    if notes is not None:
        stored = list(each(samples, lambda found: minari_export.stored_layout(notes.layout, found)))
        if None not in stored:
            own = _widest(stored)
            restore = minari_export.restorer(own)
            series = Episodic(
                own,
                outline.rows - outline.padding,
                notes.streams or streams,
                lambda some: each(some, restore),
            )
            return {notes.agent: series}

    try:
        layouts = list(each(samples, lambda found: _layout(storage, found)))
    except ValueError as error:
        if "jpeg_encoding" in metadata or not isinstance(error.__cause__, UnidentifiedImageError):
            raise
        # Early versions stored images raw, and did not say so.
        both = storage.observation_space, storage.action_space
        storage = type(storage)(storage.data_path, *both, jpeg_encoding=False)
        layouts = list(each(samples, lambda found: _layout(storage, found)))
    layout = _widest(layouts)

    def theirs(group: range) -> Iterator[Episode]:
        return each(group, lambda found: _episode(layout, found))

    return {
        LONE_AGENT if notes is None else notes.agent: Episodic(
            layout, outline.rows, streams, theirs
        )
    }


class _Outline(NamedTuple):
    rows: int
    padding: int  # Those of the rows that an export of ours added.
    samples: list[int]  # Episodes that between them show every field and dtype.


def _outline(storage: Any, count: int) -> _Outline:
    try:
        lengths = [int(own["total_steps"]) for own in storage.get_episode_metadata(range(count))]
    except (KeyError, OSError, OverflowError, ValueError) as error:
        raise ValueError(
            f"{storage.data_path} lacks some of its {count:,} episodes: {error}"
        ) from None
    return _Outline(sum(lengths) + count, 0, sorted({0, count - 1}))


def _outline_of_hdf5(data: str, count: int) -> _Outline:
    """From the arrays themselves, because an edit leaves the recorded totals as they were."""
    path, rows, padding = paths.join(data, _HDF5_FILE), 0, 0
    most = filesystem.MOST_COMPRESSION * filesystem.size(path)
    first_with: dict[tuple[Any, ...], int] = {}
    try:
        with h5py.File(path, "r") as file:
            for number in range(count):
                episode = file.get(f"episode_{number}")
                if episode is None:
                    raise ValueError(f"it lacks episode {number} of the {count:,} in metadata.json")
                arrays = _arrays_in(episode.id)
                for name, (shape, dtype) in arrays.items():
                    if math.prod(shape) * dtype.itemsize > most:
                        raise ValueError(
                            f"episode_{number}/{name} claims the shape {shape}, which is more "
                            "than the file can hold"
                        )
                length = arrays["rewards"][0][0] + 1
                rows += length
                if _OUR_FLAGS in arrays and arrays[_OUR_FLAGS][0] == (length,):
                    padding += not episode[_OUR_FLAGS][length - 1]
                first_with.setdefault(tuple((name, own[1]) for name, own in arrays.items()), number)
    except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return _Outline(rows, padding, list(first_with.values()))


def _arrays_in(group: Any) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and dtype of each array below a group, without h5py's slower wrappers."""
    names: list[bytes] = []
    h5py.h5o.visit(group, names.append)
    members = {name.decode(): h5py.h5o.open(group, name) for name in names}
    return {
        name: (member.shape or (), member.dtype)
        for name, member in members.items()
        if isinstance(member, h5py.h5d.DatasetID)
    }


def _widest(layouts: list[Layout]) -> Layout:
    """The first, with dtypes that also hold the others' numbers: Python floats come as float64."""
    specs = list(layouts[0].specs)
    for other in layouts[1:]:
        theirs = dict(zip(other.names, other.specs))
        for i, name in enumerate(layouts[0].names):
            if name in theirs and not specs[i].is_text and not theirs[name].is_text:
                dtype = np.result_type(specs[i].dtype, theirs[name].dtype)
                specs[i] = dataclasses.replace(specs[i], dtype=dtype)
    return Layout(layouts[0].unflatten(specs))


def _columns(node: Any, path: Path, count: int) -> Any:
    """Arrays of `count` rows. One that lacks the boundary row gets zeros there."""
    if isinstance(node, dict):
        return {key: _columns(child, (*path, key), count) for key, child in node.items()}
    if isinstance(node, tuple):
        return tuple(_columns(child, (*path, i), count) for i, child in enumerate(node))
    try:
        leaf = as_array(node)
        if leaf.shape[:1] == (count - 1,) and path[0] != "observations":
            filler = np.full((1, *leaf.shape[1:]), b"" if leaf.dtype == object else 0, leaf.dtype)
            leaf = np.concatenate([leaf, filler])
        if leaf.shape[:1] != (count,):
            raise ValueError(f"found the shape {leaf.shape} in {count - 1} steps")
    except ValueError as error:
        raise ValueError(
            f"field {path_name(path)!r} has no fixed shape a step ({error}). Remove or pad it."
        ) from None
    return leaf


def _rows(found: dict[str, Any]) -> tuple[Any, Array]:
    count = len(found["rewards"]) + 1
    infos = {key: column for key, column in (found["infos"] or {}).items() if key != OURS}
    found = found | {"infos": infos}
    observation, action, info, reward, stops = (
        _columns(found[key], (key,), count)
        for key in ("observations", "actions", "infos", "rewards", "terminations")
    )
    kinds, following, flags = episodes.frame(count, ends_on_action=False)
    reward = reward if reward.dtype.kind == "f" else reward.astype(np.float64)
    discount = (stops.reshape(count) == 0).astype(np.float32)
    return Trajectory(kinds, observation, action, info or (), following, reward, discount), flags


def _layout(storage: Any, found: dict[str, Any]) -> Layout:
    def bounded(spec: Any, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: bounded(child, space[key]) for key, child in spec.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(bounded, spec, space.spaces))
        if spec.is_text:
            return spec
        dtype = np.result_type(spec.dtype, space.dtype)  # Data is often wider than its space.
        limits: Any = (0, 1)
        if isinstance(space, spaces.Box):
            limits = space.low, space.high
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            limits = space.start, space.start + sizes - 1
        if dtype.kind == "b" or np.isinf(limits).all() or spec.shape != space.shape:
            return Spec(spec.shape, dtype)
        cast = [np.asarray(limit, dtype) for limit in limits]
        low, high = (a.flat[0] if (a == a.flat[0]).all() else a for a in cast)
        return Spec(spec.shape, dtype, low, high)

    spec = Layout.of(_rows(found)[0]).spec
    return Layout(
        spec._replace(
            observation=bounded(spec.observation, storage.observation_space),
            action=bounded(spec.action, storage.action_space),
        )
    )


def _episode(layout: Layout, found: dict[str, Any]) -> Episode:
    rows, flags = _rows(found)
    leaves = layout.leaves(rows)
    for i, (spec, leaf) in enumerate(zip(layout.specs, leaves)):
        if leaf.dtype != spec.dtype and not spec.is_text and leaf.dtype != object:
            cast = leaf.astype(spec.dtype)
            leaves[i] = cast if np.array_equal(cast, leaf, equal_nan=True) else leaf
        if (leaves[i].dtype, leaf.shape[1:]) != (spec.dtype, spec.shape):
            raise ValueError(
                f"field {layout.names[i]!r} has no fixed shape and dtype: it is {spec} in episode "
                f"0, and {Spec(leaf.shape[1:], leaf.dtype)} here. Remove, pad or cast it."
            )
    return Episode(leaves, flags)
