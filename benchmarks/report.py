"""Turns rounds into ratios, and ratios into Markdown and JSON."""

import os
import platform
from dataclasses import asdict
from statistics import median

from benchmarks.case import Case, Entry
from benchmarks.harness import Results


def _ratios(case: Case, ours: list[float], other: list[float]) -> list[float]:
    """Our advantage in each round: above 1 is better, for rates and for sizes."""
    pairs = zip(ours, other, strict=True)
    return [b / a if case.lower_is_better else a / b for a, b in pairs]


def _comparison(case: Case, entry: Entry, results: Results) -> dict:
    values = {name: result.values for name, result in results.items() if not result.error}
    best = min if case.lower_is_better else max
    peers = [peer.name for peer in case.peers if peer.name in values]
    peer = best(peers, key=lambda name: median(values[name]), default=None)
    ours, limit = values.get(entry.name), values.get(case.limit.name) if case.limit else None
    baseline = limit if case.against_limit else values.get(peer)
    ratios = _ratios(case, ours, baseline) if ours and baseline else None
    has_limit = ours and limit and not case.against_limit
    return {
        "interface": entry.setup,
        "baseline": case.limit.name if case.against_limit else peer,
        "ratio": ratios and median(ratios),
        "spread": ratios and [min(ratios), max(ratios)],
        "met": ratios and median(ratios) >= case.target,
        "share_of_limit": median(_ratios(case, ours, limit)) if has_limit else None,
    }


def summarise(runs: list[tuple[Case, Results]]) -> dict:
    """Everything that was measured, as plain data."""
    return {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "cases": [
            {
                "group": case.group,
                "title": case.title,
                "unit": case.unit,
                "target": case.target,
                "comparisons": [_comparison(case, entry, results) for entry in case.ours],
                "results": {name: asdict(result) for name, result in results.items()},
            }
            for case, results in runs
        ],
    }


def _format(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _table(header: str, lines: list[list]) -> str:
    columns = header.split(", ")
    rows = [columns, ["---"] * len(columns), *lines]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in rows)


def _comparison_line(case: dict, line: dict) -> list:
    return [
        ", ".join(filter(None, [case["title"], line["interface"]])),
        line["baseline"] or "-",
        _format(line["ratio"], "{:.2f}x"),
        _format(line["spread"], "{0[0]:.2f} to {0[1]:.2f}"),
        _format(line["share_of_limit"], "{:.0%}"),
    ]


def _result_text(name: str, result: dict) -> str:
    if result["error"]:
        return f"{name} **failed**"
    text = f"{name} {median(result['values']):,.0f}"
    if result["delivery"] and result["delivery"].sound < 1:
        text += f" ({1 - result['delivery'].sound:.1%} of items cross an episode's end)"
    return text


def _detail_line(case: dict) -> list:
    met = [{True: "yes", False: "**no**", None: "-"}[line["met"]] for line in case["comparisons"]]
    medians = "; ".join(_result_text(*result) for result in case["results"].items())
    return [case["title"], f"{case['target']:.3g}x", ", ".join(met), case["unit"], medians]


def markdown(summary: dict) -> str:
    """The table of the speed page, then the targets and every contestant's median."""
    cases = summary["cases"]
    ratios = _table(
        "Work, Best peer, Ratio, Spread, Of the limit",
        [_comparison_line(case, line) for case in cases for line in case["comparisons"]],
    )
    details = _table("Work, Target, Met, Unit, Every contestant", list(map(_detail_line, cases)))
    return f"{ratios}\n\n{details}\n\n{summary['machine']}"
