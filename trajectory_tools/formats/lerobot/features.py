"""Where each of a dataset's features goes in a row."""

import collections
import warnings
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np

from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.lerobot.info import Info
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.specs import TEXT, Layout, Spec
from trajectory_tools.schema.trajectories import Trajectory

REWARD, DONE, TRUNCATED, SUCCESS = "next.reward", "next.done", "next.truncated", "next.success"
_COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_BOOKKEEPING = {*_COUNTERS, DONE, TRUNCATED, SUCCESS}
_NUMBERS = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
}
_CHANNELS = (1, 3, 4)


class Feature(NamedTuple):
    key: str  # As LeRobot names it.
    path: Path  # In a row.
    spec: Spec
    storage: Literal["column", "image", "video"]

    @property
    def name(self) -> str:
        """As `fields=` takes it."""
        return nests.path_name(self.path[1:])

    @property
    def fix(self) -> str:
        """The end of an error's advice, if the user can do without this feature."""
        if self.path[0] != "observation":
            return ""
        return f", or leave out {self.name!r} with fields="


def wanted_features(info: Info, options: ReadOptions) -> list[Feature]:
    """The others are not looked at, so they may be of any kind."""
    keys = [key for key in info.features if key not in _BOOKKEEPING]
    places = _action_places(keys)
    if REWARD in keys:
        places[REWARD] = ("reward",)
    annotations = [key for key in keys if _is_annotation(info.features[key])]
    if annotations and options.fields is None:
        warnings.warn(
            f"{info.file}: {annotations} are lists of messages with no fixed shape, and are left "
            "out. Name the fields that you want with fields= to be rid of this warning.",
            stacklevel=2,
        )
    observed = _observation_places([key for key in keys if key not in {*places, *annotations}])
    names = {key: nests.path_name(path) for key, path in observed.items()}
    kept = set(options.keeps(names.values()))
    places |= {key: ("observation", *observed[key]) for key in observed if names[key] in kept}

    keys_by_name = collections.defaultdict(list)
    for key, path in places.items():
        keys_by_name[nests.path_name(path)].append(key)
    for name, rivals in keys_by_name.items():
        if len(rivals) > 1:
            raise ValueError(f"{info.file}: {rivals} would each be {name!r}. Rename one.")
    return [_feature(info, key, path) for key, path in places.items()]


def layout_of(features: list[Feature]) -> Layout:
    parts = nests.from_paths({feature.path: feature.spec for feature in features})
    step_type, number = Spec((), np.dtype(np.int32)), Spec((), np.dtype(np.float32))
    rows: dict[str, Any] = {
        "step_type": step_type,
        "observation": (),
        "action": (),
        "policy_info": (),
        "next_step_type": step_type,
        "reward": number,
        "discount": number,
    }
    return Layout(Trajectory(**(rows | parts)))


def _is_annotation(described: Any) -> bool:
    return isinstance(described, dict) and described.get("dtype") == "language"


def _action_places(keys: list[str]) -> dict[str, Path]:
    """The whole action, or else its parts."""
    for name in ("action", "actions"):
        if name in keys:
            return {name: ("action",)}
    for prefix in ("action.", "actions."):
        parts = {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        if parts:
            return {key: ("action", *_nested(name, parts.values())) for key, name in parts.items()}
    return {}


def _observation_places(keys: list[str]) -> dict[str, Path]:
    names = {key: key.removeprefix("observation.") for key in keys}
    for key, name in names.items():
        if name in keys:  # With a feature `state`, `observation.state` keeps its prefix.
            names[key] = key
    return {key: _nested(name, names.values()) for key, name in names.items()}


def _nested(name: str, names: Collection[str]) -> Path:
    """Splits at each dot, except below a name that holds values itself and so cannot be a dict."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        if ".".join(parts[:count]) in names:
            return (*parts[: count - 1], ".".join(parts[count - 1 :]))
    return tuple(parts)


def _feature(info: Info, key: str, path: Path) -> Feature:
    feature = Feature(key, path, Spec((), TEXT), "column")
    described = info.features[key]
    try:
        if not isinstance(described, dict):
            raise ValueError(f"expected its dtype and shape, found {described!r}. Correct it")
        dtype, shape = str(described.get("dtype")), _shape(described.get("shape"))
        if dtype in ("image", "video"):
            spec = Spec(_image_shape(shape, described), np.dtype(np.uint8))
            return feature._replace(spec=spec, storage="video" if dtype == "video" else "image")
        if shape == (1,):
            shape = ()
        if dtype == "string":
            return feature._replace(spec=Spec(shape, TEXT))
        if dtype not in _NUMBERS:
            raise ValueError(
                f"expected a dtype of numbers, 'string', 'image' or 'video', found {dtype!r}. "
                "Correct it"
            )
        if key == REWARD and not dtype.startswith("float"):
            dtype = "float64"
        return feature._replace(spec=Spec(shape, np.dtype(dtype)))
    except ValueError as error:
        raise ValueError(f"{info.file}, feature {key!r}: {error}{feature.fix}.") from None


def _shape(stored: Any) -> tuple[int, ...]:
    if not isinstance(stored, list) or not all(type(size) is int and size > 0 for size in stored):
        raise ValueError(f"expected a fixed shape, found {stored!r}. Correct it")
    return tuple(stored)


def _image_shape(shape: tuple[int, ...], described: dict[str, Any]) -> tuple[int, ...]:
    """As `[H, W, C]`. Many datasets misname the axes, so names only decide a doubtful case."""
    for details in (described.get("info"), described.get("video_info")):
        if isinstance(details, dict):
            if details.get("is_depth_map") or details.get("video.is_depth_map"):
                raise ValueError("depth maps cannot be read. Store it as an array")
    channels = (1, 3) if described["dtype"] == "video" else _CHANNELS
    if len(shape) != 3 or (shape[0] not in channels and shape[2] not in channels):
        raise ValueError(
            f"expected [height, width, channels] or [channels, height, width], with channels "
            f"among {list(channels)}, found {list(shape)}. Correct it"
        )
    names = described.get("names")
    is_named_first = isinstance(names, list) and names[:1] in (["channel"], ["channels"])
    if shape[0] in channels and (is_named_first or shape[2] not in channels):
        return shape[1], shape[2], shape[0]
    return shape
