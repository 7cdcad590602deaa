"""Row F: the memory of a million Atari frames with `compress=True`, and the speed of sampling.

Memory is the growth of the resident size while a buffer is filled, turned by a tenth more, and
sampled. Its frames are a recording of 20,000, replayed in a cycle. Each frame is compressed by
itself against a dictionary of 32 others, so the repeats help on one frame in 600.
"""

import argparse
from statistics import median

from benchmarks import atari, harness, report
from benchmarks.case import Case, Entry
from trajectory_tools.store.helper import cores

MILLION, TURNS, MOST_BYTES = 1_000_000, 1.1, 1e9
SPEED_TARGET = 2
# The peer is slow to fill, so it holds only the recording. Fewer rows can only help it.
ROWS = {atari.SMALL: 200_000, atari.SCREEN: 20_000, atari.LARGE: 20_000}
INTERFACES = {"NumPy": "sample", "tf.data": "dataset", "tf.data in tf.function": "dataset_in_graph"}
SAMPLED = [
    *((game, atari.SMALL) for game in ("pong", "ms_pacman")),
    ("ms_pacman", atari.SCREEN),
    ("ms_pacman", atari.LARGE),
]


def _memory_case(games: tuple[str, ...], rows: int) -> Case:
    """One process a game, so that none is given memory that another has freed."""
    entries = [
        Entry(
            game, None, "", "ours.compressed.memory", {"game": game, "rows": rows, "turns": TURNS}
        )
        for game in games
    ]
    return Case("memory", "bytes a row", MOST_BYTES / MILLION, entries, lower_is_better=True)


def _sampling_case(game: str, shape: tuple[int, ...]) -> Case:
    options = {"game": game, "shape": shape}
    ours = [
        Entry("ours", None, setup, f"ours.compressed.{function}", options | {"rows": ROWS[shape]})
        for setup, function in INTERFACES.items()
    ]
    peers = [
        Entry(
            "TorchRL",
            "torchrl",
            f"{'a' if dictionary else 'no'} dictionary, threads={threads}",
            "peers.torchrl_compressed.sample",
            options | {"dictionary": dictionary, "threads": threads},
        )
        for dictionary in (False, True)
        for threads in sorted({1, cores()})
    ]
    title = f"DQN batches of {game}, {'x'.join(map(str, shape))}"
    return Case(title, "batches/s", SPEED_TARGET, ours, peers, group="compressed")


def _print_memory(rows: int) -> bool:
    print(f"| Game | Resident MB for {rows:,} frames | Bytes a frame | Met |\n|---|---|---|---|")
    ((case, results),) = harness.run([_memory_case(atari.GAMES, rows)], rounds=1, seconds=0)
    for game, result in results.items():
        if result.error:
            print(f"| {game} | **failed** | | |\n{result.error}")
            continue
        size = median(result.values)
        met = "yes" if size <= case.target else "**no**"
        print(f"| {game} | {size * rows / 1e6:,.0f} | {size:,.0f} | {met} |", flush=True)
    return not any(result.error for result in results.values())


def _print_sampling(rounds: int, seconds: float) -> bool:
    runs = harness.run([_sampling_case(game, shape) for game, shape in SAMPLED], rounds, seconds)
    print(f"\n{report.markdown(report.summarise(runs))}")
    errors = [result.error for _, results in runs for result in results.values() if result.error]
    print(*errors, sep="\n")
    return not errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "sampling"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25)
    arguments = parser.parse_args()
    for game, shape in {*((game, atari.SMALL) for game in atari.GAMES), *SAMPLED}:
        atari.frames(game, shape)
    is_sound = True
    if arguments.only != "sampling":
        is_sound &= _print_memory(MILLION)
    if arguments.only != "memory":
        is_sound &= _print_sampling(arguments.rounds, arguments.seconds)
    raise SystemExit(not is_sound)


if __name__ == "__main__":
    main()
