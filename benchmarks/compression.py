"""The memory of a million Atari frames with `compress=True`.

Memory is the growth of the resident size while a buffer is filled, turned by a tenth more, and
sampled. Its frames are a recording of 20,000, replayed in a cycle. Each frame is compressed by
itself against a dictionary of 32 others, so the repeats help on one frame in 600.
"""

from statistics import median

from benchmarks import atari, harness
from benchmarks.case import Case, Entry

MILLION, TURNS, MOST_BYTES = 1_000_000, 1.1, 1e9


def _memory_case(games: tuple[str, ...], rows: int) -> Case:
    """One process a game, so that none is given memory that another has freed."""
    entries = [
        Entry(
            game, None, "", "ours.compressed.memory", {"game": game, "rows": rows, "turns": TURNS}
        )
        for game in games
    ]
    return Case("memory", "bytes a row", MOST_BYTES / MILLION, entries, lower_is_better=True)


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


if __name__ == "__main__":
    for game in atari.GAMES:
        atari.frames(game, atari.SMALL)
    raise SystemExit(not _print_memory(MILLION))
