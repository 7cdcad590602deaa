"""robomimic's layout, which LIBERO and MimicGen share: a group `data/demo_N` for each episode.

`dones` does not divide episodes. It is 1 wherever the task is solved, or on the last step, or both,
and robomimic's learners do not bootstrap from such a step. So it sets the discount and no more.
"""

import contextlib
import json
import math
import re
import warnings
from typing import Any

import natsort
import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.formats import agreement, entries
from trajectory_tools.formats.agreement import Faults
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.hdf5 import arrays, attributes, tables
from trajectory_tools.formats.hdf5.arrays import Source
from trajectory_tools.formats.hdf5.tables import Arrays, Survey, Table
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.nests import path_name
from trajectory_tools.schema.specs import TEXT, Array, Spec, as_array
from trajectory_tools.store import encoded

_DEMO = re.compile(r"demo_(\d{1,9})")
_NOT_INFOS = ("obs", "next_obs", "actions", "rewards", "dones")
_NOT_METADATA = ("num_samples", "model_file")  # The second is the simulator's whole scene.


def is_layout(file: Any) -> bool:
    data = arrays.group_at(file, "data")
    return data is not None and any(map(_DEMO.fullmatch, arrays.names_in(data.id)))


def survey(source: Source, file: Any, options: ReadOptions, faults: Faults) -> Survey:
    numbers = _numbers(file)
    of_file = attributes.as_json(attributes.of(arrays.group_at(file, "data")))
    origin = episode_ids.digest(paths.name(source.path), sorted(of_file.items()))
    names = list(numbers)
    if options.split is not None:
        names = _in_split(source, file, options.split, names)

    demos: dict[str, Arrays] = {}
    for name in names:
        try:
            demos[name] = source.arrays(file, f"data/{name}")
        except arrays.ERRORS as error:
            faults.add(f"{source.path}, {name}", error, "demo")
    kept = _kept_fields(source, demos, options)

    found: dict[str, Table] = {}
    task = _task(of_file)
    for name, demo in demos.items():
        try:
            if table := _table(file, demo, kept, options, origin, numbers[name]):
                of_demo = attributes.of(arrays.group_at(file, f"data/{name}"), _NOT_METADATA)
                table.metadata = {"demo": as_array(name), **task, **table.metadata, **of_demo}
                found[name] = table
        except arrays.ERRORS as error:
            faults.add(f"{source.path}, {name}", error, "demo")

    specs = {name: table.specs(options) for name, table in found.items()}
    for name in specs:
        if ("dones",) in demos[name]:
            specs[name]["dones",] = Spec((), np.dtype(bool))
    for name, difference in agreement.misfits(specs).items():
        faults.add(f"{source.path}, {name}", difference, "demo")
        del found[name]
    return Survey(source, list(found.values()), origin, of_file)


def _numbers(file: Any) -> dict[str, int]:
    """The demos in natural order, with the numbers in their names if those tell them apart."""
    names = [
        name
        for name in natsort.natsorted(arrays.names_in(arrays.group_at(file, "data").id))
        if _DEMO.fullmatch(name) or arrays.follow(file, file.id, f"data/{name}/actions")
    ]
    numbers = {name: int(match[1]) for name in names if (match := _DEMO.fullmatch(name))}
    if len(set(numbers.values())) == len(names):
        return numbers
    return {name: number for number, name in enumerate(names)}


def _in_split(source: Source, file: Any, split: str, names: list[str]) -> list[str]:
    masks = {path_name(path): one for path, one in source.arrays(file, "mask").items() if path}
    if split not in masks:
        fix = f"Pass split=, one of {list(masks)}" if masks else "It has none, so leave out split="
        raise ValueError(f"{source.path} has no split {split!r}. {fix}.")
    mask = masks[split]
    try:
        if mask.checked().shape[0] and mask.dtype != TEXT:
            raise ValueError(f"{mask.name}: expected the names of demos, found {mask.spec}")
        listed = {name.decode() for name in arrays.read(file, mask).ravel()}
    except ValueError as error:
        raise ValueError(f"{source.path}: {error}") from None
    if absent := listed.difference(names):
        warnings.warn(
            f"{source.path} lacks {len(absent):,} of the {len(listed):,} demos that {mask.name} "
            f"names, such as {natsort.natsorted(absent)[0]}",
            stacklevel=2,
        )
    return [name for name in names if name in listed]


def _kept_fields(source: Source, demos: dict[str, Arrays], options: ReadOptions) -> set[str]:
    observed = {path_name(path[1:]) for one in demos.values() for path in one if "obs" in path[:1]}
    if not observed and any(("states",) in demo for demo in demos.values()):
        raise ValueError(
            f"{source.path} has the simulator's states, but no obs. Extract them with robomimic's "
            "dataset_states_to_obs.py."
        )
    try:
        return set(options.keeps(sorted(observed))) if observed else set()
    except ValueError as error:
        raise ValueError(f"{source.path}: {error}") from None


def _table(
    file: Any, demo: Arrays, kept: set[str], options: ReadOptions, origin: int, number: int
) -> Table | None:
    """None for a demo of no steps."""
    if () in demo:
        raise ValueError(f"it {demo[()].fault or 'is an array, and not a group'}")
    actions, observations = tables.below(demo, "actions"), tables.below(demo, "obs")
    count = tables.count_of(actions)
    if not count and all(stored.shape[:1] == (0,) for stored in observations.values()):
        return None
    observations = {path: one for path, one in observations.items() if path_name(path) in kept}
    if not observations:
        raise ValueError(f"it lacks obs/{min(kept, default='')}")
    fields = tables.fields_of(observations, actions, tables.single(demo, "rewards"), count)
    following = tables.following_of(observations, tables.below(demo, "next_obs"), count, options)
    terminals = tables.flags_of(file, tables.single(demo, "dones"), count)

    # The layout says that a demo is one episode, so checking that is not worth reading its images.
    small = {path: one for path, one in following.items() if not encoded.is_large(one.spec)}
    breaks = tables.jumps(file, fields, small, count)
    ends = entries.ends_of(breaks)
    origins = [origin, *(episode_ids.digest(origin, part) for part in range(1, len(ends)))]
    ids = np.array([episode_ids.first_id(one, number) for one in origins])

    infos, metadata = {}, {}
    for path, stored in demo.items():
        if path[0] in _NOT_INFOS:
            continue
        is_small = math.prod(stored.shape) * stored.dtype.itemsize <= attributes.MOST_BYTES
        if stored.fits(count) or stored.fault or stored.is_ragged or not is_small:
            infos["policy_info", *path] = stored
        else:
            metadata[path_name(path)] = arrays.read(file, stored)
    table = Table(fields, following, infos, terminals, ends, ids, np.flatnonzero(breaks), metadata)
    if options.salvage:
        tables.verify(file, table)
    return table


def _task(of_file: dict[str, Any]) -> dict[str, Array]:
    """LIBERO has a file for each task, and says in JSON what that is."""
    with contextlib.suppress(LookupError, RecursionError, TypeError, ValueError):
        instruction = json.loads(of_file["problem_info"])["language_instruction"]
        return {"language_instruction": as_array("".join(instruction))}
    return {}
