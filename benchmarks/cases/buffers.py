"""Adding to buffers, and sampling from them."""

from collections.abc import Iterator

from benchmarks.case import Case, entry
from benchmarks.data import Workload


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
