"""`export`: any source to a folder, in any format."""

import os
from collections.abc import Hashable, Mapping
from typing import Literal

from trajectory_tools.disk import paths
from trajectory_tools.formats import registry
from trajectory_tools.formats.format import NOTHING_TO_EXPORT, WriteRequest
from trajectory_tools.formats.series import Series
from trajectory_tools.formats.tfrecord.draft import SHARD_BYTES
from trajectory_tools.sources.files import Files
from trajectory_tools.sources.source import Part, Source


def export(
    source: Source,
    directory: str | os.PathLike[str],
    *,
    format: Literal["tfrecord", "rlds", "minari"] | str = "tfrecord",
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    compression: str | None = None,
) -> None:
    """Writes a source as TFRecord shards with a folder for each agent, or as "rlds" or "minari".

    The result appears whole or not at all. A folder that holds a dataset is refused, unless
    `overwrite`, which removes that dataset's files and no others.
    """
    if format not in registry.FORMATS:
        raise ValueError(f"format must be one of {list(registry.FORMATS)}, found {format!r}")
    part, folder = Part.all_of(source), paths.resolve(directory)
    if not any(series.rows for series in part.agents_series().values()):
        raise ValueError(NOTHING_TO_EXPORT)
    request = WriteRequest(
        folder=folder,
        agent_count=len(part.agents),
        series=lambda: _latest(part, folder),
        if_exists="replace" if overwrite else "refuse",
        shard_bytes=shard_bytes,
        compression=compression,
        metadata=part.whole.metadata if isinstance(part.whole, Files) else None,
    )
    registry.FORMATS[format].write(request)


def _latest(part: Part, folder: str) -> Mapping[Hashable, Series]:
    """Files that replace themselves are opened again, now that no writer can add to them."""
    files, inside = part.whole, f"{paths.canonical(folder)}/"
    if not isinstance(files, Files):
        return part.series()
    if not any(f"{paths.canonical(path)}/".startswith(inside) for path in files.paths):
        return part.series()
    format = registry.format_of(folder)
    if format is not None and len(splits := format.splits_of(folder)) > 1:
        raise FileExistsError(
            f"{folder} has the splits {splits}. Only one is read, so replacing the dataset with it "
            "would lose the others. Choose a new folder."
        )
    return files.reopened().series
