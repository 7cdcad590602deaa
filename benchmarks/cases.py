"""The thirteen rows of the benchmark: who competes in each case, and what we aim for."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchmarks import data
from benchmarks.data import Workload

MEMORY_ROW = 12

# The name and the environment of the process that runs each module.
CONTESTANTS = {
    "ours": ("ours", None),
    "limits": ("limit", None),
    "peers.cpprb": ("cpprb", None),
    "peers.flashbax": ("Flashbax", "flashbax"),
    "peers.reverb": ("Reverb", "reference"),
    "peers.tf_agents_buffers": ("TF-Agents", None),
    "peers.tf_agents_collect": ("TF-Agents", None),
    "peers.tf_agents_files": ("TF-Agents", "reference"),
    "peers.torchrl": ("TorchRL", "torchrl"),
}


@dataclass(frozen=True)
class Entry:
    """One contestant in one set-up: a function that returns `Work`, and its options."""

    contestant: str
    venv: str | None
    setup: str
    function: str
    options: dict

    @property
    def name(self) -> str:
        return f"{self.contestant}: {self.setup}" if self.setup else self.contestant


@dataclass(frozen=True)
class Case:
    """`target` is a ratio to the best peer, or to the limit. Longer rounds are also fewer."""

    title: str
    unit: str
    target: float
    ours: list[Entry]
    peers: list[Entry] = field(default_factory=list)
    limit: Entry | None = None
    against_limit: bool = False
    lower_is_better: bool = False
    round_length: float = 1
    row: int = 0

    @property
    def entries(self) -> list[Entry]:
        return [*self.ours, *self.peers, *([self.limit] if self.limit else [])]


def entry(function: str, setup: str = "", **options: object) -> Entry:
    process = next(value for key, value in CONTESTANTS.items() if function.startswith(f"{key}."))
    return Entry(*process, setup, function, options)


def collect_with_policies(small: Workload, image: Workload) -> Iterator[Case]:
    peer = "peers.tf_agents_collect"
    for copies in (1, 32):
        ours = [
            entry("ours.collect.with_policies", method, copies=copies, method=method)
            for method in ("run", "collect_step")
        ]
        peers = [
            entry(f"{peer}.fused", "one function", copies=copies, xla=False),
            entry(f"{peer}.fused", "one function, XLA policies", copies=copies, xla=True),
        ]
        if copies == 1:
            peers.append(entry(f"{peer}.per_policy", "a function per policy", copies=copies))
        limit = entry("limits.collect.policy_call", "one XLA call", copies=copies)
        yield Case(f"Collect, 4 DQN policies, {copies} env", "ticks/s", 2, ours, peers, limit)


def collect_at_random(small: Workload, image: Workload) -> Iterator[Case]:
    for copies, workers, target in ((1, 0, 0.85), (8, 0, 0.85), (16, 2, 1.6 * 0.85)):
        ours = [
            entry("ours.collect.spread", f"{state=}", copies=copies, workers=workers, state=state)
            for state in (True, False)
        ]
        limit = entry("limits.collect.spread", "bare environment", copies=copies)
        title = f"Collect simple_spread, {copies} env, {workers} workers"
        yield Case(title, "steps/s", target, ours, limit=limit, against_limit=True)


def add(small: Workload, image: Workload) -> Iterator[Case]:
    # A short ring, because every peer has to wrap it one row at a time.
    load = small.one_lane().resized(small.capacity // 100)
    peers = [
        *(entry(f"peers.{p}.add", load=load) for p in ("cpprb", "flashbax", "torchrl", "reverb")),
        entry("peers.tf_agents_buffers.add", "TFUniform", load=load),
        entry("peers.tf_agents_buffers.add_in_python", "PyUniform", load=load),
    ]
    limit = entry("limits.arrays.add", "bare assignments", load=load)
    ours = [entry("ours.buffers.add", load=load)]
    yield Case("Add one small row", "calls/s", 3, ours, peers, limit)


def _sampling(title: str, target: float, work: str, peers: tuple[str, ...], **options) -> Case:
    return Case(
        title,
        "batches/s",
        target,
        [entry(f"ours.buffers.{work}", **options)],
        [entry(f"peers.{peer}.{work}", **options) for peer in peers],
        entry("limits.arrays.gather", "bare gather", **options),
    )


def transitions(small: Workload, image: Workload) -> Iterator[Case]:
    peers = "cpprb", "flashbax", "torchrl"
    yield _sampling("Sample small transitions", 2, "transitions", peers, load=small)


def windows(small: Workload, image: Workload) -> Iterator[Case]:
    for load, length, target in ((small, 16, 2), (image, 5, 1.2)):
        title = f"Sample {load.name} windows of {length}"
        yield _sampling(title, target, "windows", ("flashbax", "torchrl"), load=load, length=length)


def _datasets(small: Workload, image: Workload, target: float, in_graph: bool) -> Iterator[Case]:
    shapes = (small, 2, False), (small, 16, False), (small, 2, True), (image, 5, False)
    for index, (load, length, live) in enumerate(shapes):
        options = {"load": load, "length": length, "in_graph": in_graph, "live": live}
        peers = [entry("peers.tf_agents_buffers.dataset", "TFUniform, batched filter", **options)]
        if index == 0 and not in_graph:
            held = load.resized(load.capacity // 100)
            peers.append(entry("peers.reverb.dataset", "unfiltered", load=held, length=length))
        title = f"tf.data {'in a tf.function' if in_graph else 'with next'}, {load.name} {length}"
        yield Case(
            title + (", adding between batches" if live else ""),
            "batches/s",
            target,
            [entry("ours.buffers.dataset", **options)],
            peers,
            entry("limits.tensors.constant", "constant dataset", **options),
        )


def datasets_in_graph(small: Workload, image: Workload) -> Iterator[Case]:
    return _datasets(small, image, 2, in_graph=True)


def datasets_with_next(small: Workload, image: Workload) -> Iterator[Case]:
    return _datasets(small, image, 1.5, in_graph=False)


def priorities(small: Workload, image: Workload) -> Iterator[Case]:
    # TorchRL's sum tree is a compiled extension that does not load with the pinned PyTorch.
    peers = "cpprb", "flashbax"
    yield _sampling("Prioritised sample and update, small", 4, "prioritised", peers, load=small)


def write_files(small: Workload, image: Workload) -> Iterator[Case]:
    for full, target in ((small, 20), (image, 4)):
        load = full.resized(full.capacity // 10)
        yield Case(
            f"Write TFRecord, {load.name}",
            "rows/s",
            target,
            [entry(f"ours.files.{name}", name, load=load) for name in ("export", "writer")],
            [entry("peers.tf_agents_files.write", "TFRecordObserver", load=load)],
            entry("limits.tensors.write", "records already encoded", load=load),
        )


def read_files(small: Workload, image: Workload) -> Iterator[Case]:
    for full, target in ((small, 10), (image, 4)):
        load = full.one_lane().resized(full.capacity // 10)
        ours = [
            entry(f"ours.files.{name}", f"{label} of {whose} files", load=load, own=whose == "our")
            for whose in ("our", "TF-Agents'")
            for name, label in (("read", "load"), ("rows", "rows"), ("blocks", "blocks of rows"))
        ]
        peers = [
            entry("peers.tf_agents_files.read", order, load=load, parallel_reads=reads)
            for order, reads in (("in order", 1), ("interleaved", None))
        ]
        limit = entry("limits.tensors.read", "records left encoded", load=load)
        title = f"Read TFRecord, {load.name}"
        yield Case(title, "rows/s", target, ours, peers, limit, round_length=1.25)


def windows_from_files(small: Workload, image: Workload) -> Iterator[Case]:
    for load, length, target in ((small, 8, 200), (image, 4, 25)):
        options = {"load": load.one_lane(), "length": length}
        yield Case(
            f"Windows from files, {load.name} {length}",
            "windows/s",
            target,
            [entry("ours.files.windows", "in memory", **options)],
            [
                entry("peers.tf_agents_files.windows", setup, tuned=tuned, **options)
                for setup, tuned in (
                    ("parallel, batched filter", True),
                    ("filter per window", False),
                )
            ],
            entry("limits.arrays.gather_windows", "bare gather", **options),
            round_length=2.5,
        )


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


ROWS = {
    1: collect_with_policies,
    2: collect_at_random,
    3: add,
    4: transitions,
    5: windows,
    6: datasets_in_graph,
    7: datasets_with_next,
    8: priorities,
    9: write_files,
    10: read_files,
    11: windows_from_files,
    MEMORY_ROW: memory,
    13: growth,
}


def of_row(row: int, shrink: int) -> list[Case]:
    """The cases of a row, with the stored data divided by `shrink`."""
    small, image = (load.resized(load.capacity // shrink) for load in (data.SMALL, data.IMAGE))
    return [replace(case, row=row) for case in ROWS[row](small, image)]
