"""Opens a Minari dataset, ours or another program's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.formats import agreement, episode_export, episodic
from trajectory_tools.formats.agreement import Faults
from trajectory_tools.formats.episodic import Episode, EpisodicSeries, Records
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.minari import attributes, data_folder, writing
from trajectory_tools.formats.minari.dataset import ERRORS, Dataset, Outline
from trajectory_tools.formats.minari.storage import StoredEpisode
from trajectory_tools.formats.series import OUTLINE, Series
from trajectory_tools.schema import episode_ids, nests, spaces
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.schema.trajectories import Trajectory

Outlines = dict[int, Outline]
"""Of the episodes that are read, by number."""

_GROUPS = 64
_STORED_AS = {
    "observation": "observations",
    "action": "actions",
    "policy_info": "infos",
    "reward": "rewards",
}


def read(folder: str, options: ReadOptions) -> tuple[Hashable, Series]:
    """`last_rows` has nothing to decide: every Minari episode has its final observation."""
    if paths.is_url(folder):
        raise ValueError(f"Minari reads local folders only, found {folder}. Copy it first.")
    if options.split is not None:
        raise ValueError(f"{folder} is a Minari dataset, which has no splits. Leave out split=.")
    dataset = Dataset(data_folder(folder))
    notes = episode_export.read_notes(dataset.metadata, dataset.count, dataset.file)
    try:
        exported = _select(dataset, notes.layout if notes else None, options.fields)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    outlines = _outlines(dataset, options.salvage)
    _forget_absent_fields(dataset, next(iter(outlines.values())))

    rows, origin = sum(one.steps + 1 for one in outlines.values()), _digest(dataset)
    stop = max(outlines) + 1
    size = -(-stop // _GROUPS)
    streams = [[range(start, min(start + size, stop)) for start in range(0, stop, size)]]
    if notes and exported and (layout := _edited_layout(dataset, outlines, exported)):
        restore = writing.restorer(layout)
        records = _records(dataset, outlines, layout, lambda one: restore(dataset.found(one)))
        rows -= sum(one.is_padded for one in outlines.values())
        return notes.agent, EpisodicSeries(
            records, rows, notes.streams or streams, origin, cut_streams=notes.cut_streams
        )
    layout = _layout(dataset, outlines)
    records, outline_records = (
        _records(dataset, outlines, wanted, functools.partial(_episode, dataset, wanted))
        for wanted in (layout, layout.only(*OUTLINE))
    )
    agent = LONE_AGENT if notes is None else notes.agent
    return agent, EpisodicSeries(records, rows, streams, origin, outline_records)


def _select(
    dataset: Dataset, exported: Layout | None, fields: Sequence[str] | None
) -> Layout | None:
    """Narrows the dataset to these fields, and returns the layout of an export, narrowed too."""
    if fields is None:
        return exported
    if exported is None:
        dataset.keep("observations", fields)
        return None
    if any("%" in name for name in dataset.names("observations")):  # Its keys were escaped.
        return exported
    dataset.keep("observations", fields)
    rows = exported.spec
    return Layout(rows._replace(observation=nests.select(rows.observation, fields)))


def _outlines(dataset: Dataset, salvage: bool) -> Outlines:
    storage, faults, outlines = dataset.storage, Faults(salvage), {}
    numbers = [number for number in storage.numbers() if number < dataset.count]
    with storage.opened() as episode_at:
        for number in numbers:
            try:
                episode = episode_at(number)
                outline = dataset.outline(episode)
                if salvage:  # Only reading shows whether its values are sound.
                    _read_whole(dataset, episode, outline)
                outlines[number] = outline
            except ERRORS as error:
                faults.add(f"{storage.path}, episode {number}", error, "episode")
    if len(numbers) < dataset.count:
        first = next((i for i, number in enumerate(numbers) if i != number), len(numbers))
        fault = f"it lacks episode {first} of the {dataset.count:,} in metadata.json"
        faults.add(storage.path, fault, "episode", dataset.count - len(numbers))
    specs = {number: outline.specs for number, outline in outlines.items()}
    for number, difference in agreement.misfits(specs).items():
        faults.add(f"{storage.path}, episode {number}", difference, "episode")
        del outlines[number]
    if not outlines:
        raise faults.nothing_left(storage.path)
    faults.warn()
    return outlines


def _read_whole(dataset: Dataset, episode: StoredEpisode, outline: Outline) -> None:
    infos = [path for path, spec in outline.infos.items() if spec is not None]
    for path in [*outline.specs, *infos, ("terminations",)]:
        dataset.values(episode, path)
    attributes.read(episode.attributes())


def _forget_absent_fields(dataset: Dataset, outline: Outline) -> None:
    """Those that an edit has removed from every episode, and left in the space."""
    for part in ("observations", "actions"):
        present = [path_name(path[1:]) for path in outline.specs if path[0] == part]
        if len(present) < len(dataset.names(part)):
            dataset.keep(part, present)


def _digest(dataset: Dataset) -> int:
    """Of its name and its first actions, even if their episode is left out."""

    def first_actions(episode: StoredEpisode) -> list[object]:
        leaves = nests.walk(dataset.spaces["actions"], ("actions",))
        return [dataset.values(episode, path).ravel()[:64].tolist() for path, _ in leaves]

    values: list[object] = []
    with contextlib.suppress(ValueError):
        (values,) = dataset.each([0], first_actions)
    return episode_ids.digest(dataset.metadata.get("dataset_id"), values)


def _records(
    dataset: Dataset,
    outlines: Outlines,
    layout: Layout,
    convert: Callable[[StoredEpisode], Episode],
) -> Records:
    def with_metadata(episode: StoredEpisode) -> Episode:
        return convert(episode)._replace(metadata=attributes.read(episode.attributes()))

    def read_group(group: range) -> Iterator[list[Episode]]:
        episodes = dataset.each((number for number in group if number in outlines), with_metadata)
        for number in group:
            yield [next(episodes)] if number in outlines else []

    return Records(layout, read_group)


def _edited_layout(dataset: Dataset, outlines: Outlines, exported: Layout) -> Layout | None:
    """An export's layout with its dtypes as they now are. None if its fields have changed."""
    samples: dict[Hashable, int] = {}  # Episodes that between them show every field and dtype.
    for number, outline in outlines.items():
        if None in outline.infos.values():
            return None
        fields = [*outline.specs.items(), *outline.infos.items()]
        samples.setdefault(tuple((path, str(spec)) for path, spec in fields), number)
    specs = list(exported.specs)
    for found in dataset.each(samples.values(), dataset.found):
        if (layout := writing.stored_layout(exported, found)) is None:
            return None
        for i, spec in enumerate(layout.specs):
            specs[i] = dataclasses.replace(spec, dtype=np.result_type(specs[i].dtype, spec.dtype))
    return Layout(exported.unflatten(specs))


