"""Draws the pictures of choosing-a-view.md. Run it after a change to that page or to a view.

It runs the page's code, and each picture shows the `items` and `info` of the block above it.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trajectory_tools as tt

PAGE = Path(__file__).with_name("choosing-a-view.md")
BLOCK_OR_PICTURE = re.compile(r"^```python\n(.*?)^```|^!\[.*?\]\((.*?)\)", re.MULTILINE | re.DOTALL)
STEP_TYPES = ["FIRST", "MID", "LAST"]
MARGIN, GAP, WIDTH, HEIGHT, HEADING = 12, 14, 46, 40, 22

# The card has a colour of its own, so that it reads the same on a light page and a dark one.
STYLE = """<style>
text { font: 14px sans-serif; fill: #1f2328; text-anchor: middle }
.small { font-size: 10px }
.heading { font-size: 12px }
.key { font-size: 12px; text-anchor: start }
.card { fill: #f6f8fa; stroke: #d0d7de }
.terminated { fill: #b6dcfe; stroke: #2f6fab }
.truncated { fill: #ffd8a8; stroke: #b3621b }
.padding { fill: #ffffff; stroke: #6e7781; stroke-dasharray: 3 3 }
.plain { fill: none }
</style>"""
KEYS = {"terminated": "episode 1", "truncated": "episode 2", "padding": "padding"}


class Cell(NamedTuple):
    text: str
    look: str = "plain"
    note: str = ""


class Panel(NamedTuple):
    """Some columns under one heading, with a line of cells for each item."""

    heading: str
    lines: list[list[Cell]]
    cell_width: int = WIDTH

    @property
    def width(self) -> int:
        return max(len(self.lines[0]) * self.cell_width, 7 * len(self.heading))


def by_item(values: Any) -> np.ndarray:
    return np.reshape(values, (len(values), -1))


def steps(heading: str, values: Any, mask: Any = None, step_types: Any = None) -> Panel:
    """Observations or actions, whose number says which episode they are from."""
    values = by_item(values)
    lines: list[list[Cell]] = [[] for _ in values]
    for place, value in np.ndenumerate(values):
        look = "terminated" if value < 20 else "truncated"
        if value == 0 or (mask is not None and not mask[place]):
            look = "padding"
        note = "" if step_types is None else STEP_TYPES[by_item(step_types)[place]]
        lines[place[0]].append(Cell(str(value), look, note))
    return Panel(heading, lines)


def numbers(heading: str, values: Any) -> Panel:
    lines = [[Cell(f"{value:g}") for value in line] for line in by_item(values).astype(float)]
    return Panel(heading, lines, cell_width=22)


def panels_of(items: Any, info: Any) -> list[Panel]:
    if isinstance(items, tt.Transition):
        return [
            steps("observation", items.time_step.observation),
            steps("next observation", items.next_time_step.observation),
            numbers("reward", items.next_time_step.reward),
            numbers("discount", items.next_time_step.discount),
        ]
    if isinstance(items, tt.Chunk):
        return [
            steps("observation", items.observation, items.history_mask),
            numbers("history_mask", items.history_mask),
            steps("action", items.action, items.horizon_mask),
            numbers("horizon_mask", items.horizon_mask),
        ]
    if info is None:
        return [
            steps("observation", items.observation, step_types=items.step_type),
            numbers("action", items.action),
            numbers("reward", items.reward),
            numbers("discount", items.discount),
        ]
    panels = [
        steps("observation", items.observation, info.mask, items.step_type),
        numbers("info.mask", info.mask),
    ]
    if isinstance(info, tt.FutureInfo):
        return [*panels, numbers("info.returns", info.returns), steps("info.goal", info.goal)]
    return [*panels, numbers("discount", items.discount)]


def box(x: float, y: float, width: float, height: float, look: str) -> str:
    return f'<rect class="{look}" x="{x:g}" y="{y:g}" width="{width}" height="{height}" rx="4"/>'


def text(x: float, y: float, words: str, look: str = "value") -> str:
    return f'<text class="{look}" x="{x:g}" y="{y:g}">{words}</text>'


def draw_panel(panel: Panel, left: int) -> list[str]:
    middle = left + panel.width / 2
    shapes = [text(middle, MARGIN + 12, panel.heading, "heading")]
    for number, line in enumerate(panel.lines):
        top = MARGIN + HEADING + number * HEIGHT
        for column, cell in enumerate(line):
            x = middle + (column - (len(line) - 1) / 2) * panel.cell_width
            if cell.look != "plain":
                shapes.append(box(x - WIDTH / 2 + 2, top, WIDTH - 4, HEIGHT - 6, cell.look))
            shapes.append(text(x, top + (16 if cell.note else 22), cell.text))
            if cell.note:
                shapes.append(text(x, top + 29, cell.note, "small"))
    return shapes


def draw(panels: list[Panel]) -> str:
    shapes, left = [], MARGIN
    for panel in panels:
        shapes += draw_panel(panel, left)
        left += panel.width + GAP
    top = MARGIN + HEADING + len(panels[0].lines) * HEIGHT + 6
    used = {cell.look for panel in panels for line in panel.lines for cell in line}
    for number, look in enumerate(look for look in KEYS if look in used):
        x = MARGIN + 2 + number * 96
        shapes += [box(x, top, 14, 14, look), text(x + 19, top + 11, KEYS[look], "key")]
    width, height = left - GAP + MARGIN, top + 14 + MARGIN
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">'
    )
    card = box(0.5, 0.5, width - 1, height - 1, "card")
    return "\n".join([start, STYLE, card, *shapes, "</svg>\n"])


def pictures() -> dict[Path, str]:
    """What each picture's file should hold."""
    found, variables = {}, {}
    for code, name in BLOCK_OR_PICTURE.findall(PAGE.read_text("utf-8")):
        if code:
            exec(code, variables)
        else:
            found[PAGE.parent / name] = draw(panels_of(variables["items"], variables.get("info")))
    return found


if __name__ == "__main__":
    for path, picture in pictures().items():
        path.write_text(picture, "utf-8")
