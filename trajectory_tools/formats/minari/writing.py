"""Our own Minari datasets: writing them, and reading them back as they are now."""

import collections
import dataclasses
import functools
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.serialization import serialize_space

from trajectory_tools.disk import paths
from trajectory_tools.formats import episode_export, episodic
from trajectory_tools.formats.episode_export import Export
from trajectory_tools.formats.episodic import Episode, Episodes
from trajectory_tools.formats.format import OURS, Format, WriteRequest
from trajectory_tools.formats.minari import HDF5_FILE, attributes, episode_file, namespaces
from trajectory_tools.schema import nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import ACTS, label
from trajectory_tools.schema.specs import Array, Layout, Spec, as_array
from trajectory_tools.store import step_fields

_UNSUITED = 'Export it with format="rlds" or "tfrecord".'


def _key(key: Any) -> str:
    """HDF5 reads a slash as a subgroup."""
    return str(key).replace("%", "%25").replace("/", "%2F") if key not in ("", ".") else f"%{key}"


def _places(layout: Layout) -> dict[int, Path]:
    """Where each leaf is in an episode. Minari has no room for a last row's action and reward,
    nor for discounts, so the infos hold those columns whole."""
    places = {}
    for i, place in episode_export.places(layout, set()).items():
        part, place = layout.paths[i][0], tuple(map(_key, place))
        if part == "observation":
            places[i] = ("observations", *place[1:])
        else:
            extra = (OURS,) if part in ("action", "reward", "discount") else ()
            places[i] = ("infos", *extra, *place)
    return places


def _visible_places(layout: Layout) -> dict[int, Path]:
    """Where other programs see each leaf, and so where they edit it."""
    visible = {}
    for i, place in _places(layout).items():
        part = layout.paths[i][0]
        if part in ("action", "reward"):
            visible[i] = (f"{part}s", *place[3:])
        elif place[:2] != ("infos", OURS):
            visible[i] = place
    return visible


def _column(node: Any, path: Path) -> Array:
    for key in path:
        node = node[int(key)] if isinstance(node, tuple) else node[key]
    if isinstance(node, tuple):  # An array of strings.
        return np.stack([_column(child, ()) for child in node], axis=1)
    return as_array(node)


def stored_layout(exported: Layout, found: dict[str, Any]) -> Layout | None:
    """An export's layout with this episode's dtypes. None if fields were added, cut or reshaped."""
    visible, specs = _visible_places(exported), list(exported.specs)
    known = {("infos", OURS), *visible.values()}
    for key in ("observations", "actions", "infos"):
        for found_path, _ in nests.walk(found[key], (key,), lists_are_leaves=True):
            path = tuple(map(str, found_path))
            if not any(path[:length] in known for length in range(1, len(path) + 1)):
                return None
    for i, place in visible.items():
        try:
            column = _column(found, place)
        except (LookupError, TypeError, ValueError):
            return None
        if column.shape[1:] != specs[i].shape or column.dtype.hasobject != specs[i].is_text:
            return None
        specs[i] = dataclasses.replace(specs[i], dtype=np.result_type(specs[i].dtype, column.dtype))
    return Layout(exported.unflatten(specs))


def restorer(layout: Layout) -> Callable[[dict[str, Any]], Episode]:
    return functools.partial(_restore, layout, _places(layout), _visible_places(layout))


def _restore(
    layout: Layout, places: dict[int, Path], visible: dict[int, Path], found: dict[str, Any]
) -> Episode:
    """What Minari shows wins. Our infos add only what it has no room for, while they still fit."""
    count = len(found["rewards"]) + 1
    leaves = [spec.zeros((count,)) for spec in layout.specs]
    try:
        flags = _column(found, ("infos", OURS, "flags"))
        hidden = places.keys() - visible.keys()
        for i in hidden.union(layout.under("action"), layout.under("reward")):
            leaves[i][...] = _column(found, places[i]).reshape(leaves[i].shape)
    except (LookupError, TypeError, ValueError):  # The episode was added, cut or extended.
        episodic.assign(layout, leaves, "discount", np.arange(count), 1)
        flags = episodic.reframe(layout, leaves, ends_on_action=False)

    is_edited = False
    for i, place in visible.items():
        column, spec = _column(found, place), layout.specs[i]
        least = count if place[0] == "observations" else count - 1
        if not least <= len(column) <= count or column.shape[1:] != spec.shape:
            raise ValueError(
                f"field {path_name(place)!r} has the shape {column.shape} in {count - 1} steps, "
                f"and was exported as {spec}"
            )
        if place[0] in ("actions", "rewards"):
            before = leaves[i][: len(column)]
            is_edited |= not np.array_equal(before, column, equal_nan=spec.dtype.kind == "f")
        leaves[i][: len(column)] = column

    terminations = np.asarray(found["terminations"]).reshape(count - 1) != 0
    for step in np.flatnonzero(terminations != _terminations(layout, leaves)).tolist():
        episodic.assign(layout, leaves, "discount", step, int(not terminations[step]))
        is_edited = True
    if is_edited and flags[-1] & ACTS:  # The edit cannot have reached the action that Minari hides.
        flags = episodic.reframe(layout, leaves, ends_on_action=False)
    rows = np.count_nonzero(flags)  # A row without flags is padding.
    return Episode([leaf[:rows] for leaf in leaves], flags[:rows])


def _terminations(layout: Layout, leaves: list[Array]) -> Array:
    """To Minari, only an episode's last step can terminate."""
    terminations = step_fields.stops(layout, leaves)[:-1]
    terminations[:-1] = False
    return terminations


