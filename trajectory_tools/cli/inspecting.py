"""`inspect`: what a source holds."""

import json
from typing import Any

import numpy as np

from trajectory_tools.analysis import summary
from trajectory_tools.cli import console
from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.schema import display
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.sources.files import Files


def report(files: Files) -> Any:
    """Plain JSON values. A number that is not finite becomes None."""
    tables = summary.episodes(files.series)
    agents = []
    for agent, table in tables.items():
        layout, whole = files.series[agent].layout, summary.whole(table)
        rows = int(table["rows"].sum()) if len(table) else files.series[agent].rows
        agents.append(
            {
                "name": names.to_json(agent),
                "rows": rows,
                "steps": int(table["length"].sum()),
                "episodes": len(whole),
                "terminated": int(whole["terminated"].sum()),
                "partial_episodes": len(table) - len(whole),
                "return": _spread(whole["return"]),
                "length": _spread(whole["length"]),
                "bytes_in_memory": rows * layout.row_bytes,
                "specs": dict(zip(layout.names, map(_spec, layout.specs))),
            }
        )
    every = np.concatenate(list(tables.values()))
    partial = every["number"][~(every["started"] & every["ended"])]
    found = {
        "episodes": len(np.setdiff1d(every["number"], partial)),
        "bytes_on_disk": sum(map(_size, files.paths)),
        "agents": agents,
        "metadata": files.metadata,
    }
    return json.loads(json.dumps(found), parse_constant=lambda _: None)


def as_text(found: Any) -> str:
    lines, alike = [], dict[tuple[tuple[str, str], ...], list[str]]()
    for own in found["agents"]:
        name = display.printable(names.from_json(own["name"]))
        figures = [own["return"][key] for key in ("mean", "min", "max")] + [own["length"]["mean"]]
        lines.append(
            [name, *(f"{own[key]:,}" for key in ("steps", "episodes", "partial_episodes"))]
            + ["-" if figure is None else f"{figure:.5g}" for figure in figures]
        )
        specs = tuple((display.printable(n), _spec_text(s)) for n, s in own["specs"].items())
        alike.setdefault(specs, []).append(name)
    memory = display.size(sum(own["bytes_in_memory"] for own in found["agents"]))
    header = ["agent", "steps", "episodes", "partial", "mean return", "min", "max", "mean length"]
    parts = [
        f"Whole episodes: {found['episodes']:,}. "
        f"Size: {display.size(found['bytes_on_disk'])} on disk, {memory} in memory.",
        console.table(header, lines),
    ]
    for specs, agents in alike.items():
        more = f" and {len(agents) - 3} more" * (len(agents) > 3)
        parts.append(console.table(["field", f"spec of {', '.join(agents[:3])}{more}"], specs, 2))
    return "\n\n".join(parts)


def _spread(values: Array) -> dict[str, float | None]:
    with np.errstate(all="ignore"):
        return {
            name: float(getattr(values, name)()) if len(values) else None
            for name in ("mean", "std", "min", "max")
        }


def _spec(spec: Spec) -> dict[str, Any]:
    def bound(value: Any) -> Any:
        distinct = [None] if value is None else np.unique(value).tolist()
        return distinct[0] if len(distinct) == 1 else np.asarray(value).tolist()

    return {
        "dtype": "string" if spec.is_text else str(spec.dtype),
        "shape": spec.shape,
        "minimum": bound(spec.minimum),
        "maximum": bound(spec.maximum),
    }


def _spec_text(spec: Any) -> str:
    low, high = spec["minimum"], spec["maximum"]
    plain = isinstance(low, int | float) and isinstance(high, int | float)
    return f"{spec['dtype']}{spec['shape']}" + (f" from {low:g} to {high:g}" if plain else "")


def _size(path: str) -> int:
    if not filesystem.is_folder(path):
        return filesystem.size(path)
    return sum(filesystem.size(paths.join(path, name)) for name in filesystem.files_below(path))
