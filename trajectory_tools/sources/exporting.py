"""`export`: any source to a folder, in any format."""

import os
from collections.abc import Hashable

from trajectory_tools.disk import paths
from trajectory_tools.formats import episode_export
from trajectory_tools.formats import registry as formats
from trajectory_tools.formats.destination import Destination, reported
from trajectory_tools.formats.occupants import IfExists
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord.draft import SHARD_BYTES, Draft
from trajectory_tools.formats.tfrecord.shard_set import ShardSet
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.sources import sources
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.sources import Source
from trajectory_tools.store.store import Store

_NOTHING = "there is nothing to export: the source is empty. Collect first."


def export(
    source: Source,
    directory: str | os.PathLike[str],
    *,
    format: str = "tfrecord",
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    compression: str | None = None,
) -> None:
    """Writes a source as TFRecord shards with a folder for each agent, or as "rlds" or "minari".

    The result appears whole or not at all. A folder that holds a dataset is refused, unless
    `overwrite`, which removes that dataset's files and no others.
    """
    if format not in formats.FORMATS:
        raise ValueError(f"format must be one of {list(formats.FORMATS)}, found {format!r}")
    found, folder = sources.resolve(source), paths.resolve(directory)
    if not any(own.rows for own in _agents(found).values()):
        raise ValueError(_NOTHING)
    if_exists: IfExists = "replace" if overwrite else "refuse"
    if format != formats.TFRECORD:
        _to_episodes(
            found, paths.resolve_local(folder, f"an export to {format}"), format, if_exists
        )
        return
    shards = ShardSet(
        folder,
        if_exists=if_exists,
        is_export=True,
        shard_bytes=shard_bytes,
        compression=compression,
        metadata=found.metadata if isinstance(found, Files) else None,
    )

    def write(draft: Draft) -> None:
        for agent, own in sources.as_series(_latest(found, folder)).items():
            shards.declare(agent, own.layout)
            if not own.rows:
                draft.write_empty(agent)
            for lane, chain in enumerate(own.chains(whole_streams=True)):
                for block in chain:
                    block.marks["lane"] = lane
                    draft.write(agent, block)

    try:
        shards.open()
        if not shards.transact(write):
            raise ValueError(_NOTHING)
        shards.close()  # If Ctrl-C comes within this, the next one still frees the folder.
    finally:
        shards.close()


def _to_episodes(
    found: Files | dict[Hashable, Store], folder: str, format: str, if_exists: IfExists
) -> None:
    formats.module(format)  # A missing library shows before the folder is touched.
    destination = Destination(folder)
    try:
        with reported(folder):
            destination.open(format, len(_agents(found)) > 1, if_exists, alone=True)
            episode_export.write(_agents(_latest(found, folder)), destination, format)
        destination.close()
    finally:
        destination.close()


def _agents(found: Files | dict[Hashable, Store]) -> dict[Hashable, Series]:
    return {agent: own for agent, own in sources.as_series(found).items() if agent is not JOINT}


def _latest(found: Files | dict[Hashable, Store], folder: str) -> Files | dict[Hashable, Store]:
    """Files that replace themselves are opened again, now that no writer can add to them."""
    inside = f"{paths.canonical(folder)}/"
    if not isinstance(found, Files):
        return found
    if not any(f"{paths.canonical(path)}/".startswith(inside) for path in found.paths):
        return found
    if len(splits := formats.splits_of(folder)) > 1:
        raise FileExistsError(
            f"{folder} has the splits {splits}. Only one is read, so replacing the dataset with it "
            "would lose the others. Choose a new folder."
        )
    return found.reopened()