def _plain(nest: Any, leaf: Callable[[Any], Any], mapping: Any, sequence: Any) -> Any:
    """Rebuilds a nest from the two containers that spaces have."""
    entries = nests.children(nest)
    if entries is None:
        return leaf(nest)
    rebuilt = {_key(key): _plain(child, leaf, mapping, sequence) for key, child in entries.items()}
    return sequence(rebuilt.values()) if type(nest) is tuple else mapping(rebuilt)


def _values(leaf: Array) -> Any:
    """An array of strings is a tuple of its columns."""
    if leaf.dtype != object or leaf.ndim == 1:
        return leaf
    return tuple(map(_values, leaf.swapaxes(0, 1)))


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


def _text_space(export: Export) -> Any:
    """A space that contains every string. Refuses those that HDF5 or Minari would not return."""
    layout, longest, characters = export.layout, 1, {" "}
    chains = export.series.chains(whole_streams=True) if layout.text_fields else []
    for block in itertools.chain(*chains):
        for field in layout.text_fields:
            for text in set(block.leaves[field].flat):
                if not attributes.is_plain_text(text):
                    reason = f"Minari holds only UTF-8 without NUL, found {text[:40]!r}"
                    raise export.refuse(layout.paths[field], f"{reason}. {_UNSUITED}")
                longest = max(longest, len(text.decode()))
                characters.update(text.decode())
    return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))


def write(request: WriteRequest, format: Format) -> None:
    def write_one(export: Export) -> None:
        is_part = request.agent_count > 1
        _write(export, paths.join(request.folder, export.name) if is_part else request.folder)

    episode_export.write(request, format, write_one)
    if request.agent_count == 1:
        namespaces.register(request.folder)


def _write(export: Export, folder: str) -> None:
    """`folder` is where it will be, once it is whole."""
    spec, text = export.layout.spec, _text_space(export)
    if not isinstance(spec.reward, Spec):
        raise export.refuse(("reward",), f"Minari holds one array of rewards. {_UNSUITED}")
    for path, leaf_spec in zip(export.layout.paths, export.layout.specs):
        if path[0] in ("observation", "action") and (
            leaf_spec.dtype.kind == "c" or not leaf_spec.size
        ):
            raise export.refuse(path, f"no Gymnasium space holds {leaf_spec}. {_UNSUITED}")
    space = functools.partial(_space, text=text)
    described = {
        f"{name}_space": serialize_space(_plain(part, space, spaces.Dict, spaces.Tuple))
        for name, part in (("observation", spec.observation), ("action", spec.action))
    }
    data = os.path.join(export.directory, "data")
    os.makedirs(data)
    totals = {"total_episodes": 0, "total_steps": 0}
    with h5py.File(os.path.join(data, HDF5_FILE), "w", track_order=True) as file:
        for number, (members, metadata) in enumerate(_episodes(export)):
            episode_file.add_episode(file, number, members, attributes.of(metadata))
            totals["total_episodes"] += 1
            totals["total_steps"] += len(members["rewards"])
    # The Minari that runs on NumPy 1 has no way to record that images are not JPEG.
    notes = {
        "dataset_id": namespaces.dataset_id(folder),
        "minari_version": minari.__version__,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_size": round(os.path.getsize(os.path.join(data, HDF5_FILE)) / 1e6, 1),
        OURS: export.notes(),
    }
    with open(os.path.join(data, "metadata.json"), "w", encoding="utf-8") as file:
        json.dump(described | totals | notes, file)


def _episodes(export: Export) -> Iterator[tuple[dict[str, Any], Metadata]]:
    """Each one's arrays, and its metadata."""
    layout, places = export.layout, _places(export.layout)
    hidden: collections.Counter[str] = collections.Counter()

    def terminates_on_action(episode: Episode) -> bool:
        return bool(episode.flags[-1] & ACTS and step_fields.stops(layout, episode.leaves)[-1])

    def fit(episodes: Episodes) -> Array:
        terminates = (episodes.flags & ACTS != 0) & step_fields.stops(layout, episodes.leaves)
        fits: Array = (episodic.sizes_of(episodes.ends) > 1) | terminates[episodes.ends - 1]
        if left_out := int((~fits).sum()):
            hidden["rows are left out, as each is all that is known of its episode"] += left_out
        return fits

    for episode in (one for episodes, _ in export.batches(fit) for one in episodes.each()):
        leaves, flags, metadata = episode
        if terminates_on_action(episode):  # Nothing bootstraps from the repeated observation.
            leaves = [np.concatenate([leaf, leaf[-1:]]) for leaf in leaves]
            flags = np.append(flags, np.uint8(0))
        elif flags[-1] & ACTS:
            hidden["last actions have no next observation, so they are only in the infos"] += 1
        rows, terminations = layout.unflatten(leaves), _terminations(layout, leaves)
        truncations = np.zeros_like(terminations)
        truncations[-1] = not terminations[-1]
        infos = {place[1:]: leaves[i] for i, place in places.items() if place[0] == "infos"}
        members = {
            "observations": _plain(rows.observation, _values, dict, tuple),
            "actions": _plain(rows.action, lambda leaf: _values(leaf[:-1]), dict, tuple),
            "rewards": rows.reward[:-1],
            "terminations": terminations,
            "truncations": truncations,
            "infos": nests.from_paths(infos | {(OURS, "flags"): flags}),
        }
        yield members, metadata
    if told := "; ".join(f"{count:,} {what}" for what, count in sorted(hidden.items())):
        message = f'in the Minari export, {told}. format="rlds" holds every row as a step.'
        warnings.warn(label(export.agent) + message, stacklevel=2)
