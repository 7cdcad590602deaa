"""Minari datasets, through Minari's own storage classes."""

import collections
import functools
import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from PIL import UnidentifiedImageError

from trajectory_tools.compat import Trajectory
from trajectory_tools.files import episodes
from trajectory_tools.files.conventions import LastRows
from trajectory_tools.files.episodes import OURS, Episode, Episodic, nested, pick
from trajectory_tools.files.series import Series
from trajectory_tools.rows import ACTS, LONE_AGENT, label
from trajectory_tools.specs import Array, Layout, Path, Spec, as_array, path_name

_CHAINS = 64
_UNSUITED = 'Export it with format="rlds" or "tfrecord".'


def read(folder: str, split: str | None, last_rows: LastRows | None) -> dict[Hashable, Series]:
    """`last_rows` has nothing to decide: every Minari episode has its final observation."""
    if "://" in folder:
        raise ValueError(f"Minari reads local folders only, found {folder}. Copy it first.")
    if split is not None:
        raise ValueError(f"{folder} is a Minari dataset, which has no splits. Leave out split=.")
    data = os.path.join(folder, "data")
    file = os.path.join(data, "metadata.json")
    try:
        metadata = MinariStorage.read_raw_metadata(data)
        for key in ("observation_space", "action_space"):
            if key not in metadata:  # Minari would run the environment's code to find it.
                raise ValueError(f"it has no {key}. Add it, from Minari's serialize_space")
        storage = MinariStorage.read(data)
        count, steps = int(metadata["total_episodes"]), int(metadata["total_steps"])
        if not count:
            raise ValueError("it has no episode")
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is not usable: {error}") from None

    def each(group: range, convert: Callable[[dict[str, Any]], Any]) -> Iterator[Any]:
        number = group.start
        try:
            for found in storage.get_episodes(group):
                yield convert(found)
                number += 1
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"{data}, episode {number}: {error}") from error

    if notes := episodes.read_notes(metadata, count, file):
        layout, places = notes.layout, _places(notes.layout)

        def ours(group: range) -> Iterator[Episode]:
            return each(group, lambda found: _restore(layout, places, found))

        return {notes.agent: Episodic(layout, notes.rows, notes.streams, ours)}

    try:
        (layout,) = each(range(1), lambda found: _layout(storage, found))
    except ValueError as error:
        if "jpeg_encoding" in metadata or not isinstance(error.__cause__, UnidentifiedImageError):
            raise
        # Early versions stored images raw, and did not say so.
        both = storage.observation_space, storage.action_space
        storage = type(storage)(storage.data_path, *both, jpeg_encoding=False)
        (layout,) = each(range(1), lambda found: _layout(storage, found))

    def theirs(group: range) -> Iterator[Episode]:
        return each(group, lambda found: _episode(layout, found))

    size = -(-count // _CHAINS)
    groups = [range(start, min(start + size, count)) for start in range(0, count, size)]
    return {LONE_AGENT: Episodic(layout, steps + count, [groups], theirs)}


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
    observation, action, info, reward, stops = (
        _columns(found[key] if found[key] is not None else {}, (key,), count)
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


def _key(key: Any) -> str:
    """HDF5 reads a slash as a subgroup."""
    return str(key).replace("%", "%25").replace("/", "%2F") if key not in ("", ".") else f"%{key}"


def _places(layout: Layout) -> dict[int, Path]:
    """Where each leaf is in an episode. Minari has no room for a last row's action and reward,
    nor for discounts, so the infos hold those columns whole."""
    places = {}
    for i, place in episodes.places(layout, set()).items():
        part, place = layout.paths[i][0], tuple(map(_key, place))
        if part == "observation":
            places[i] = ("observations", *place[1:])
        else:
            extra = (OURS,) if part in ("action", "reward", "discount") else ()
            places[i] = ("infos", *extra, *place)
    return places


def _restore(layout: Layout, places: dict[int, Path], found: dict[str, Any]) -> Episode:
    def column(node: Any, path: Path) -> Array:
        for key in path:
            node = node[int(key)] if isinstance(node, tuple) else node[key]
        if isinstance(node, tuple):  # An array of strings.
            return np.stack([column(child, ()) for child in node], axis=1)
        return as_array(node)

    flags = pick(found, ("infos", OURS, "flags"))
    count = np.count_nonzero(flags)  # A row without flags is padding.
    leaves = {i: column(found, place)[:count] for i, place in places.items()}
    return episodes.restored(layout, leaves, flags[:count])


def _plain(nest: Any, leaf: Callable[[Any], Any], mapping: Any, sequence: Any) -> Any:
    """Rebuilds a nest from the two containers that spaces have."""
    if isinstance(nest, dict) or hasattr(nest, "_fields"):
        items = (nest if isinstance(nest, dict) else nest._asdict()).items()
        return mapping({_key(k): _plain(child, leaf, mapping, sequence) for k, child in items})
    if isinstance(nest, tuple):
        return sequence([_plain(child, leaf, mapping, sequence) for child in nest])
    return leaf(nest)


def _values(leaf: Array) -> Any:
    if leaf.dtype != object:
        return leaf
    return tuple(map(_values, leaf.swapaxes(0, 1))) if leaf.ndim > 1 else [t.decode() for t in leaf]


def _space(spec: Spec, text: Any) -> Any:
    if spec.is_text and spec.shape:
        return spaces.Tuple([_space(Spec(spec.shape[1:], spec.dtype), text)] * spec.shape[0])
    if spec.is_text:
        return text
    if spec.dtype.kind == "b":
        return spaces.Box(0, 1, spec.shape, spec.dtype.type)
    low, high = spec.minimum, spec.maximum
    if low is None:
        whole = np.iinfo(spec.dtype) if spec.dtype.kind in "iu" else None
        low, high = (whole.min, whole.max) if whole else (-np.inf, np.inf)
    elif spec.dtype.kind in "iu" and not spec.shape and int(high) - int(low) < 2**31:
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low))
    low, high = (np.full(spec.shape, limit, spec.dtype) for limit in (low, high))
    return spaces.Box(low, high, spec.shape, spec.dtype.type)


