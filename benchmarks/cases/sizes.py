"""Memory, and how time grows with the size of the job."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import data
from benchmarks.case import Case, Entry, entry
from benchmarks.data import Workload


def memory(small: Workload, image: Workload) -> Iterator[Case]:
    atari = image.resized(small.capacity)
    for load, stacks in ((small, False), (image, False), (atari, True)):
        own = data.row_bytes(load)
        allowed = 7500 if stacks else 1.05 * own + 32
        kind = "frames with stacks, n-step and priorities" if stacks else f"{load.name} rows"
        yield Case(
            f"Memory, {load.capacity:,} {kind}",
            "bytes/row",
            own / allowed,
            [entry("ours.buffers.memory", load=load, stacks=stacks)],
            [] if stacks else [entry("peers.cpprb.memory", "next_of", load=load)],
            entry("limits.arrays.memory", "the rows' own bytes", load=load),
            against_limit=stacks,
            lower_is_better=True,
        )


def _beside_ourselves(title: str, target: float, base: Entry, **changed: object) -> Case:
    """The `base` names what the ratio is to."""
    ours = replace(base, setup="", options=base.options | changed)
    return Case(title, "a second", target, [ours], limit=base, against_limit=True)


def growth(small: Workload, image: Workload) -> Iterator[Case]:
    load = replace(small, lanes=64)
    grown = load.resized(10 * load.capacity)
    base = entry("ours.buffers.transitions", f"{load.capacity:,} rows", load=load)
    title = f"Sample transitions from {grown.capacity:,} rows"
    yield _beside_ourselves(title, 1 / 1.5, base, load=grown)
    load = load.resized(load.capacity // 10)
    base = entry("ours.buffers.episodes_while_adding", f"{load.capacity:,} rows", load=load)
    title = f"Sample an episode, while adding to {grown.capacity:,} rows"
    yield _beside_ourselves(title, 1 / 1.5, base, load=grown)


def learners(small: Workload, image: Workload) -> Iterator[Case]:
    base = entry("ours.learners.goals", "without goals", rows=small.capacity)
    for extra in ("`Goal`", "`Hindsight`"):
        yield _beside_ourselves(f"Transitions with {extra}", 1 / 1.5, base, extra=extra)
    base = entry(
        "ours.learners.stacked", "one buffer", agents=160, batch_size=256, in_one_buffer=True
    )
    yield _beside_ourselves("Joint transitions of 160 agents", 1 / 2, base, in_one_buffer=False)
