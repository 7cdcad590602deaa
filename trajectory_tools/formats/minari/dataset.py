"""A Minari dataset's spaces, and the values and specs of its episodes."""

import importlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.serialization import deserialize_space
from PIL import Image

from trajectory_tools.disk import paths
from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.hdf5.arrays import Stored
from trajectory_tools.formats.minari import HDF5_FILE
from trajectory_tools.formats.minari.storage import Hdf5Storage, Storage, StoredEpisode
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import TEXT, Array, Spec

T = TypeVar("T")
Found = dict[str, Any]
"""An episode as Minari gives it."""

ERRORS = (LookupError, OSError, RuntimeError, TypeError, ValueError)
_OUR_FLAGS = ("infos", OURS, "flags")


class Outline(NamedTuple):
    """What an episode's shapes say. They count, as an edit leaves recorded totals as they were."""

    steps: int
    specs: dict[Path, Spec]  # Of its observations, actions and rewards.
    infos: dict[Path, Spec | None]  # None for one that is not a value a step.
    is_padded: bool  # An export of ours added its last row.


class Dataset:
    def __init__(self, data: str) -> None:
        self.data, self.file = data, paths.join(data, "metadata.json")
        try:
            self.metadata = MinariStorage.read_raw_metadata(data)
            self.spaces = {}  # Nests of plain spaces. Only their leaves are ever read.
            for part in ("observation", "action"):
                if (key := f"{part}_space") not in self.metadata:
                    # Minari would run the environment's code to find it.
                    raise ValueError(f"it has no {key}. Add it, from Minari's serialize_space")
                self.spaces[f"{part}s"] = _nest(deserialize_space(self.metadata[key]))
            self.count = int(self.metadata["total_episodes"])
            if self.count < 1:
                raise ValueError("it has no episode")
            if (kind := self.metadata["data_format"]) not in ("hdf5", "arrow", "parquet"):
                raise ValueError(f"expected the data_format hdf5, arrow or parquet, found {kind!r}")
        except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(f"{self.file} is not usable: {error}") from None
        self._leaves = dict(nests.walk(self.spaces))
        self.storage = self._storage(kind)

    def _storage(self, kind: str) -> Storage:
        if kind == "hdf5":
            return Hdf5Storage(paths.join(self.data, HDF5_FILE))
        try:
            arrow = importlib.import_module("trajectory_tools.formats.minari.arrow")
        except ModuleNotFoundError as error:
            raise ImportError(f"{self.data} is stored as {kind}. Install pyarrow.") from error
        storage: Storage = arrow.ArrowStorage(self.data, kind, self._leaves)
        return storage

    def names(self, part: str) -> list[str]:
        return [path_name(path) for path, _ in nests.walk(self.spaces[part])]

    def keep(self, part: str, fields: Sequence[str]) -> None:
        nests.selected(self.names(part), fields)
        self.spaces[part] = nests.select(self.spaces[part], fields)
        self._leaves = dict(nests.walk(self.spaces))

    def each(self, numbers: Iterable[int], convert: Callable[[StoredEpisode], T]) -> Iterator[T]:
        with self.storage.opened() as episode:
            for number in numbers:
                try:
                    converted = convert(episode(number))
                except ERRORS as error:
                    self.storage.check()
                    raise ValueError(
                        f"{self.storage.path}, episode {number}: {str(error).rstrip('.')}. "
                        "salvage=True leaves out this episode."
                    ) from error
                self.storage.check()
                yield converted

    def outline(self, episode: StoredEpisode) -> Outline:
        rewards = _stored(episode, ("rewards",)).checked()
        steps = rewards.shape[0]
        if _stored(episode, ("terminations",)).checked(steps).spec.size != 1:
            raise ValueError("its terminations are not one flag a step")
        if rewards.dtype == TEXT:
            raise ValueError("its rewards are not numbers")
        dtype = rewards.dtype if rewards.dtype.kind == "f" else np.dtype(np.float64)
        specs: dict[Path, Spec] = {("rewards",): Spec(rewards.shape[1:], dtype)}
        for path in self._leaves:
            if stored := episode.arrays.get(self.storage.place(path)):
                specs[path] = self._spec(path, stored, steps)
        for part in ("observations", "actions"):
            if self.names(part) and not any(path[0] == part for path in specs):
                raise ValueError(f"it lacks {path_name((part, self.names(part)[0])).rstrip('/')}")
        infos = {
            place: stored.spec if stored.fits(steps) or stored.fits(steps + 1) else None
            for place, stored in episode.arrays.items()
            if place[0] == "infos" and len(place) > 1 and place[1] != OURS
        }
        flags = episode.arrays.get(_OUR_FLAGS)
        has_flags = flags is not None and flags.fits(steps + 1) and len(flags.shape) == 1
        return Outline(steps, specs, infos, has_flags and not episode.read(_OUR_FLAGS)[-1])

    def _spec(self, path: Path, stored: Stored, steps: int) -> Spec:
        spec = stored.spec
        if self._is_jpeg(path, stored):
            spec = Spec(self._leaves[path].shape, np.dtype(np.uint8))
            stored = stored._replace(is_ragged=False)
        try:
            if path[0] == "observations" or not stored.fits(steps + 1):
                stored.checked(steps + 1 if path[0] == "observations" else steps)
        except ValueError as error:
            is_field = path[0] == "observations" and len(path) > 1
            fix = ". fields= can leave out the field" if is_field else ""
            raise ValueError(f"{error}{fix}") from None
        return spec

    def _is_jpeg(self, path: Path, stored: Stored) -> bool:
        """Early versions stored images raw, and did not say so. A JPEG file has one axis."""
        if path not in self._leaves or not is_image_space(self._leaves[path]):
            return False
        return stored.dtype == TEXT or len(stored.shape) == 2

    def values(self, episode: StoredEpisode, path: Path) -> Array:
        place = self.storage.place(path) if path in self._leaves else path
        values = episode.read(place)
        if not self._is_jpeg(path, episode.arrays[place]):
            return values
        frames = np.empty((len(values), *self._leaves[path].shape), np.uint8)
        for frame, encoded in zip(frames, values):
            image = Image.open(io.BytesIO(encoded))
            if (image.height, image.width) != frame.shape[:2]:
                raise ValueError(
                    f"field {path_name(path)!r}: expected images of {frame.shape[:2]}, as in its "
                    f"space, found {(image.height, image.width)}"
                )
            frame[...] = np.asarray(image).reshape(frame.shape)
        return frames

    def found(self, episode: StoredEpisode) -> Found:
        """With every info that can be read."""
        found: Found = nests.map_with_paths(lambda path, _: self.values(episode, path), self.spaces)
        infos = {
            place[1:]: episode.read(place)
            for place, stored in episode.arrays.items()
            if place[0] == "infos" and len(place) > 1 and not stored.fault and not stored.is_ragged
        }
        found["infos"] = nests.from_paths(infos)
        return found | {name: episode.read((name,)) for name in ("rewards", "terminations")}


def _stored(episode: StoredEpisode, place: Path) -> Stored:
    if () in episode.arrays:
        raise ValueError(f"it {episode.arrays[()].fault or 'is an array, and not a group'}")
    if place not in episode.arrays:
        raise ValueError(f"it lacks {path_name(place)}")
    return episode.arrays[place]


def _nest(space: Any) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _nest(child) for key, child in space.spaces.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_nest, space.spaces))
    return space
