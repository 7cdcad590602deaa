"""The formats besides TFRecord: how a dataset is recognised, and which files are its own.

None of this needs a format's library, so a writer can tell what it would replace without it.
"""

import importlib
import json
import re
from typing import Any

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.schema.rows import LONE_AGENT

TFRECORD, RLDS, MINARI = "tfrecord", "rlds", "minari"
FORMATS = (TFRECORD, RLDS, MINARI)

OURS = "trajectory_tools"
"""The key of what we add to a dataset, both in its steps and in its metadata."""

_METADATA = {RLDS: "metadata.json", MINARI: "data/metadata.json"}


def module(format: str) -> Any:
    """Has `read(folder, split, last_rows)` and `write(export)`."""
    try:
        return importlib.import_module(f"trajectory_tools.formats.{format}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this format needs {error.name}. Install trajectory-tools with its `{format}` extra."
        ) from error


def format_of(folder: str) -> str | None:
    """Other programs use these JSON files' names too, so each must have its data beside it."""
    listing = filesystem.names(folder)
    if "features.json" in listing:
        if any(name == "dataset_info.json" or ".tfrecord" in name for name in listing):
            return RLDS
    data = paths.join(folder, "data")
    if "data" in listing and filesystem.exists(f"{data}/metadata.json"):
        if filesystem.exists(f"{data}/main_data.hdf5"):  # Reading it will say if it is damaged.
            return MINARI
        is_arrow = filesystem.exists(f"{data}/0")
        if is_arrow and b'"total_episodes"' in filesystem.read(f"{data}/metadata.json"):
            return MINARI
    return None


def files_of(folder: str, format: str) -> list[str]:
    """The files that make up a dataset, relative to its folder."""
    if format == MINARI:
        own = re.compile(r"metadata\.json|main_data\.hdf5|\d+/(metadata\.json|.*\.(arrow|parquet))")
        found = filesystem.files_below(paths.join(folder, "data"))
        return [f"data/{name}" for name in found if own.fullmatch(name)]
    info = load_json(paths.join(folder, "dataset_info.json"))
    try:
        splits = "|".join(re.escape(split["name"]) for split in info.get("splits", []))
        shards = rf"{re.escape(info['name'])}-({splits})\.\w+-\d+(-of-\d+)?"
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{folder}/dataset_info.json does not name its dataset's files") from None
    own = re.compile(rf"(features|dataset_info|metadata)\.json|{shards}")
    return [name for name in filesystem.names(folder) if own.fullmatch(name)]


def splits_of(folder: str) -> list[str]:
    if format_of(folder) != RLDS:
        return []
    info = load_json(paths.join(folder, "dataset_info.json"))
    return [split["name"] for split in info.get("splits", [])]


def is_agents_part(folder: str, format: str) -> bool:
    """Whether we wrote this dataset as one agent's subfolder of an export."""
    try:
        notes = load_json(paths.join(folder, _METADATA[format]))[OURS]
        agent = names.from_json(notes["agent"])
        is_part = notes["is_part"] if notes["version"] > 1 else agent != LONE_AGENT
        return bool(is_part) and names.folder(agent) == paths.name(folder)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False


def load_json(file: str) -> Any:
    try:
        return json.loads(filesystem.read(file))
    except FileNotFoundError:
        raise FileNotFoundError(f"{file} is missing. Copy the dataset's whole folder.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Copy it again.") from None
