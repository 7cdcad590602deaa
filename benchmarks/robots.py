"""Shuffled windows from image datasets that do not fit in memory, beside tf.data and Grain."""

import argparse
import contextlib
import tempfile
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks import robot_data
from benchmarks.case import Entry, entry
from benchmarks.harness import Worker
from benchmarks.robot_work import BATCH_SIZE, FIRST_BATCHES, Round, Start

CASES = {
    "jpeg": ("robot", None),
    "halved": ("robot", 128),
    "resized": ("long", 224),
    "png": ("png", None),
}
PEERS = {"tf.data": "peers.by_hand.robots.windows", "Grain": "peers.grain.windows"}
SECONDS = 3


class Comparison(NamedTuple):
    title: str
    uniform: float  # The episodes that a uniform draw's first batches would have.
    indexing_seconds: float  # To our first batch, with no index yet.
    starts: dict[str, Start]
    rounds: dict[str, list[Round]]
    limits: list[float]

    def rate(self, name: str) -> float:
        """A mean: a median would leave out the rounds in which a shuffle buffer is refilled."""
        return mean(one.rate for one in self.rounds[name])


def _build(worker: Worker, one: Entry) -> Start:
    return worker.ask("build", one.name, one.function, one.options)


def compare(name: str, size: int | None, rounds: int) -> Comparison:
    """Each contestant has a new process, so that it starts cold and its peak is its own."""
    shape, options = robot_data.SHAPES[name], {"path": str(robot_data.folder(name)), "size": size}
    for shard in Path(options["path"]).iterdir():
        shard.read_bytes()  # Into the page cache.
    with contextlib.ExitStack() as stack:
        indexes = stack.enter_context(tempfile.TemporaryDirectory())
        entries = {"ours": entry("ours.robots.windows", indexes=indexes, **options)}
        entries |= {peer: entry(function, **options) for peer, function in PEERS.items()}
        with contextlib.closing(Worker(entries["ours"])) as first:
            indexing = _build(first, entries["ours"])
        entries["limit"] = entry("limits.decoding.windows", **options)
        workers = {
            key: stack.enter_context(contextlib.closing(Worker(one)))
            for key, one in entries.items()
        }
        starts = {key: _build(workers[key], one) for key, one in entries.items()}
        del starts["limit"]
        if len({start.shape for start in starts.values()}) > 1:
            raise RuntimeError(f"the contestants' batches differ in shape: {starts}")
        results: dict[str, list] = {key: [] for key in entries}
        for number in range(rounds):
            for key in list(entries)[:: -1 if number % 2 else 1]:
                results[key].append(workers[key].ask("measure", entries[key].name, SECONDS))

    title = f"Shuffled windows from RLDS, {shape.height}x{shape.width} {shape.encoding.upper()}"
    title += f" resized to {size}x{size}" if size else ""
    uniform = shape.episodes * (1 - (1 - 1 / shape.episodes) ** (FIRST_BATCHES * BATCH_SIZE))
    limits = results.pop("limit")
    return Comparison(title, uniform, indexing.seconds, starts, results, limits)


def _summary(found: Comparison) -> str:
    best, ours = max(PEERS, key=found.rate), [one.rate for one in found.rounds["ours"]]
    ratios = [rate / other.rate for rate, other in zip(ours, found.rounds[best])]
    ratio, share = mean(ours) / found.rate(best), mean(ours) / mean(found.limits)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"| {found.title} | {best} | {ratio:.2f}x | {spread} | {share:.0%} |"


def _details(found: Comparison) -> list[str]:
    lines = []
    for name, start in found.starts.items():
        first = f"{start.seconds:.1f}"
        if name == "ours":
            first += f"; {found.indexing_seconds:.1f} building the index"
        lines.append(
            f"| {found.title} | {name} | {found.rate(name):,.0f} | "
            f"{found.rounds[name][-1].memory / 1e9:.2f} | "
            f"{start.episodes:,} of {found.uniform:,.0f} | {first} |"
        )
    return [*lines, f"| {found.title} | bare decoding | {mean(found.limits):,.0f} | | | |"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robots", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {list(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}; choose from {list(CASES)}")
    print("| Work | Best peer | Ratio | Spread | Of the limit |\n|---|---|---|---|---|")
    details = []
    for case in options.cases:
        found = compare(*CASES[case], options.rounds)
        print(_summary(found), flush=True)
        details += _details(found)
    print(
        "\n| Work | Pipeline | Windows a second | Peak GB above the imports | Episodes in "
        f"{FIRST_BATCHES} batches, of a uniform draw's | Seconds to the first batch |\n"
        "|---|---|---|---|---|---|"
    )
    print("\n".join(details))


if __name__ == "__main__":
    main()
