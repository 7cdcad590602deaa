"""The JSON file that says which shards a writer has made, and how much of each is complete.

A flush writes it whole. So that this costs no more as a run grows, the entries of finished shards
move to *pages*, which are written once.
"""

import dataclasses
import json
from collections.abc import Hashable, Sequence
from typing import Any

import google_crc32c

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.files import names

FORMAT = "trajectory-tools"
VERSION = 2
PAGE_ENTRIES = 128


@dataclasses.dataclass(frozen=True)
class Entry:
    path: str  # Relative to the folder.
    agent: Hashable
    position: int  # Of its first row, in its stream.
    starts_episode: bool
    rows: int = 0
    bytes: int = 0
    spec: int | None = (
        None  # The checksum of its fields. None in version 1, which had no checksums.
    )


@dataclasses.dataclass(frozen=True)
class Manifest:
    shards: Sequence[Entry] = ()  # In the order of their last writes, the pages' included.
    streams: int = 0  # How many have been numbered.
    rolling: bool = False  # Whether the writer deletes old shards.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    pages: int = 0
    commit: str = ""  # Random, so that a writer can tell whether this is the one that it wrote.


def file_name(writer: str) -> str:
    return f"manifest-{writer}.json" if writer else "manifest.json"


def writer_of(name: str) -> str | None:
    """The writer whose manifest would have this file name."""
    writer = name.removeprefix("manifest").removeprefix("-").removesuffix(".json")
    return writer if name == file_name(writer) else None


def page_name(writer: str, number: int) -> str:
    return f"page{number:05}-{file_name(writer)}"


def read(folder: str, writer: str) -> Manifest | None:
    """None if the file is another program's."""
    path = paths.join(folder, file_name(writer))
    try:
        fields = _parse(filesystem.read(path))
        if fields is None:
            return None
        entries = []
        for number in range(fields.get("pages", 0)):
            entries += _page(folder, writer, number)
        fields["shards"] = tuple(_entry(entry) for entry in entries + fields["shards"])
        if len({entry.path for entry in fields["shards"]}) < len(fields["shards"]):
            raise ValueError("it lists a shard twice")
        return Manifest(**fields)
    except NotImplementedError as version:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade trajectory-tools."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def damaged(path: str, cause: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: {cause}. Copy it again, or pass salvage=True to read the shards "
        "without it."
    )


def _parse(text: bytes) -> dict[str, Any] | None:
    fields = json.loads(text)
    if not isinstance(fields, dict):
        return None
    if fields.get("format") != FORMAT:
        if {"shards", "streams", "rolling"} <= fields.keys():
            raise ValueError(f"its format is not {FORMAT!r}")
        return None
    if fields["version"] > VERSION:
        raise NotImplementedError(fields["version"])
    if fields["version"] != 1 or "checksum" in fields:
        if fields.pop("checksum", None) != checksum(fields):
            raise ValueError("its checksum does not fit")
    del fields["format"], fields["version"]
    return fields


def _page(folder: str, writer: str, number: int) -> list[Any]:
    name = page_name(writer, number)
    try:
        fields = _parse(filesystem.read(paths.join(folder, name)))
    except FileNotFoundError:
        raise ValueError(f"its page {name} is missing") from None
    except ValueError as error:
        raise ValueError(f"in its page {name}, {error}") from None
    if fields is None or fields.get("page") != name:
        raise ValueError(f"{name} is not its page")
    return list(fields["shards"])


def _entry(fields: dict[str, Any]) -> Entry:
    fields["agent"] = names.from_json(fields["agent"])
    entry = Entry(**fields)
    if not paths.stays_inside(entry.path):
        raise ValueError(f"the shard {entry.path!r} is outside the folder")
    if any(type(n) is not int or n < 0 for n in (entry.rows, entry.bytes, entry.position)):
        raise ValueError(f"the shard {entry.path!r} has impossible counts")
    return entry


def checksum(value: Any) -> int:
    """Of JSON values, so that an editor's indents and line ends do not change it."""
    return int(google_crc32c.value(json.dumps(value, sort_keys=True).encode()))


def contents(manifest: Manifest) -> bytes:
    unpaged = manifest.shards[manifest.pages * PAGE_ENTRIES :]
    return _signed(vars(manifest), unpaged)


def page_contents(manifest: Manifest, writer: str, number: int) -> bytes:
    entries = manifest.shards[number * PAGE_ENTRIES : (number + 1) * PAGE_ENTRIES]
    return _signed({"page": page_name(writer, number)}, entries)


def _signed(fields: dict[str, Any], entries: Sequence[Entry]) -> bytes:
    shards = [vars(entry) | {"agent": names.to_json(entry.agent)} for entry in entries]
    fields = {"format": FORMAT, "version": VERSION} | fields | {"shards": shards}
    return json.dumps(fields | {"checksum": checksum(fields)}).encode()
