"""D4RL's layout: arrays at the top of the file, with episode after episode."""

import warnings
from typing import Any

import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.formats import entries
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.hdf5 import arrays, attributes, tables
from trajectory_tools.formats.hdf5.arrays import Source
from trajectory_tools.formats.hdf5.tables import Survey, Table
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.nests import path_name

_NOT_INFOS = {"observations", "next_observations", "actions", "rewards", "terminals", "timeouts"}


def is_layout(names: list[str]) -> bool:
    return {"observations", "actions"} <= set(names) and bool({"terminals", "timeouts"} & {*names})


def survey(source: Source, file: Any, options: ReadOptions) -> Survey:
    found = {
        (name, *path): stored
        for name in arrays.names_in(file.id)
        for path, stored in source.arrays(file, name).items()
    }
    actions, observations = tables.below(found, "actions"), tables.below(found, "observations")
    count = tables.count_of(actions)
    if not count or not observations:
        raise ValueError("it has no steps")
    kept = options.keeps(map(path_name, observations))
    observations = {path: one for path, one in observations.items() if path_name(path) in kept}
    fields = tables.fields_of(observations, actions, tables.single(found, "rewards"), count)
    following = tables.below(found, "next_observations")
    following = tables.following_of(observations, following, count, options)

    terminals = tables.flags_of(file, tables.single(found, "terminals"), count)
    is_last = terminals | tables.flags_of(file, tables.single(found, "timeouts"), count)
    breaks = tables.jumps(file, fields, following, count) & ~is_last
    ends = entries.ends_of(is_last | breaks)
    if not following and ("timeouts",) not in found:
        warnings.warn(
            f"{source.path} has no timeouts, and no next observations are read, so only terminals "
            "end its episodes. If it had a time limit, pass its arrays to tt.from_arrays with "
            "episode_ends.",
            stacklevel=2,
        )

    infos, metadata = {}, {}
    other_names = {path[0] for path in found} - _NOT_INFOS
    for path, stored in found.items():
        if path[0] == "metadata":
            if not stored.shape and not stored.fault:
                metadata[path_name(path[1:] or path)] = arrays.read(file, stored)
        elif path[0] == "infos" and len(path) > 1 and path[1] not in other_names:
            infos["policy_info", *path[1:]] = stored
        elif path[0] not in _NOT_INFOS:
            infos["policy_info", *path] = stored

    first_actions = arrays.read(file, next(iter(actions.values())), slice(0, min(count, 64)))
    origin = episode_ids.digest(paths.name(source.path), first_actions.ravel()[:64].tolist())
    ids = episode_ids.first_id(origin) - np.arange(len(ends))
    table = Table(fields, following, infos, terminals, ends, ids, np.flatnonzero(breaks), {})
    if options.salvage:
        tables.verify(file, table)
    return Survey(source, [table], origin, attributes.as_json(attributes.of(file) | metadata))
