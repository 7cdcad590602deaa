"""Pictures of observations."""

import io
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.patches import Rectangle
from PIL import Image

from trajectory_tools.analysis.figures import MOST_NAMES, Figure, Gif, NumberedEpisodes, text
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.sources.source import Source
from trajectory_tools.store import step_fields

_MOST_VALUES, _LEAST_SIDE = 16, 16


def window(
    source: Source,
    length: int = 8,
    *,
    agent: Hashable = None,
    episode: int | None = None,
    step: int | None = None,
    field: str | None = None,
) -> Figure:
    """Plots the rows up to an action, before and after `datasets.filter_episodes`.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        length: The number of rows, at most 64.
        agent: Whose rows to show. By default, the first agent in the episode.
        episode: The episode's number, from 0 for the oldest. By default, one that follows another.
        step: The number of the action within the episode. By default, an early one, so that the
            window reaches back into the episode before.
        field: A part of a dict observation, such as "camera/left". By default the largest image, or
            else the largest part.
    """
    length = whole_number("length", length, most=64)
    chosen = _choose(source, agent, episode)
    layout, episode_line = chosen.layout, chosen.line
    step = min((length - 1) // 2, int(episode_line["length"]) - 1) if step is None else step
    if not 0 <= step < episode_line["length"]:
        raise ValueError(f"this episode has {episode_line['length']} actions, so no step {step}")
    first, last = episode_line["first_row"], episode_line["first_row"] + step
    positions = np.arange(max(last - length + 1, 0), last + 1)
    block = chosen.rows_at(positions)
    raw = np.arange(last - length + 1, last + 1) - positions[0]
    start = first - positions[0]
    index = _field(layout, field)
    cells = block.leaves[index]
    if is_image := _is_image(cells.shape[1:]):
        cells = _pixels(cells)
    else:  # Each value gets its own scale, so that small ones show too.
        values = cells.reshape(len(cells), -1).astype(float)
        varied = np.argsort(np.ptp(values, axis=0) == 0, kind="stable")[:_MOST_VALUES]
        cells = _scaled(values[:, np.sort(varied)], 0)[:, :, None]
    step_types = layout.unflatten(block.leaves).step_type
    figure = Figure((max(1.2 * length, 6), 4.8), layout="constrained")
    name = text(layout.names[index])
    figure.suptitle(f"{text(chosen.agent)}: episode {chosen.number}, step {step}, {name}")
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
            axes.set_title(
                f"row {positions[row]}\n{step_fields.WORDS.get(step_types[row], '?')}", fontsize=9
            )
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
    """Plots evenly spaced image observations of an episode, from its first to its last.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        episode: The episode's number, from 0 for the oldest. -1 is the last.
        agent: Whose observations to show. By default, the first agent in the episode.
        frames: The most images to show.
        field: A part of a dict observation, such as "camera/left". By default, the largest image.

    Raises:
        ValueError: The field is not an image.
    """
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
    """Makes an animation of an episode's image observations.

    Args:
        source, episode, agent, field: As for `plots.filmstrip`.
        frames: The most images to show. A longer episode is thinned evenly.
        fps: Images a second, at most 50.
    """
    if not 0 < fps <= 50:
        raise ValueError(f"fps must be above 0 and at most 50, found {fps}")
    images = _film(source, agent, episode, frames, field)[2]
    zoom = max(160 // max(images.shape[1:3]), 1)
    first, *rest = map(Image.fromarray, images.repeat(zoom, 1).repeat(zoom, 2))
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return Gif(file.getvalue())


class _Chosen(NamedTuple):
    """One agent's part in one episode."""

    found: NumberedEpisodes
    agent: Hashable
    number: int
    line: Array

    @property
    def layout(self) -> Layout:
        return self.found.series[self.agent].layout

    def rows_at(self, positions: Array) -> Block:
        return self.found.rows_at(self.agent, int(self.line["stream"]), positions)


def _choose(source: Source, agent: Hashable, episode: int | None) -> _Chosen:
    """By default, the first agent that is in the episode, and an episode that follows another."""
    found = NumberedEpisodes(source)
    agents = list(found.lines)
    if agent is not None and agent not in agents:
        raise ValueError(f"there is no agent {agent!r}; there are {agents[:MOST_NAMES]}")
    number = found.number(episode or 0)
    for name in agents if agent is None else [agent]:
        lines, numbers = found.lines[name], found.numbers[name]
        fitting = np.flatnonzero(lines["length"] > 0 if episode is None else numbers == number)
        if len(fitting):
            best = fitting[np.argmax(lines["first_row"][fitting] > 0) if episode is None else 0]
            return _Chosen(found, name, int(numbers[best]), lines[best])
    raise ValueError(f"agent {agent!r} has no part in episode {number}")


def _film(
    source: Source, agent: Hashable, episode: int, frames: int, field: str | None
) -> tuple[str, Array, Array]:
    frames = whole_number("frames", frames)
    chosen = _choose(source, agent, episode)
    layout, episode_line = chosen.layout, chosen.line
    index = _field(layout, field)
    name, spec = layout.names[index], layout.specs[index]
    if not _is_image(spec.shape, 1 if field else _LEAST_SIDE):
        raise ValueError(f"expected image observations, and {name!r} is {spec}")
    rows = int(episode_line["rows"])
    steps = np.linspace(0, rows - 1, min(frames, rows)).round().astype(int)
    images = chosen.rows_at(episode_line["first_row"] + steps).leaves[index]
    has_other_channels = len(spec.shape) == 3 and min(spec.shape[0], spec.shape[2]) not in (1, 3)
    title = f"{text(chosen.agent)}: episode {chosen.number}"
    if has_other_channels:
        title += ", last channel only"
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
