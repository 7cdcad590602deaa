"""The one way to change what readers see. Flushes, exports, conversions and saves all end here.

New files are written to a *stage*, which no reader looks at, and one rename commits them. A lone
file is itself what is renamed. For several, it is a *record* of the files to remove and to place.
Once that has begun, readers read the stage, which stays whole; whoever writes next can carry the
record out again from the start.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.disk.claims import Claim

RECORD = "trajectory-tools.commit"  # Not hidden, so that emptying the folder removes it too.
LONE_FILE = "file"  # The purpose of a claim that holds up no other writer.


class Record(NamedTuple):
    """All paths are relative to the folder that holds the record."""

    stage: str
    placed: list[str]
    removed: list[str]
    before: dict[str, int]  # The checksums of the JSON files among those, where they existed.


def stage_of(claim: Claim) -> str:
    return paths.join(claim.path, "stage")


def publish(claim: Claim, files: Sequence[str], replaced: Sequence[str] = ()) -> None:
    """Makes these staged files appear in the claim's folder, and the `replaced` ones go, at once.

    Unless it is of one file that replaces no others, the caller must be the folder's only writer.
    """
    stage = stage_of(claim)
    for name in files if replaced else ():
        filesystem.sync(paths.join(stage, name))
    claim.check()
    if len(files) == 1 and not replaced:
        filesystem.rename(paths.join(stage, files[0]), paths.join(claim.folder, files[0]))
        return
    before = _checksums(claim.folder, [*files, *replaced])
    record = Record(f"{paths.name(claim.path)}/{paths.name(stage)}", [*files], [*replaced], before)
    staged_record = paths.join(claim.path, RECORD)
    filesystem.write(staged_record, json.dumps(record._asdict()).encode())
    filesystem.sync(staged_record)
    filesystem.rename(staged_record, paths.join(claim.folder, RECORD))
    _carry_out(claim.folder, record)


def pending(folder: str) -> Record | None:
    """The commit that has been made in a folder and is not yet carried out, if there is one."""
    path = paths.join(folder, RECORD)
    try:
        record = Record(**json.loads(filesystem.read(path)))
        if not all(map(paths.stays_inside, [record.stage, *record.placed, *record.removed])):
            raise ValueError("it names a file outside the folder")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}, of an unfinished commit, is damaged: {error}") from None
    return record if _has_begun(folder, record) else None


def _has_begun(folder: str, record: Record) -> bool:
    """A record is void if the old dataset is still whole, or if someone has put another there."""
    found = _checksums(folder, [*record.placed, *record.removed])
    staged = _checksums(paths.join(folder, record.stage), record.placed)
    if missing := set(filter(_is_json, record.placed)) - staged.keys():
        raise FileNotFoundError(
            f"{folder} has an unfinished commit, and {record.stage}/{min(missing)} is gone. Copy "
            f"the folder again with its hidden files, or delete {RECORD} there."
        )
    if any(
        checksum not in (record.before.get(name), staged.get(name))
        for name, checksum in found.items()
    ):
        return False
    added = set(record.placed) - {*record.removed, *record.before}
    return found != record.before or any(filesystem.exists(f"{folder}/{name}") for name in added)


def _checksums(folder: str, names: Sequence[str]) -> dict[str, int]:
    """Of the JSON files among these that are there. They describe the other files."""
    found = {}
    for name in filter(_is_json, names):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found[name] = google_crc32c.value(filesystem.read(paths.join(folder, name)))
    return found


def finish(folder: str) -> None:
    """Carries out the pending commit, if there is one. Safe to repeat after an interruption."""
    record = pending(folder)
    if record is None:
        filesystem.remove(paths.join(folder, RECORD))
    else:
        _carry_out(folder, record)


def _carry_out(folder: str, record: Record) -> None:
    stage = paths.join(folder, record.stage)
    # JSON files go first and come last, so that another program's reader finds the old dataset, the
    # new one or none, and never a mixture.
    for name in sorted({*record.removed, *record.placed}, key=_is_json, reverse=True):
        filesystem.remove(paths.join(folder, name))
    for subfolder in sorted({name.rpartition("/")[0] for name in record.removed}, reverse=True):
        while subfolder:
            filesystem.remove_if_empty(paths.join(folder, subfolder))
            subfolder = subfolder.rpartition("/")[0]
    for name in sorted(record.placed, key=_is_json):
        filesystem.make_folders(paths.parent(paths.join(folder, name)))
        filesystem.duplicate(paths.join(stage, name), paths.join(folder, name))
    filesystem.remove(paths.join(folder, RECORD))


def _is_json(name: str) -> bool:
    return name.endswith(".json")


@contextlib.contextmanager
def lone_file(path: str) -> Iterator[Any]:
    """An open file that replaces `path` once it is whole. Of two at once, the last one stays."""
    if filesystem.is_folder(path):
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    path = paths.canonical(path)  # A link stays, and leads to the new file.
    claim, name = Claim(paths.parent(path), LONE_FILE), paths.name(path)
    try:
        claim.acquire()
        for other in claim.others():
            if other.purpose == LONE_FILE:
                with contextlib.suppress(OSError):  # It may be another user's.
                    other.remove_if_dead()
        staged = paths.join(stage_of(claim), name)
        filesystem.make_folders(stage_of(claim))
        with filesystem.opened(staged, "wb") as file:
            yield file
        filesystem.sync(staged)
        if not paths.is_url(path):
            with contextlib.suppress(OSError):  # There may be no old file, or no modes.
                shutil.copymode(path, staged)
        publish(claim, [name])
    finally:
        claim.release()
