"""Pictures of experience. They are made without pyplot, so they need no screen and show once."""

import base64
import dataclasses
import io
import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from trajectory_tools.analysis import summary
from trajectory_tools.disk import commit, paths
from trajectory_tools.formats.series import Series
from trajectory_tools.schema import display
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import FIRST, LAST, MID
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.sources.sources import Source, series_of

try:
    import matplotlib.figure
    from matplotlib.patches import Patch, Rectangle
    from PIL import Image
except ModuleNotFoundError as error:
    raise ImportError("plots need Matplotlib: install the `plot` extra") from error

_MOST_LINES, _MOST_NAMES, _MOST_VALUES, _LEAST_SIDE = 10, 30, 16, 16
_KINDS = {FIRST: "FIRST", MID: "MID", LAST: "LAST"}
_ENDINGS = {"terminated": "C0", "truncated": "C1", "unfinished": "0.7"}


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that a notebook can show even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()


@dataclasses.dataclass(frozen=True)
class Gif:
    data: bytes = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        with commit.lone_file(paths.resolve(path)) as file:
            file.write(self.data)

    def _repr_html_(self) -> str:
        return f'<img src="data:image/gif;base64,{base64.b64encode(self.data).decode()}">'


def returns(source: Any) -> Figure:
    """The return and length of each whole episode, by agent, from a source or a run's `Result`."""
    if hasattr(source, "finished"):
        unit, lists = "environment steps", dict[Hashable, Any]()
        for number, episode in enumerate(source.finished):
            for agent, value in episode.returns.items():
                lists.setdefault(agent, []).append((number, value, episode.length))
        curves = {agent: np.array(own).T for agent, own in lists.items()}
    else:
        unit, curves = "actions", {}
        for agent, table in summary.episodes(series_of(source)).items():
            if len(own := summary.whole(table)):
                curves[agent] = np.array([own["number"], own["return"], own["length"]])
    if not curves:
        raise ValueError("there is no whole episode to plot. Collect for longer.")
    figure = Figure((9, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for axes, part, label in ((top, 1, "return"), (bottom, 2, f"length ({unit})")):
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
        for i, own in enumerate(curves.values()):
            x, y = own[0], own[part]
            if len(curves) > _MOST_LINES:
                axes.plot([i, i], [y.min(), y.max()], "C0", alpha=0.4)
                axes.plot(i, y.mean(), "C0.")
                continue
            span = max(len(y) // 20, 10) if len(y) >= 40 else 1
            if span > 1:
                axes.plot(x, y, ".", color=f"C{i}", alpha=0.25, markersize=3, rasterized=True)
                x, y = (np.convolve(v, np.ones(span) / span, "valid") for v in (x, y))
            # Agents often share a reward. Lines get thinner, so that none hides another.
            width = 1.2 + (len(curves) - 1 - i) * min(1.6, 6 / len(curves))
            axes.plot(x, y, ".-" if span == 1 else "-", color=f"C{i}", lw=width, label=str(i))
    if len(curves) > _MOST_LINES:
        top.set_title(f"Mean and range for each of {len(curves)} agents")
        _name_ticks(bottom.xaxis, list(curves), rotation=90)
    else:
        smoothed = any(own.shape[1] >= 40 for own in curves.values())
        top.set_title("Whole episodes" + ", with a moving mean of 10 or more" * smoothed)
        bottom.set_xlabel("episode")
        bottom.locator_params(axis="x", integer=True, min_n_ticks=1)
        names = [f" {_text(agent)}" for agent in curves]  # A legend skips a leading underscore.
        figure.legend(top.get_legend_handles_labels()[0], names, loc="outside right upper")
    return figure


def timeline(source: Source, episode: int = 0) -> Figure:
    """Which agent was alive when, and how its part ended. In a turn-based game, also its turns."""
    found = series_of(source)
    tables = summary.episodes(found)
    number = _number(tables, episode)
    tables = {a: part for a, own in tables.items() if len(part := own[own["number"] == number])}
    figure = Figure((9, 1.5 + 0.3 * min(len(tables), _MOST_NAMES)), layout="constrained")
    axes, has_turns = figure.subplots(), False
    for i, (agent, table) in enumerate(tables.items()):
        for own in table:
            start = own["first_step"] if own["id"] >= 0 else 0
            span = own["last_step"] - start if own["id"] >= 0 else own["length"]
            ending = list(_ENDINGS.values())[int(not own["terminated"]) if own["ended"] else 2]
            axes.barh(i, span, 0.7, left=start, color=ending)
            if span > own["length"] > 0:
                turns = own["row"] + np.arange(own["length"])
                steps = summary.rows_at(found[agent], own["chain"], turns).marks["step"]
                axes.plot(steps + 0.5, np.full(len(steps), i), "k.")
                has_turns = True
    _name_ticks(axes.yaxis, list(tables))
    title = f"Episode {number}" + ", with a dot for each turn" * has_turns
    numbered = all((table["id"] >= 0).all() for table in tables.values())
    unit = "environment step" if numbered else "the agent's own step"
    axes.set(title=title, xlabel=unit, xlim=(0, None), ylim=(len(tables) - 0.5, -0.5))
    axes.locator_params(axis="x", integer=True)
    keys = [Patch(color=color, label=name) for name, color in _ENDINGS.items()]
    figure.legend(handles=keys, loc="outside right upper")
    return figure


def window(
    source: Source,
    length: int = 8,
    *,
    agent: Hashable = None,
    episode: int | None = None,
    step: int | None = None,
    field: str | None = None,
) -> Figure:
    """The `length` rows up to an episode's action number `step`, before and after filtering.

    By default the window is one that reaches back into an earlier episode.
    """
    whole_number("length", length, most=64)
    agent, series, own = _episode(source, agent, episode)
    step = min((length - 1) // 2, int(own["length"]) - 1) if step is None else step
    if not 0 <= step < own["length"]:
        raise ValueError(f"this episode has {own['length']} actions, so no step {step}")
    first, last = own["row"], own["row"] + step
    positions = np.arange(max(last - length + 1, 0), last + 1)
    block = summary.rows_at(series, own["chain"], positions)
    raw = np.arange(last - length + 1, last + 1) - positions[0]
    start = first - positions[0]
    index = _field(series.layout, field)
    cells = block.leaves[index]
    if is_image := _is_image(cells.shape[1:]):
        cells = _pixels(cells)
    else:  # Each value gets its own scale, so that small ones show too.
        values = cells.reshape(len(cells), -1).astype(float)
        varied = np.argsort(np.ptp(values, axis=0) == 0, kind="stable")[:_MOST_VALUES]
        cells = _scaled(values[:, np.sort(varied)], 0)[:, :, None]
    kinds = series.layout.unflatten(block.leaves).step_type
    figure = Figure((max(1.2 * length, 6), 4.8), layout="constrained")
    name = _text(series.layout.names[index])
    figure.suptitle(f"{_text(agent)}: episode {own['number']}, step {step}, {name}")
    grid = figure.subplots(2, length, squeeze=False)
    for line, rows, when, note, color in (
        (grid[0], raw, "before", "earlier episode", "C3"),
        (grid[1], np.maximum(raw, start), "after", "padding", "C1"),
    ):
        line[0].set_ylabel(f"{when} filtering")
        for axes, row, outside in zip(line, rows, raw < start):
            axes.set(xticks=[], yticks=[])
            if row < 0:
                axes.set_xlabel("no row", color="0.5")
                continue
            look: Any = {"cmap": "gray"} if is_image else {"cmap": "Blues", "aspect": "auto"}
            axes.imshow(cells[row], vmin=0, vmax=255, **look)
            axes.set_title(f"row {positions[row]}\n{_KINDS.get(kinds[row], '?')}", fontsize=9)
            if outside:
                axes.set_xlabel(note, color=color, fontsize=9)
                style: Any = {"fill": False, "color": color, "hatch": "/", "linewidth": 4}
                axes.add_patch(Rectangle((0, 0), 1, 1, transform=axes.transAxes, **style))
    return figure


def filmstrip(
    source: Source,
    episode: int = 0,
    *,
    agent: Hashable = None,
    frames: int = 8,
    field: str | None = None,
) -> Figure:
    """Evenly spaced image observations of an episode, from its first to its last."""
    title, steps, images = _film(source, agent, episode, frames, field)
    columns = min(len(steps), 8)
    lines, height = -(-len(steps) // columns), 1.5 * min(images.shape[1] / images.shape[2], 2)
    figure = Figure((max(1.5 * columns, 4), 0.5 + lines * (height + 0.3)), layout="constrained")
    figure.suptitle(title)
    for i, (step, image) in enumerate(zip(steps, images)):
        axes = figure.add_subplot(lines, columns, i + 1, xticks=[], yticks=[])
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.set_title(f"step {step}", fontsize=9)
    return figure


def gif(
    source: Source,
    episode: int = 0,
    *,
    agent: Hashable = None,
    frames: int = 300,
    field: str | None = None,
    fps: float = 15,
) -> Gif:
    """An episode's image observations as an animation, thinned evenly to at most `frames`."""
    if not 0 < fps <= 50:
        raise ValueError(f"fps must be above 0 and at most 50, found {fps}")
    images = _film(source, agent, episode, frames, field)[2]
    zoom = max(160 // max(images.shape[1:3]), 1)
    first, *rest = map(Image.fromarray, images.repeat(zoom, 1).repeat(zoom, 2))
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return Gif(file.getvalue())


def _text(name: object) -> str:
    text = display.printable(name)
    return (text if len(text) <= 32 else f"{text[:20]}…{text[-11:]}").replace("$", r"\$")


def _name_ticks(axis: Any, agents: list[Hashable], **style: Any) -> None:
    ticks = range(0, len(agents), -(-len(agents) // _MOST_NAMES))
    axis.set_ticks(ticks, [_text(agents[i]) for i in ticks], **style)


def _number(tables: dict[Hashable, Array], episode: int) -> int:
    count = max((int(own["number"][-1]) + 1 for own in tables.values() if len(own)), default=0)
    if not -count <= episode < count:
        raise ValueError(f"there are {count:,} episodes, numbered from 0, so none is {episode}")
    return episode % count


def _episode(source: Source, agent: Hashable, episode: int | None) -> tuple[Hashable, Series, Any]:
    """By default, the first agent that is in the episode, and an episode that follows another."""
    found = series_of(source)
    tables = summary.episodes(found)
    if agent is not None and agent not in tables:
        raise ValueError(f"there is no agent {agent!r}; there are {list(tables)[:_MOST_NAMES]}")
    number = _number(tables, episode or 0)
    for name, own in tables.items():
        own = own[own["length"] > 0] if episode is None else own[own["number"] == number]
        if len(own) and (agent is None or agent == name):
            return name, found[name], own[np.argmax(own["row"] > 0) if episode is None else 0]
    raise ValueError(f"agent {agent!r} has no part in episode {number}")


def _film(
    source: Source, agent: Hashable, episode: int, frames: int, field: str | None
) -> tuple[str, Array, Array]:
    whole_number("frames", frames)
    agent, series, own = _episode(source, agent, episode)
    index = _field(series.layout, field)
    name, spec = series.layout.names[index], series.layout.specs[index]
    if not _is_image(spec.shape, 1 if field else _LEAST_SIDE):
        raise ValueError(f"expected image observations, and {name!r} is {spec}")
    steps = np.linspace(0, own["rows"] - 1, min(frames, own["rows"])).round().astype(int)
    images = summary.rows_at(series, own["chain"], own["row"] + steps).leaves[index]
    partial = len(spec.shape) == 3 and min(spec.shape[0], spec.shape[2]) not in (1, 3)
    title = f"{_text(agent)}: episode {own['number']}" + ", last channel only" * partial
    return title, steps, _pixels(images)


def _field(layout: Layout, field: str | None) -> int:
    """The named part of the observation, or else its largest image, or else its largest part."""
    specs = layout.specs
    leaves = [i for i in layout.under("observation") if not specs[i].is_text and specs[i].size]
    names = [layout.names[i].removeprefix("observation/") for i in leaves]
    if field in names:
        return leaves[names.index(field)]
    if field is not None or not leaves:
        raise ValueError(f"the observation has no numeric field {field!r}; it has {names}")
    return max(leaves, key=lambda i: (_is_image(specs[i].shape), specs[i].size))


def _is_image(shape: tuple[int, ...], least: int = _LEAST_SIDE) -> bool:
    return 2 <= len(shape) <= 4 and sorted(shape)[-2] >= least


def _pixels(images: Array) -> Array:
    """Grey or RGB bytes. Of a stack of frames, the newest."""
    if images.ndim == 5:
        images = images[:, -1]
    if images.ndim == 4 and images.shape[1] < min(images.shape[2:]):
        images = np.moveaxis(images, 1, -1)
    if images.ndim == 4 and images.shape[-1] != 3:
        images = images[..., -1]
    return images if images.dtype == np.uint8 and images.max() > 15 else _scaled(images, None)


def _scaled(values: Array, axis: int | None) -> Array:
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, span = values.min(axis), np.ptp(values, axis)
    return np.array(255 * ((values - low) / np.where(span, span, 1)), np.uint8)
