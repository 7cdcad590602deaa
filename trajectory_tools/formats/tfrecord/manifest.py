"""The JSON file that says which shards a writer has made, and how much of each is complete.

A flush writes it whole. So that this costs no more as a run grows, the entries of finished shards
move to *pages*, which are written once. The manifest names the last page, and each page the one
before it.
"""

import dataclasses
import functools
import json
import re
import secrets
from collections.abc import Hashable, Sequence
from typing import Any

import google_crc32c

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names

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
    spec: int | None = None  # The checksum of its fields. Version 1 had no checksums.

    @functools.cached_property
    def text(self) -> str:
        """Its JSON, as `checksum` would write it. Most entries outlast many flushes."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps(fields | {"agent": names.to_json(self.agent)}, sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Manifest:
    shards: Sequence[Entry] = ()  # In the order of their last writes, the pages' included.
    streams: int = 0  # How many have been numbered.
    rolling: bool = False  # Whether the writer deletes old shards.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    pages: Sequence[str] = ()
    former_writers: Sequence[str] = ()  # Those of a replaced run that left unlisted shards.
    commit: str = ""  # Random, so that a writer can tell whether this is the one that it wrote.


def file_name(writer: str) -> str:
    return f"manifest-{writer}.json" if writer else "manifest.json"


def writer_of(name: str) -> str | None:
    """The writer whose manifest would have this file name."""
    writer = name.removeprefix("manifest").removeprefix("-").removesuffix(".json")
    return writer if name == file_name(writer) else None


def new_page_name() -> str:
    return f"page-{secrets.token_hex(8)}.json"


def read(path: str, folder: str) -> Manifest | None:
    """None if the file is another program's. Its pages are in `folder`."""
    try:
        fields = _parse(filesystem.read(path))
        if fields is None:
            return None
        pages: dict[str, list[Any]] = {}  # Newest first.
        name = fields.pop("page_before", None)
        while name is not None:
            if name in pages or not re.fullmatch(r"page-\w+\.json", name):
                raise ValueError(f"{name!r} cannot be its page")
            page = _page(folder, name)
            pages[name], name = page["shards"], page["page_before"]
        entries = [entry for page in reversed(pages.values()) for entry in page]
        fields["shards"] = tuple(map(_entry, entries + fields["shards"]))
        fields["pages"] = tuple(reversed(pages))
        if len({entry.path for entry in fields["shards"]}) < len(fields["shards"]):
            raise ValueError("it lists a shard twice")
        return Manifest(**fields)
    except NotImplementedError as version:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade trajectory-tools"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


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


def _page(folder: str, name: str) -> dict[str, Any]:
    try:
        fields = _parse(filesystem.read(paths.join(folder, name)))
    except FileNotFoundError:
        raise ValueError(f"its page {name} is missing") from None
    except ValueError as error:
        raise ValueError(f"in its page {name}, {error}") from None
    if fields is None or fields.get("page") != name:
        raise ValueError(f"{name} is not its page")
    return fields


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
    fields = vars(manifest) | {"page_before": manifest.pages[-1] if manifest.pages else None}
    del fields["pages"]
    return _signed(fields, manifest.shards[len(manifest.pages) * PAGE_ENTRIES :])


def page_contents(manifest: Manifest, number: int) -> bytes:
    before = manifest.pages[number - 1] if number else None
    entries = manifest.shards[number * PAGE_ENTRIES : (number + 1) * PAGE_ENTRIES]
    return _signed({"page": manifest.pages[number], "page_before": before}, entries)


def _signed(fields: dict[str, Any], entries: Sequence[Entry]) -> bytes:
    fields = {"format": FORMAT, "version": VERSION} | fields | {"shards": []}
    shards = f"[{', '.join([entry.text for entry in entries])}]"

    def text(sort_keys: bool) -> bytes:
        members = {key: json.dumps(value, sort_keys=sort_keys) for key, value in fields.items()}
        members["shards"] = shards
        keys = sorted(members) if sort_keys else members
        return ("{" + ", ".join(f'"{key}": {members[key]}' for key in keys) + "}").encode()

    fields["checksum"] = google_crc32c.value(text(sort_keys=True))
    return text(sort_keys=False)
