"""Minari lists a dataset only if its id is its path from the folder of all local datasets."""

import contextlib
import os
import re
import warnings

from minari.dataset.minari_dataset import DATASET_ID_RE
from minari.namespace import NAMESPACE_METADATA_FILENAME

from trajectory_tools.disk import paths


def dataset_id(folder: str) -> str:
    if listed := _listed_as(folder):
        return listed
    if (place := _place(folder)) is not None:
        warnings.warn(
            f"Minari cannot list its local datasets while {place!r} is among them: it needs a path "
            "such as team/name-v0, for one agent. Rename it, or export it elsewhere.",
            stacklevel=2,
        )
    name = re.sub(r"[^-\w]", "_", paths.name(folder))
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def register(folder: str) -> None:
    """Marks the folders that lead to a dataset as namespaces, as Minari does."""
    for _ in range((_listed_as(folder) or "").count("/")):
        folder = paths.parent(folder)
        marker = paths.join(folder, NAMESPACE_METADATA_FILENAME)
        with contextlib.suppress(FileExistsError), open(marker, "x") as file:
            file.write("{}")


def _listed_as(folder: str) -> str | None:
    match = DATASET_ID_RE.fullmatch(_place(folder) or "")
    return match[0] if match and match["version"] else None


def _place(folder: str) -> str | None:
    """Its path from Minari's root, if it is below that. Minari's own function makes the root."""
    root = paths.resolve(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets")
    for outer, inner in ((root, folder), (paths.canonical(root), paths.canonical(folder))):
        if inner.startswith(paths.join(outer, "")):
            return inner.removeprefix(paths.join(outer, ""))
    return None