def _layout(dataset: Dataset, outlines: Outlines) -> Layout:
    """The data's own shapes and dtypes, with the bounds of its spaces."""

    def values(number: int, path: Path) -> Array:
        (found,) = dataset.each([number], lambda episode: dataset.values(episode, path))
        return found

    where = dataset.storage.path
    specs = agreement.required(where, {n: one.specs for n, one in outlines.items()}, values)
    infos = agreement.optional(where, {n: one.infos for n, one in outlines.items()}, values)

    def bounded(path: Path, space: object) -> Spec:
        spec = specs[path]
        if spec.is_text:
            return spec
        declared = spaces.spec_of(space, path_name(path))
        dtype = np.result_type(spec.dtype, declared.dtype)  # Data is often wider than its space.
        if declared.minimum is None or spec.shape != declared.shape:
            return Spec(spec.shape, dtype)
        return spaces.bounded(spec.shape, dtype, declared.minimum, declared.maximum)

    parts = nests.map_with_paths(bounded, dataset.spaces) | nests.from_paths(infos)
    parts["rewards"] = specs["rewards",]
    step_type = Spec((), np.dtype(np.int32))
    rows: dict[str, Any] = {name: parts.get(stored, ()) for name, stored in _STORED_AS.items()}
    rows |= {"step_type": step_type, "next_step_type": step_type}
    rows["discount"] = Spec((), np.dtype(np.float32))
    return Layout(Trajectory(**rows))


def _episode(dataset: Dataset, layout: Layout, episode: StoredEpisode) -> Episode:
    goes_on = np.append(episode.read(("terminations",)) == 0, True)
    step_type, next_step_type, flags = episodic.frame(len(goes_on), ends_on_action=False)
    made = {"step_type": step_type, "next_step_type": next_step_type, "discount": goes_on}
    leaves = []
    for (part, *keys), spec in zip(layout.paths, layout.specs):
        values = made[part] if part in made else dataset.values(episode, (_STORED_AS[part], *keys))
        if values.shape[1:] != spec.shape or len(flags) - len(values) not in (0, 1):
            raise ValueError(f"field {path_name((part, *keys))!r} has changed since it was opened")
        leaves.append(spec.zeros((len(flags),)))  # Zeros stay where the boundary row is not stored.
        leaves[-1][: len(values)] = values
    return Episode(leaves, flags)
