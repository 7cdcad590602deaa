"""`plot`: the pictures of `tt.plots`, as files."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trajectory_tools import plots
from trajectory_tools.files import names
from trajectory_tools.files.source import Files


def draw(files: Files, kind: str, out: Path | None, options: Mapping[str, Any]) -> Path:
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
    out = (out or Path()).expanduser()
    if out.is_dir() or not out.suffix:
        out /= stem + suffixes[0]
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must be a folder or end in {', '.join(suffixes)}, found {out}")
    picture = plot(files, **given)
    out.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(picture, plots.Gif):
        picture.save(out)
    else:
        picture.savefig(out, dpi=120)
    return out
