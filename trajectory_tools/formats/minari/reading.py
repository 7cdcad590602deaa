"""Opens a Minari dataset, ours or another program's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np
from minari.dataset.minari_storage import MinariStorage
from PIL import UnidentifiedImageError

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episode_export, episodic
from trajectory_tools.formats.episodic import Episode, EpisodicSeries, Records
from trajectory_tools.formats.format import OURS, ReadOptions
from trajectory_tools.formats.minari import HDF5_FILE, attributes, writing
from trajectory_tools.formats.series import Series
from trajectory_tools.schema import episode_ids, nests, spaces
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Array, Layout, Spec, as_array
from trajectory_tools.schema.trajectories import Trajectory

T = TypeVar("T")
Found = dict[str, Any]
"""An episode as Minari gives it."""

_GROUPS = 64
_OUR_FLAGS = f"infos/{OURS}/flags"


def read(folder: str, options: ReadOptions) -> tuple[Hashable, Series]:
    """`last_rows` has nothing to decide: every Minari episode has its final observation."""
    if paths.is_url(folder):
        raise ValueError(f"Minari reads local folders only, found {folder}. Copy it first.")
    if options.split is not None:
        raise ValueError(f"{folder} is a Minari dataset, which has no splits. Leave out split=.")
    dataset = _Dataset(paths.join(folder, "data"))
    count, outline = dataset.count, dataset.outline()
    size = -(-count // _GROUPS)
    streams = [[range(start, min(start + size, count)) for start in range(0, count, size)]]
    notes = episode_export.read_notes(dataset.metadata, count, dataset.file)

    if notes is not None:
        stored_layout = functools.partial(writing.stored_layout, notes.layout)
        found = list(dataset.each(outline.samples, stored_layout))
        layouts = [layout for layout in found if layout is not None]
        if len(layouts) == len(found):
            layout = _widest(layouts)
            records = dataset.records(layout, writing.restorer(layout))
            rows = outline.rows - outline.padding
            return notes.agent, EpisodicSeries(
                records,
                rows,
                notes.streams or streams,
                dataset.digest(),
                cut_streams=notes.cut_streams,
            )
    layout = _widest(dataset.layouts(outline.samples))
    records = dataset.records(layout, functools.partial(_episode, layout))
    agent = LONE_AGENT if notes is None else notes.agent
    return agent, EpisodicSeries(records, outline.rows, streams, dataset.digest())


class _Dataset:
    def __init__(self, data: str) -> None:
        self._data, self.file = data, paths.join(data, "metadata.json")
        try:
            self.metadata = MinariStorage.read_raw_metadata(data)
            for key in ("observation_space", "action_space"):
                if key not in self.metadata:  # Minari would run the environment's code to find it.
                    raise ValueError(f"it has no {key}. Add it, from Minari's serialize_space")
            self._storage = MinariStorage.read(data)
            self.count = int(self.metadata["total_episodes"])
            if self.count < 1:
                raise ValueError("it has no episode")
        except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(f"{self.file} is not usable: {error}") from None
        self._is_hdf5 = self.metadata["data_format"] == "hdf5"
        self._check = episodic.unchanged(f"{data}/{HDF5_FILE}" if self._is_hdf5 else self.file)

    def outline(self) -> "_Outline":
        if self._is_hdf5:
            return _outline_of_hdf5(self._data, self.count)
        return _outline(self._storage, self.count)

    def digest(self) -> int:
        """Of its name and its first actions."""
        (actions,) = self.each([0], lambda found: found["actions"])
        values = [as_array(leaf).ravel()[:64].tolist() for _, leaf in nests.walk(actions)]
        return episode_ids.digest(self.metadata.get("dataset_id"), values)

    def each(self, numbers: Sequence[int], convert: Callable[[Found], T]) -> Iterator[T]:
        done, storage = 0, self._storage
        try:
            pairs = zip(storage.get_episodes(numbers), storage.get_episode_metadata(numbers))
            for found, metadata in pairs:
                self._check()
                yield convert(found | {"attributes": metadata})
                done += 1
        except (AssertionError, LookupError, OSError, TypeError, ValueError) as error:
            self._check()
            raise ValueError(f"{self._data}, episode {numbers[done]}: {error}") from error

    def records(self, layout: Layout, convert: Callable[[Found], Episode]) -> Records:
        def episodes(found: Found) -> list[Episode]:
            return [convert(found)._replace(metadata=attributes.read(found["attributes"]))]

        return Records(layout, lambda group: self.each(group, episodes))

    def layouts(self, numbers: Sequence[int]) -> list[Layout]:
        storage = self._storage
        layout_of = functools.partial(_layout, storage)
        try:
            return list(self.each(numbers, layout_of))
        except ValueError as error:
            is_no_jpeg = isinstance(error.__cause__, UnidentifiedImageError)
            if "jpeg_encoding" in self.metadata or not is_no_jpeg:
                raise
        # Early versions stored images raw, and did not say so.
        self._storage = type(storage)(
            storage.data_path, storage.observation_space, storage.action_space, jpeg_encoding=False
        )
        return list(self.each(numbers, layout_of))


class _Outline(NamedTuple):
    rows: int
    padding: int  # Those of the rows that an export of ours added.
    samples: list[int]  # Episodes that between them show every field and dtype.


def _outline(storage: Any, count: int) -> _Outline:
    try:
        lengths = [int(one["total_steps"]) for one in storage.get_episode_metadata(range(count))]
    except (KeyError, OSError, OverflowError, ValueError) as error:
        raise ValueError(
            f"{storage.data_path} lacks some of its {count:,} episodes: {error}"
        ) from None
    return _Outline(sum(lengths) + count, 0, sorted({0, count - 1}))


def _outline_of_hdf5(data: str, count: int) -> _Outline:
    """From the arrays themselves, because an edit leaves the recorded totals as they were."""
    path, rows, padding = paths.join(data, HDF5_FILE), 0, 0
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
                    if not episode[_OUR_FLAGS][length - 1]:
                        padding += 1
                dtypes = tuple((name, dtype) for name, (_, dtype) in arrays.items())
                first_with.setdefault(dtypes, number)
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


def _column(path: Path, values: Any, count: int) -> Array:
    """An array of `count` rows. One that lacks the boundary row gets zeros there."""
    try:
        leaf = as_array(values)
        if leaf.shape[:1] == (count - 1,) and path[0] != "observations":
            leaf = np.concatenate([leaf, Spec(leaf.shape[1:], leaf.dtype).zeros((1,))])
        if leaf.shape[:1] != (count,):
            raise ValueError(f"found the shape {leaf.shape} in {count - 1} steps")
    except ValueError as error:
        raise ValueError(
            f"field {path_name(path)!r} has no fixed shape a step ({error}). Remove or pad it."
        ) from None
    return leaf


def _rows(found: Found) -> tuple[Trajectory, Array]:
    count = len(found["rewards"]) + 1
    parts = {key: found[key] for key in ("observations", "actions", "rewards", "terminations")}
    parts["infos"] = {key: value for key, value in (found["infos"] or {}).items() if key != OURS}
    columns = nests.map_with_paths(
        functools.partial(_column, count=count), parts, lists_are_leaves=True
    )
    step_type, next_step_type, flags = episodic.frame(count, ends_on_action=False)
    reward = columns["rewards"]
    rows = Trajectory(
        step_type=step_type,
        observation=columns["observations"],
        action=columns["actions"],
        policy_info=columns["infos"] or (),
        next_step_type=next_step_type,
        reward=reward if reward.dtype.kind == "f" else reward.astype(np.float64),
        discount=(columns["terminations"].reshape(count) == 0).astype(np.float32),
    )
    return rows, flags


def _layout(storage: Any, found: Found) -> Layout:
    """The data's own shapes and dtypes, with the bounds of its spaces."""

    def bounded(whole_space: Any, path: Path, spec: Spec) -> Spec:
        if spec.is_text:
            return spec
        space = functools.reduce(lambda outer, key: outer[key], path, whole_space)
        declared = spaces.spec_of(space, path_name(path))
        dtype = np.result_type(spec.dtype, declared.dtype)  # Data is often wider than its space.
        if declared.minimum is None or spec.shape != declared.shape:
            return Spec(spec.shape, dtype)
        return spaces.bounded(spec.shape, dtype, declared.minimum, declared.maximum)

    rows = Layout.of(_rows(found)[0]).spec
    parts = {"observation": storage.observation_space, "action": storage.action_space}
    specs = {
        name: nests.map_with_paths(functools.partial(bounded, space), getattr(rows, name))
        for name, space in parts.items()
    }
    return Layout(rows._replace(**specs))


def _episode(layout: Layout, found: Found) -> Episode:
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
