"""`export`: any source to a folder, in any format."""

import os
from collections.abc import Hashable, Iterable, Mapping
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
    """Writes a source to a folder. The result appears whole or not at all.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        directory: The folder to write. It is made if need be.
        format: "tfrecord", "rlds" or "minari". The last two need the extra of that name.
        overwrite: Replaces a dataset that is in the folder. Only that dataset's files are removed.
        shard_bytes: For "tfrecord" only: the size at which a stream moves on to its next shard.
        compression: For "tfrecord" only: None or "gzip".

    Raises:
        FileExistsError: The folder holds a dataset and `overwrite` is false, or it holds the files
            that this `Part` is read from.
        ValueError: The source is empty.

    Example:
        >>> buffer = tt.from_arrays(observations=[10, 11, 12], actions=[0, 1, 0])
        >>> tt.export(buffer, "experience")
        >>> len(tt.load("experience"))
        3
    """
    if format not in registry.FORMATS:
        raise ValueError(f"format must be one of {list(registry.FORMATS)}, found {format!r}")
    if compression is not None and format in ("rlds", "minari"):
        raise ValueError(f'compression= is for "tfrecord" only, found {format!r}. Leave it out.')
    part, folder = Part.of(source), paths.resolve(directory)
    if part.files is not None and isinstance(source, Part):
        _refuse_own_folder(part.files, folder)
    if not any(series.rows for series in part.agents_series().values()):
        raise ValueError(NOTHING_TO_EXPORT)
    request = WriteRequest(
        folder=folder,
        agent_count=len(part.agents),
        series=lambda: _latest(part, folder),
        if_exists="replace" if overwrite else "refuse",
        shard_bytes=shard_bytes,
        compression=compression,
        metadata=None if part.files is None else part.files.metadata,
    )
    registry.FORMATS[format].write(request)


def _refuse_own_folder(files: Files, folder: str) -> None:
    if _is_any_inside([*files.paths, *files.stored_files()], folder):
        raise FileExistsError(
            f"{folder} holds the files that these episodes are chosen or mapped from, and "
            "replacing them would lose what was left out. Choose a new folder."
        )


def _is_any_inside(found: Iterable[str], folder: str) -> bool:
    inside = f"{paths.canonical(folder)}/"
    return any(f"{paths.canonical(path)}/".startswith(inside) for path in found)


def _latest(part: Part, folder: str) -> Mapping[Hashable, Series]:
    """Files that replace themselves are opened again, now that no writer can add to them."""
    files = part.whole
    if not isinstance(files, Files) or not _is_any_inside(files.paths, folder):
        return part.series()
    format = registry.format_of(folder)
    if format is not None and len(splits := format.splits_of(folder)) > 1:
        raise FileExistsError(
            f"{folder} has the splits {splits}. Only one is read, so replacing the dataset with it "
            "would lose the others. Choose a new folder."
        )
    return files.reopened().series
