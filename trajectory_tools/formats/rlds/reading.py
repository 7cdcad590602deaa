"""Opens an RLDS dataset, ours or another program's."""

import functools
from collections.abc import Callable, Hashable

import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import episode_export
from trajectory_tools.formats.episode_export import Notes
from trajectory_tools.formats.episodic import BatchedRecords, Episodes, EpisodicSeries, Numbered
from trajectory_tools.formats.format import OURS, ReadOptions, load_json
from trajectory_tools.formats.joined import joined
from trajectory_tools.formats.rlds import DatasetInfo, restoring, shards
from trajectory_tools.formats.rlds.decoding import Decoded, Decoder
from trajectory_tools.formats.rlds.features import FLAGS, STANDARD_FIELDS, Features, Steps
from trajectory_tools.formats.rlds.split import Split
from trajectory_tools.formats.rlds.steps import LastSteps, episode_ends, rows_of
from trajectory_tools.formats.series import OUTLINE, Series
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Array, Layout

Convert = Callable[[Steps, Array, Array], tuple[list[Array], Array]]
"""From steps, their episodes' ends and which of those share a record, to leaves and flags."""


def read(folder: str, options: ReadOptions) -> tuple[Hashable, Series]:
    file = paths.join(folder, "metadata.json")
    metadata = load_json(file) if filesystem.exists(file) else {}
    # The fields of an export are all compared with those that it had. `Files` selects later.
    told = ReadOptions() if OURS in metadata else options
    features = Features.of(paths.join(folder, "features.json"), told)
    info, agent, parts = DatasetInfo.of(folder), None, {}
    for name, is_chosen in shards.chosen(info, options.split).items():
        split = Split(folder, info, name, features, options.salvage)
        notes = episode_export.read_notes(metadata, len(is_chosen), file)
        agent = LONE_AGENT if notes is None else notes.agent
        is_wanted = is_chosen & split.is_sound
        if not is_wanted.any():
            raise ValueError(
                f"{folder}: no episode of the split {options.split or name!r} is sound"
            )
        parts[name] = _series(folder, split, is_wanted, features, notes, options)
    return agent, joined(parts)


def _series(
    folder: str,
    split: Split,
    is_wanted: Array,
    features: Features,
    notes: Notes | None,
    options: ReadOptions,
) -> Series:
    no_steps = {path: spec.zeros((0,)) for path, spec in features.specs.items()}
    layout = Layout.of(rows_of(nests.from_paths(no_steps), np.zeros(0, int), np.zeros(0, bool))[0])
    split.check_claimed_sizes(layout.row_bytes)

    def records_of(wanted: Layout, fields: list[Path], convert: Convert) -> BatchedRecords:
        decode = Decoder(features, fields, with_metadata=True)
        episodes = functools.partial(_episodes, convert=convert)
        return BatchedRecords(
            wanted, lambda group: split.decoded(group, is_wanted, decode, episodes)
        )

    streams, cut_streams = [split.groups], []
    exported = None if notes is None else _exported_layout(notes, layout, features)
    if notes is not None and exported is not None:
        layout, outline = exported, None
        places = episode_export.places(layout, STANDARD_FIELDS)
        restore = functools.partial(restoring.rows, layout, places)
        whole = records_of(layout, list(features.specs), restore)
        if [group for stream in notes.streams or () for group in stream] == split.groups:
            streams, cut_streams = notes.streams or [], notes.cut_streams
    else:
        last_steps = LastSteps(options.last_rows, split.survey.signs, folder)
        places = {field: _place_of(path) for field, path in enumerate(layout.paths)}
        whole, outline = (
            records_of(wanted, fields, functools.partial(_theirs, wanted, last_steps))
            for wanted, fields in (
                (layout, list(features.specs)),
                (layout.only(*OUTLINE), split.outline_fields),
            )
        )
    return EpisodicSeries(
        whole,
        rows=int(np.array(split.survey.steps)[is_wanted].sum()),
        streams=[[group for group in stream if is_wanted[group].any()] for stream in streams],
        origin=split.origin,
        outline_records=outline,
        known_text_bytes=int(split.survey.text_bytes * is_wanted.mean()),
        cut_streams=cut_streams,
        containers={
            field: split.containers[place]
            for field, place in places.items()
            if place in split.containers
        },
    )


def _place_of(path: Path) -> Path:
    """Where a field of another program's rows is among those of its steps."""
    return path[1:] if path[0] == "policy_info" else path


def _episodes(decoded: Decoded, convert: Convert) -> Numbered:
    ends = episode_ends(decoded.steps, decoded.counts)
    records = np.searchsorted(np.cumsum(decoded.counts), ends)
    leaves, flags = convert(decoded.steps, ends, np.bincount(records)[records] > 1)
    metadata = list(map(decoded.metadata.__getitem__, records.tolist()))
    if OURS in metadata[0]:
        metadata = list(map(restoring.metadata_of, metadata))
    return decoded.numbers.start + records, Episodes(leaves, flags, ends, metadata)


def _theirs(
    layout: Layout, last_steps: LastSteps, steps: Steps, ends: Array, _: Array
) -> tuple[list[Array], Array]:
    rows, flags = rows_of(steps, ends, last_steps.act(steps, ends))
    return [nests.value_at(rows, path) for path in layout.paths], flags


def _exported_layout(notes: Notes, described: Layout, features: Features) -> Layout | None:
    """The layout that an export had, or else the one that it has been edited to have.

    None if what we added to its steps has been taken out.
    """
    found = {path: str(spec) for path, spec in features.specs.items()}
    if found.pop((OURS, "flags"), None) is None:
        return None
    found = {place: spec for place, spec in found.items() if place[0] not in FLAGS}
    for layout in (notes.layout, described):
        places = episode_export.places(layout, STANDARD_FIELDS)
        if found == {place: str(layout.specs[field]) for field, place in places.items()}:
            return layout
    return None
