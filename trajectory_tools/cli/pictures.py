"""`plot`: the pictures of `tt.plots`, as files."""

import inspect
import io
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trajectory_tools import plots
from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.sources.files import Files


def draw(files: Files, kind: str, out: str | None, options: Mapping[str, Any]) -> str:
    """Options that are None were not given. Returns the file."""
    plot = getattr(plots, kind)
    given = {name: value for name, value in options.items() if value is not None}
    if extra := [name for name in given if name not in inspect.signature(plot).parameters]:
        raise ValueError(f"--{extra[0]} does not apply to --kind {kind}")
    stem = "episode" if kind == "gif" else kind
    if "agent" in given:
        given["agent"] = {str(a): a for a in files.agents}.get(given["agent"], given["agent"])
        stem += f"-{names.folder(given['agent'])}"
    suffixes = (".gif",) if kind == "gif" else (".png", ".svg", ".pdf", ".jpg")
    shown = out or "."
    if filesystem.is_folder(paths.resolve(shown)) or not PurePath(shown).suffix:
        shown = stem + suffixes[0] if out is None else paths.join(out, stem + suffixes[0])
    suffix = PurePath(shown).suffix.lower()
    if suffix not in suffixes:
        raise ValueError(f"--out must be a folder or end in {', '.join(suffixes)}, found {out}")
    picture = plot(files, **given)
    if isinstance(picture, plots.Gif):
        picture.save(shown)
    else:
        picture.savefig(drawn := io.BytesIO(), format=suffix[1:], dpi=120)
        with commit.lone_file(paths.resolve(shown)) as file:
            file.write(drawn.getvalue())
    return shown
