"""The JSON file that says which shards a writer has made, and how much of each is complete."""

import dataclasses
import json
import posixpath
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from trajectory_tools.files import names
from trajectory_tools.files.encoder import VERSION

FORMAT = "trajectory-tools"


@dataclasses.dataclass
class Entry:
    path: str  # Relative to the folder.
    agent: Hashable
    position: int  # Of its first row, in its stream.
    starts_episode: bool
    rows: int = 0
    bytes: int = 0


@dataclasses.dataclass
class Manifest:
    shards: list[Entry] = dataclasses.field(default_factory=list)
    streams: int = 0  # How many have been numbered.
    rolling: bool = False  # Whether the writer deletes old shards.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)


def file_name(writer: str) -> str:
    return f"manifest-{writer}.json" if writer else "manifest.json"


def find(directory: str) -> dict[str, Manifest]:
    """Our manifests in a folder, by file name. Other programs' manifests are passed over."""
    found = {}
    for name in sorted(tf.io.gfile.listdir(directory)) if tf.io.gfile.isdir(directory) else []:
        if name.startswith("manifest") and name.endswith(".json"):
            if manifest := _read(posixpath.join(directory, name)):
                found[name] = manifest
    return found


def _read(path: str) -> Manifest | None:
    with tf.io.gfile.GFile(path, "rb") as file:
        text = file.read()
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            return None
        if (version := fields.pop("version")) > VERSION:
            raise NotImplementedError
        shards = [Entry(**entry) for entry in fields.pop("shards")]
        for entry in shards:
            entry.agent = names.from_json(entry.agent)
            if entry.path.startswith("/") or ".." in entry.path.split("/") or ":" in entry.path:
                raise ValueError(f"the shard {entry.path!r} is outside the folder")
            if any(type(n) is not int or n < 0 for n in (entry.rows, entry.bytes, entry.position)):
                raise ValueError(f"the shard {entry.path!r} has impossible counts")
        return Manifest(shards, **fields)
    except NotImplementedError:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade trajectory-tools."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Move it away to read the shards without it."
        ) from None


def write(path: str, manifest: Manifest) -> None:
    """Replaces the file in one step."""
    shards = [vars(entry) | {"agent": names.to_json(entry.agent)} for entry in manifest.shards]
    fields = {"format": FORMAT, "version": VERSION} | vars(manifest) | {"shards": shards}
    with tf.io.gfile.GFile(f"{path}.partial", "wb") as file:
        file.write(json.dumps(fields).encode())
    tf.io.gfile.rename(f"{path}.partial", path, overwrite=True)
