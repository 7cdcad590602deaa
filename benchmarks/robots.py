"""Rows A to E: shuffled windows from image datasets that do not fit in memory, beside tf.data."""

import argparse
import json
import subprocess
import sys
import tempfile
from statistics import median

from benchmarks import robot_data, venvs
from benchmarks.robot_pipelines import BATCH_SIZE, FIRST_BATCHES

SHUFFLED = 10_000


def run(cache: str, **options) -> dict:
    """Each measurement has a process of its own, so that it starts cold and its peak is its own."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.robot_pipelines", json.dumps(options)],
        cwd=venvs.ROOT,
        env=venvs.variables(None) | {"TRAJECTORY_TOOLS_CACHE": cache},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    found = json.loads(done.stdout.splitlines()[-1])
    if not found["is_sound"]:
        raise RuntimeError(f"{options} gave windows that are not consecutive steps of one episode")
    return found


def compare(name: str, size: int | None, rounds: int) -> list[str]:
    shape, shared = robot_data.SHAPES[name], {"path": str(robot_data.folder(name)), "size": size}
    entries = {"ours": {"pipeline": "ours"}, "tf.data": {"pipeline": "octo", "shuffled": SHUFFLED}}
    if size is None:
        steps = shape.episodes * shape.steps
        entries["tf.data, all steps shuffled"] = entries["tf.data"] | {"shuffled": steps}
    elif 2 * size == shape.height == shape.width:
        entries["tf.data, decoded at half scale"] = entries["tf.data"] | {"ratio": 2}
    results: dict[str, list[dict]] = {entry: [] for entry in entries}
    with tempfile.TemporaryDirectory() as cache:
        run(cache, **shared, pipeline="ours")  # Compiles our loops, and reads the files once.
        with tempfile.TemporaryDirectory() as empty:
            unindexed = run(empty, **shared, pipeline="ours")
        for number in range(rounds):
            for entry in list(entries)[:: -1 if number % 2 else 1]:
                results[entry].append(run(cache, **shared, **entries[entry]))
    if len({str(found["shape"]) for runs in results.values() for found in runs}) > 1:
        raise RuntimeError("the contestants' batches differ in shape")
    best = [max(results[peer][i]["rate"] for peer in list(entries)[1:]) for i in range(rounds)]
    ratios = [found["rate"] / rate for found, rate in zip(results["ours"], best)]
    uniform = shape.episodes * (1 - (1 - 1 / shape.episodes) ** (FIRST_BATCHES * BATCH_SIZE))
    title = f"{shape.height}x{shape.width} {shape.encoding.upper()}, episodes of {shape.steps:,}"
    title += f", at {size}x{size}" if size else ""
    lines = []
    for entry, runs in (results | {"ours, building the index": [unindexed]}).items():
        middle = {key: median(found[key] for found in runs) for key in runs[0] if key != "shape"}
        ratio = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(
            f"| {title} | {entry} | {middle['rate']:,.0f} | {ratio if entry == 'ours' else ''} | "
            f"{middle['memory'] / 1e9:.2f} | {middle['episodes']:,.0f} of {uniform:,.0f} | "
            f"{middle['first_batch']:.1f} |"
        )
    return lines


def main() -> None:
    cases = {"A": ("robot", None), "B": ("robot", 128), "long": ("long", None)}
    cases |= {"long-resized": ("long", 224), "png": ("png", None)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robots", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=f"some of {list(cases)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| Frames | Pipeline | Windows a second | Ratio to the best peer | Peak GB above the "
        f"imports | Episodes in {FIRST_BATCHES} batches, of a uniform draw's | Seconds to the "
        "first batch |\n|---|---|---|---|---|---|---|"
    )
    for case in options.cases:
        print("\n".join(compare(*cases[case], options.rounds)), flush=True)


if __name__ == "__main__":
    main()
