"""Sorts the shards that a search has found by agent."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any

import natsort

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats.format import Contents, ReadOptions
from trajectory_tools.formats.search import Search
from trajectory_tools.formats.tfrecord import runs, shards, sidecar
from trajectory_tools.formats.tfrecord.reading import ShardSeries
from trajectory_tools.formats.tfrecord.runs import Run
from trajectory_tools.schema.rows import JOINT, LONE_AGENT


def read(files: list[str], options: ReadOptions, search: Search) -> Contents:
    if options.split is not None:
        raise ValueError(
            f"{files[0]} is a TFRecord shard, and those have no splits. Leave out split=, and "
            "divide the episodes with datasets.split."
        )
    strangers = search.strangers(files)
    if strangers:
        warnings.warn(
            f"{min(strangers)} (one of {len(strangers):,}) is not in its run's manifest, and "
            "so is no part of the run. To read it, name it without the run's own shards.",
            stacklevel=5,
        )
    metadata: dict[str, Any] = {}
    by_agent: dict[Hashable, list[shards.Shard]] = {}
    predecessors = functools.cache(_predecessors)
    visit = functools.cache(lambda run: _visit(run, options.salvage, metadata))
    for path in files:
        if path in strangers:
            continue
        run, relative = search.place(path) or (None, "")
        entry, is_rolling, agents_by_folder = None, False, {}
        if run is not None and (relative in run.entries or runs.writer_of(relative) is not None):
            agents_by_folder = visit(run)
            entry, is_rolling = run.entries.get(relative), run.is_rolling(relative)
        try:
            shard = shards.examine(path, entry, options.salvage)
        except FileNotFoundError:
            if filesystem.exists(path):
                raise
            if is_rolling or options.salvage:
                continue
            raise FileNotFoundError(
                f"{path} is in the manifest but missing. salvage=True reads the rest."
            ) from None
        shard.may_vanish = is_rolling
        folder = paths.parent(path)
        if entry is not None:
            agent = entry.agent
        elif not shard.sidecar.ours:
            agent, shard.predecessor = LONE_AGENT, predecessors(folder).get(path, "")
        elif ".steps" in paths.name(path):
            agent = JOINT
        else:
            agent = agents_by_folder.get(paths.name(folder), paths.name(folder))
        by_agent.setdefault(agent, []).append(shard)
    agents = sorted(by_agent, key=lambda agent: runs.stream_number(by_agent[agent][0].path))
    series = {agent: ShardSeries(by_agent[agent], options.last_rows) for agent in agents}
    return Contents(dict(series), metadata)


def _visit(run: Run, salvage: bool, metadata: dict[str, Any]) -> dict[str, Hashable]:
    """Adds a run's metadata, and returns its agents by the names of their folders."""
    if not salvage:
        run.refuse_damage("Copy it again, or pass salvage=True to read the shards without it.")
    for damage in run.damage.values():
        warnings.warn(f"reading the shards without a manifest: {damage}", stacklevel=2)
    for manifest in run.manifests.values():
        metadata |= manifest.metadata
    agents = {entry.agent for entry in run.entries.values()}
    return {names.folder(agent): agent for agent in agents}


def _predecessors(folder: str) -> dict[str, str]:
    """For each shard in a folder, the one before it."""
    listing = set(filesystem.names(folder))
    found = natsort.natsorted(
        paths.join(folder, name)
        for name in listing
        if {name + sidecar.SUFFIX, name.removesuffix(".gz") + sidecar.SUFFIX} & listing
    )
    return dict(zip(found[1:], found))
