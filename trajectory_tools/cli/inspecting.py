"""`inspect`: what a source holds."""

import json
from typing import Any

import numpy as np

from trajectory_tools.analysis import episode_numbers
from trajectory_tools.cli import console
from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats.series import Series
from trajectory_tools.schema import display
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.sources.files import Files
from trajectory_tools.store import episodes

_MOST_NAMES = 3


def report(files: Files) -> Any:
    """Plain JSON values. A number that is not finite becomes None."""
    tables = {agent: files.series[agent].episodes() for agent in files.agents}
    numbers = np.concatenate(list(episode_numbers.numbers(tables).values()))
    is_whole = np.concatenate([episodes.is_whole(table.lines) for table in tables.values()])
    found = {
        "episodes": len(np.setdiff1d(numbers, numbers[~is_whole])),
        "bytes_on_disk": sum(map(_size, files.paths)),
        "agents": [
            {"name": names.to_json(agent), **_figures(files.series[agent], table)}
            for agent, table in tables.items()
        ],
        "metadata": files.metadata,
    }
    return json.loads(json.dumps(found), parse_constant=lambda _: None)


def _figures(series: Series, table: episodes.EpisodeTable) -> dict[str, Any]:
    layout, lines = series.layout, table.lines
    whole, rows = lines[episodes.is_whole(lines)], int(lines["rows"].sum())
    return {
        "rows": rows,
        "steps": int(lines["length"].sum()),
        "episodes": len(whole),
        "terminated": int(episodes.is_terminated(whole).sum()),
        "partial_episodes": len(lines) - len(whole),
        "return": _spread(whole["total_reward"]),
        "length": _spread(whole["length"]),
        "episode_metadata": sorted(set().union(*table.metadata.values())),
        "bytes_in_memory": rows * layout.row_bytes + series.text_bytes,
        "specs": dict(zip(layout.names, map(_spec, layout.specs))),
    }


def as_text(found: Any) -> str:
    lines, alike = [], dict[tuple[tuple[str, str], ...], list[str]]()
    for agent in found["agents"]:
        name = display.printable(names.from_json(agent["name"]))
        figures = [agent["return"][key] for key in ("mean", "min", "max")] + [
            agent["length"]["mean"]
        ]
        lines.append(
            [name, *(f"{agent[key]:,}" for key in ("steps", "episodes", "partial_episodes"))]
            + ["-" if figure is None else f"{figure:.5g}" for figure in figures]
        )
        specs = tuple((display.printable(n), _spec_text(s)) for n, s in agent["specs"].items())
        alike.setdefault(specs, []).append(name)
    memory = display.size(sum(agent["bytes_in_memory"] for agent in found["agents"]))
    header = ["agent", "steps", "episodes", "partial", "mean return", "min", "max", "mean length"]
    parts = [
        f"Whole episodes: {found['episodes']:,}. "
        f"Size: {display.size(found['bytes_on_disk'])} on disk, {memory} in memory.",
        console.table(header, lines),
    ]
    for specs, agents in alike.items():
        shown = ", ".join(agents[:_MOST_NAMES])
        if len(agents) > _MOST_NAMES:
            shown += f" and {len(agents) - _MOST_NAMES} more"
        parts.append(console.table(["field", f"spec of {shown}"], specs, 2))
    if metadata := {name for agent in found["agents"] for name in agent["episode_metadata"]}:
        parts.append(f"Episode metadata: {display.printable(', '.join(sorted(metadata)))}.")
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
