"""Pictures of episodes' returns, and of who took part when."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from trajectory_tools.analysis.figures import MOST_NAMES, Figure, NumberedEpisodes, text
from trajectory_tools.schema.rows import ENDS
from trajectory_tools.schema.specs import Array
from trajectory_tools.sources.source import Source
from trajectory_tools.store import episodes

_MOST_LINES = 10
_SMOOTHED_FROM = 40
_COLORS = {"terminated": "C0", "truncated": "C1", "unfinished": "0.7"}


class _Episode(Protocol):
    @property
    def length(self) -> int: ...

    @property
    def returns(self) -> Mapping[Hashable, float]: ...


@runtime_checkable
class RunResult(Protocol):
    """What a driver's `run` returns."""

    @property
    def finished(self) -> Sequence[_Episode]: ...


class _Curve(NamedTuple):
    numbers: Array
    returns: Array
    lengths: Array


def returns(source: Source | RunResult) -> Figure:
    """Plots the return and the length of each whole episode, by agent.

    Args:
        source: Buffers, files, a `Part` of them, or a run's `Result`. A result's lengths are in
            environment steps, and the others' in the agent's own actions.

    Raises:
        ValueError: There is no whole episode.
    """
    if isinstance(source, RunResult):
        unit, curves = "environment steps", _curves_of_result(source)
    else:
        unit, curves = "actions", _curves_of_source(source)
    if not curves:
        raise ValueError("there is no whole episode to plot. Collect for longer.")
    figure = Figure((9, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for axes, label in ((top, "return"), (bottom, f"length ({unit})")):
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
    draw = _draw_range if len(curves) > _MOST_LINES else _draw_curve
    for place, curve in enumerate(curves.values()):
        draw(top, curve.numbers, curve.returns, place, len(curves))
        draw(bottom, curve.numbers, curve.lengths, place, len(curves))
    if len(curves) > _MOST_LINES:
        top.set_title(f"Mean and range for each of {len(curves)} agents")
        _name_ticks(bottom.xaxis, list(curves), rotation=90)
        return figure
    title = "Whole episodes"
    if any(len(curve.numbers) >= _SMOOTHED_FROM for curve in curves.values()):
        title += ", and their moving mean"
    top.set_title(title)
    bottom.set_xlabel("episode")
    bottom.locator_params(axis="x", integer=True, min_n_ticks=1)
    names = [f" {text(agent)}" for agent in curves]  # A legend skips a leading underscore.
    figure.legend(top.get_legend_handles_labels()[0], names, loc="outside right upper")
    return figure


def _curves_of_result(result: RunResult) -> dict[Hashable, _Curve]:
    points: dict[Hashable, list[tuple[int, float, int]]] = {}
    for number, episode in enumerate(result.finished):
        for agent, total in episode.returns.items():
            points.setdefault(agent, []).append((number, total, episode.length))
    return {agent: _Curve(*np.array(points[agent]).T) for agent in points}


def _curves_of_source(source: Source) -> dict[Hashable, _Curve]:
    found, curves = NumberedEpisodes(source), {}
    for agent, lines in found.lines.items():
        whole = np.flatnonzero(episodes.is_whole(lines))
        whole = whole[np.argsort(found.numbers[agent][whole], kind="stable")]
        if len(whole):
            curves[agent] = _Curve(
                found.numbers[agent][whole], lines["total_reward"][whole], lines["length"][whole]
            )
    return curves


def _draw_range(axes: Axes, x: Array, y: Array, place: int, count: int) -> None:
    axes.plot([place, place], [y.min(), y.max()], "C0", alpha=0.4)
    axes.plot(place, y.mean(), "C0.")


def _draw_curve(axes: Axes, x: Array, y: Array, place: int, count: int) -> None:
    color, style = f"C{place}", ".-"
    if len(y) >= _SMOOTHED_FROM:
        axes.plot(x, y, ".", color=color, alpha=0.25, markersize=3, rasterized=True)
        span = max(len(y) // 20, 10)
        x, y = (np.convolve(values, np.ones(span) / span, "valid") for values in (x, y))
        style = "-"
    # Agents often share a reward. Lines get thinner, so that none hides another.
    width = 1.2 + (count - 1 - place) * min(1.6, 6 / count)
    axes.plot(x, y, style, color=color, lw=width, label=str(place))


def timeline(source: Source, episode: int = 0) -> Figure:
    """Plots when each agent of an episode was alive, how its part ended, and any turns it took.

    Args:
        source: Buffers, a path, `Files`, or a `Part` of any of them.
        episode: The episode's number, from 0 for the oldest. -1 is the last.
    """
    found = NumberedEpisodes(source)
    number = found.number(episode)
    parts = {agent: lines[found.numbers[agent] == number] for agent, lines in found.lines.items()}
    parts = {agent: lines for agent, lines in parts.items() if len(lines)}
    figure = Figure((9, 1.5 + 0.3 * min(len(parts), MOST_NAMES)), layout="constrained")
    axes, has_turns = figure.subplots(), False
    for place, (agent, lines) in enumerate(parts.items()):
        for line in lines:
            start, span = 0, line["length"]
            if line["id"] >= 0:  # A driver's rows know their environment step.
                start, span = line["first_step"], line["last_step"] - line["first_step"]
            axes.barh(place, span, 0.7, left=start, color=_COLORS[_ending(line)])
            if span > line["length"] > 0:
                turns = line["first_row"] + np.arange(line["length"])
                steps = found.rows_at(agent, line["stream"], turns).row_info["step"]
                axes.plot(steps + 0.5, np.full(len(steps), place), "k.")
                has_turns = True
    _name_ticks(axes.yaxis, list(parts))
    title = f"Episode {number}, with a dot for each turn" if has_turns else f"Episode {number}"
    is_from_driver = all((lines["id"] >= 0).all() for lines in parts.values())
    unit = "environment step" if is_from_driver else "the agent's own step"
    axes.set(title=title, xlabel=unit, xlim=(0, None), ylim=(len(parts) - 0.5, -0.5))
    axes.locator_params(axis="x", integer=True)
    keys = [Patch(color=color, label=name) for name, color in _COLORS.items()]
    figure.legend(handles=keys, loc="outside right upper")
    return figure


def _ending(line: Array) -> str:
    if not line["last_flags"] & ENDS:
        return "unfinished"
    return "terminated" if episodes.is_terminated(line) else "truncated"


def _name_ticks(axis: Any, agents: list[Hashable], **style: Any) -> None:
    ticks = range(0, len(agents), -(-len(agents) // MOST_NAMES))
    axis.set_ticks(ticks, [text(agents[i]) for i in ticks], **style)