def _text_space(export: episodes.Export) -> Any:
    """A space that contains every string. Refuses those that HDF5 or Minari would not return."""
    layout, longest, characters = export.layout, 1, {" "}
    texts = [i for i, spec in enumerate(layout.specs) if spec.is_text]
    for chain in export.series.chains(whole_streams=True) if texts else ():
        for block, i in ((block, i) for block in chain for i in texts):
            for text in set(block.leaves[i].flat):
                decoded = text.decode(errors="replace")
                if b"\0" in text or decoded.encode() != text:
                    reason = f"Minari holds only UTF-8 without NUL, found {text[:40]!r}"
                    raise export.refuse(layout.paths[i], f"{reason}. {_UNSUITED}")
                longest = max(longest, len(decoded))
                characters.update(decoded)
    return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))


def write(series: Mapping[Hashable, Series], directory: str) -> None:
    for export in episodes.exports(series, directory):
        spec, text = export.layout.spec, _text_space(export)
        if not isinstance(spec.reward, Spec):
            raise export.refuse(("reward",), f"Minari holds one array of rewards. {_UNSUITED}")
        for path, own in zip(export.layout.paths, export.layout.specs):
            if path[0] in ("observation", "action") and (own.dtype.kind == "c" or not own.size):
                raise export.refuse(path, f"no Gymnasium space holds {own}. {_UNSUITED}")
        space = functools.partial(_space, text=text)
        parts = spec.observation, spec.action
        both = [_plain(part, space, spaces.Dict, spaces.Tuple) for part in parts]
        data = os.path.join(export.directory, "data")
        storage = MinariStorage.new(data, *both, data_format="hdf5", jpeg_encoding=False)
        storage.update_episodes(_buffers(export))
        name = re.sub(r"[^-\w]", "_", os.path.basename(export.directory))
        name = name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
        notes = {"dataset_id": name, "minari_version": minari.__version__, OURS: export.notes()}
        storage.update_metadata(notes)


def _buffers(export: episodes.Export) -> Iterator[Any]:
    layout, places = export.layout, _places(export.layout)
    hidden: collections.Counter[str] = collections.Counter()

    def terminates_on_action(episode: Episode) -> bool:
        return bool(episode.flags[-1] & ACTS and episodes.stops(layout, episode.leaves)[-1])

    def fits(episode: Episode) -> bool:
        empty = len(episode.flags) == 1 and not terminates_on_action(episode)
        hidden["rows are left out, as each is all that is known of its episode"] += empty
        return not empty

    for episode, _ in export.episodes(fits):
        leaves, flags = episode
        if terminates_on_action(episode):  # Nothing bootstraps from the repeated observation.
            leaves = [np.concatenate([leaf, leaf[-1:]]) for leaf in leaves]
            flags = np.append(flags, np.uint8(0))
        elif flags[-1] & ACTS:
            hidden["last actions have no next observation, so they are only in the infos"] += 1
        rows, terminations = layout.unflatten(leaves), episodes.stops(layout, leaves)[:-1]
        truncations = np.zeros_like(terminations)
        truncations[-1] = not terminations[-1]
        terminations[:-1] = False
        infos = {place[1:]: leaves[i] for i, place in places.items() if place[0] == "infos"}
        yield EpisodeBuffer(
            observations=_plain(rows.observation, _values, dict, tuple),
            actions=_plain(rows.action, lambda leaf: _values(leaf[:-1]), dict, tuple),
            rewards=rows.reward[:-1],
            terminations=terminations,
            truncations=truncations,
            infos=nested(infos | {(OURS, "flags"): flags}),
        )
    if told := "; ".join(f"{count:,} {what}" for what, count in hidden.items() if count):
        message = f'in the Minari export, {told}. format="rlds" holds every row as a step.'
        warnings.warn(label(export.agent) + message, stacklevel=2)
