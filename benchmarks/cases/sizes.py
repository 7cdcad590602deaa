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
            f"Memory, {load.capacity:,} {kind} (at most {allowed:,.0f})",
            "bytes/row",
            own / allowed,
            [entry("ours.buffers.memory", load=load, stacks=stacks)],
            [] if stacks else [entry("peers.cpprb.memory", "next_of", load=load)],
            entry("limits.arrays.memory", "the rows' own bytes", load=load),
            against_limit=True,
            lower_is_better=True,
        )


def _growth(title: str, unit: str, target: float, base: Entry, **grown: object) -> Case:
    ours = replace(base, options=base.options | grown)
    limit = replace(base, contestant="ours at the smaller size")
    return Case(f"Growth, {title}", unit, target, [ours], limit=limit, against_limit=True)


def growth(small: Workload, image: Workload) -> Iterator[Case]:
    load = replace(small, lanes=64)
    base = entry("ours.buffers.transitions", load=load)
    yield _growth("10x the rows", "batches/s", 1 / 1.5, base, load=load.resized(10 * load.capacity))
    base = entry("ours.buffers.episodes_while_adding", load=load.resized(load.capacity // 10))
    grown = load.resized(10 * load.capacity)
    yield _growth("100x the rows, Episodes after each tick", "batches/s", 1 / 1.5, base, load=grown)
    base = entry("ours.collect.many_agents", agents=4)
    yield _growth("4 to 40 agents", "agent steps/s", 1, base, agents=40)
    base = entry("ours.files.shards", load=small.one_lane(), count=10)
    yield _growth("10 to 100 shards", "shards/s", 1, base, count=100)
