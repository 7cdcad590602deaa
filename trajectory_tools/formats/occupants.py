"""What a folder holds already, and whether a write may go there."""

from collections.abc import Iterator
from typing import NamedTuple

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import registry
from trajectory_tools.formats.format import Format, IfExists
from trajectory_tools.formats.search import Found, Search
from trajectory_tools.formats.tfrecord.runs import NO_WRITING, Run


class Dataset(NamedTuple):
    """The dataset that is a folder's own, as opposed to those that merely lie below it."""

    format: Format
    files: list[str]
    has_parts: bool  # It is a subfolder for each agent.


def to_replace(run: Run, format: Format, has_parts: bool, if_exists: IfExists) -> list[str]:
    """The files that a new dataset replaces. Raises if it would hide or destroy anything else."""
    run.refuse_damage(NO_WRITING)
    folder, old = run.folder, _own_dataset(run)
    if paths.name(folder) == "data" and registry.format_of(paths.parent(folder)) == registry.MINARI:
        raise FileExistsError(f"{folder} is part of a Minari dataset. Choose a new folder.")
    is_same_kind = old and old.format == format and not old.has_parts and not has_parts
    if if_exists == "append" and is_same_kind:
        return []
    # A search ends at a dataset, so one of the same kind hides nothing that was found before.
    found = Search().below(folder) if is_same_kind else _everything_in(folder)
    old_files = {paths.join(folder, name) for name in (old.files if old else ())}
    for other in found:
        if not other.is_certain:  # Such as a model's weights that are being saved.
            continue
        is_stranger = run.is_stranger(other.path.removeprefix(f"{folder}/"))
        if is_same_kind and is_stranger:
            continue
        if not old_files.issuperset(other.format.files_of(other.path)):
            raise FileExistsError(
                f"{folder} holds other experience, such as {other.path}, which a dataset written "
                "there would hide. Choose a new folder."
            )
    if old is None:
        return []
    if old.format.is_read_only:
        raise FileExistsError(
            f"{folder} holds a {old.format.name} dataset, which could not be written again. Choose "
            "a new folder."
        )
    if if_exists != "replace":
        appending = ", or append with a TFRecordWriter" if is_same_kind and run.entries else ""
        raise FileExistsError(
            f"{folder} already holds experience, as {old.format.name}. Choose a new folder, or "
            f"pass overwrite=True to replace that dataset{appending}."
        )
    for name in run.agent_folders:
        home = paths.parent(paths.canonical(paths.join(folder, name)))
        if home != paths.canonical(folder) and Run(home).entries.keys() & run.entries.keys():
            raise FileExistsError(
                f"{folder}/{name} is a link to the shards of another run, {home}, which replacing "
                "this one would delete. Choose a new folder."
            )
    return old.files


def _own_dataset(run: Run) -> Dataset | None:
    if run.entries:
        return Dataset(registry.TFRECORD, run.files(), has_parts=False)
    if format := registry.format_of(run.folder):
        return Dataset(format, _relative(run.folder, format.files_of(run.folder)), has_parts=False)
    parts: dict[Format, list[str]] = {}
    for name in filesystem.names(run.folder):
        part = paths.join(run.folder, name)
        if _may_list(part) and (format := registry.format_of(part)):
            if format.is_agents_part(part):
                files = _relative(run.folder, format.files_of(part))
                parts.setdefault(format, []).extend(files)
    return next((Dataset(format, files, has_parts=True) for format, files in parts.items()), None)


def _relative(folder: str, files: list[str]) -> list[str]:
    return [file.removeprefix(paths.join(folder, "")) for file in files]


def _everything_in(folder: str) -> Iterator[Found]:
    if format := registry.format_of(folder):
        yield Found(folder, format)
    yield from _WritersSearch().children(folder)


def _may_list(folder: str) -> bool:
    try:
        return filesystem.is_folder(folder) and bool(filesystem.names(folder))
    except PermissionError:
        return False


class _WritersSearch(Search):
    """Passes over the folders that no reader could search, and counts a run that has just begun."""

    def _below(self, folder: str) -> Iterator[Found]:
        if not _may_list(folder):
            return
        if self.run(folder).manifests:
            yield Found(folder, registry.TFRECORD)
        else:
            yield from super()._below(folder)
