"""Adding to buffers, and sampling from them."""

from collections.abc import Iterator

from benchmarks import atari
from benchmarks.case import Case, entry
from benchmarks.data import Workload

FEW_ROWS = 5000
_HAND = "peers.by_hand"


def _while_adding(load: Workload) -> str:
    return f"while adding to {load.capacity:,} rows"


def add(small: Workload, image: Workload) -> Iterator[Case]:
    # A short ring, because every peer has to wrap it one row at a time.
    load = small.one_lane().resized(small.capacity // 100)
    peers = [
        *(entry(f"peers.{p}.add", load=load) for p in ("cpprb", "flashbax", "torchrl", "reverb")),
        entry("peers.tf_agents_buffers.add_in_python", "PyUniform", load=load),
        entry(f"{_HAND}.arrays.add", "NumPy", load=load),
    ]
    yield Case("Add one small row", "calls/s", 2, [entry("ours.buffers.add", load=load)], peers)


def transitions(small: Workload, image: Workload) -> Iterator[Case]:
    for load, live in ((small, False), (small, True), (small.resized(FEW_ROWS), True)):
        peers = [
            entry("peers.cpprb.transitions", load=load, live=live),
            entry(f"{_HAND}.arrays.transitions", "NumPy", load=load, live=live),
        ]
        if not live:
            peers.append(entry("peers.flashbax.windows", load=load, length=2))
            peers.append(entry("peers.torchrl.transitions", load=load))
        yield Case(
            f"Sample transitions, {_while_adding(load)}" if live else "Sample transitions",
            "batches/s",
            2,
            [entry("ours.buffers.transitions", load=load, live=live)],
            peers,
            entry("limits.arrays.gather", "bare gather", load=load),
        )


def windows(small: Workload, image: Workload) -> Iterator[Case]:
    for load, length, target in ((small, 16, 2), (image, 5, 1.2)):
        options = {"load": load, "length": length}
        peers = [entry(f"peers.{peer}.windows", **options) for peer in ("flashbax", "torchrl")]
        yield Case(
            f"Sample {load.name} windows of {length}",
            "batches/s",
            target,
            [entry("ours.buffers.windows", **options)],
            [*peers, entry(f"{_HAND}.arrays.windows", "NumPy", **options)],
            entry("limits.arrays.gather", "bare gather", **options),
        )


def _datasets(small: Workload, image: Workload, in_graph: bool) -> Iterator[Case]:
    few = small.resized(FEW_ROWS)
    for load, length, live in (
        (small, 16, False),
        (image, 5, False),
        (small, 2, True),
        (few, 2, True),
    ):
        options = {"load": load, "length": length, "in_graph": in_graph}
        # As we do, a peer may draw ahead until a hundredth of the rows are new.
        most = min(load.capacity // 100 // load.lanes, 64 if load.name == "small" else 8)
        function, kind = ("arrays", "NumPy") if live else ("variables", "variables")
        peers = [
            entry("peers.tf_agents_buffers.dataset", "TFUniform", live=live, **options),
            entry(f"{_HAND}.datasets.{function}", f"tf.data over {kind}", together=1, **options),
            entry(
                f"{_HAND}.datasets.{function}",
                f"tf.data over {kind}, in blocks",
                together=most,
                **options,
            ),
        ]
        if load is few and not in_graph:
            peers.append(entry("peers.reverb.dataset", "unfiltered", load=load, length=length))
        title = f"tf.data {'in `tf.function`' if in_graph else 'with `next`'}, "
        title += f"{load.name} windows of {length}" + (f", {_while_adding(load)}" if live else "")
        ours = [entry("ours.buffers.dataset", live=live, **options)]
        limit = entry("limits.tensors.constant", "constant dataset", live=live, **options)
        if not in_graph:  # Our `next` passes tf.data by, and so may a peer.
            shape = {"load": load, "length": length}
            peers.append(entry(f"{_HAND}.datasets.converted", "NumPy", live=live, **shape))
            limit = entry("limits.arrays.gather", "bare gather", **shape)
        yield Case(title, "batches/s", 2 if in_graph else 1.5, ours, peers, limit)


def datasets_in_graph(small: Workload, image: Workload) -> Iterator[Case]:
    return _datasets(small, image, in_graph=True)


def datasets_with_next(small: Workload, image: Workload) -> Iterator[Case]:
    return _datasets(small, image, in_graph=False)


def rebuilding(small: Workload, image: Workload) -> Iterator[Case]:
    options = {"load": small, "length": 2}
    ours = [entry("ours.buffers.rebuilt", **options)]
    peers = [entry(f"{_HAND}.datasets.rebuilt", "tf.data over NumPy", **options)]
    yield Case("Build a dataset again, and take a batch", "datasets/s", 2, ours, peers)


def priorities(small: Workload, image: Workload) -> Iterator[Case]:
    # TorchRL's sum tree is a compiled extension that does not load with the pinned PyTorch.
    for load in (small, small.resized(FEW_ROWS)):
        title = f"Prioritised batch and update, {_while_adding(load)}"
        ours = [
            entry("ours.buffers.prioritised", setup, load=load, interface=interface)
            for setup, interface in (("NumPy", "sample"), ("tf.data with `next`", "next"))
        ]
        peers = [entry(f"peers.{peer}.prioritised", load=load) for peer in ("cpprb", "flashbax")]
        limit = entry("limits.arrays.gather", "bare gather", load=load)
        yield Case(title, "batches/s", 1.5, ours, peers, limit)
    yield Case(
        f"Prioritised batch and update, {_while_adding(small)}, tf.data in `tf.function`",
        "batches/s",
        1.5,
        [entry("ours.buffers.prioritised", load=small, interface="function")],
        [entry("peers.cpprb.prioritised", "as arguments", load=small, in_graph=True)],
        entry(
            "limits.tensors.constant",
            "constant dataset",
            load=small,
            length=2,
            in_graph=True,
            live=True,
        ),
    )


def compressed(small: Workload, image: Workload) -> Iterator[Case]:
    """The peers are slow to fill, so they hold only the recording. Fewer rows can only help."""
    for shape, rows in ((atari.SMALL, small.capacity // 5), (atari.SCREEN, small.capacity // 50)):
        options = {"game": "ms_pacman", "shape": shape}
        atari.frames(**options)  # The peers' environments cannot record them.
        ours = [
            entry(f"ours.compressed.{function}", setup, rows=rows, **options)
            for setup, function in (("NumPy", "sample"), ("tf.data with `next`", "dataset"))
        ]
        peers = [
            entry("peers.torchrl_compressed.sample", f"{threads=}", threads=threads, **options)
            for threads in (1, 2)
        ]
        peers.append(entry(f"{_HAND}.compressed.sample", "a list and Zstandard", **options))
        title = f"Stacks of compressed {'x'.join(map(str, shape))} frames"
        yield Case(title, "batches/s", 2, ours, peers)
