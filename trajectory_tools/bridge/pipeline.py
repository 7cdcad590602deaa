"""Hands feeds to tf.data.

A call from TensorFlow into Python costs as much as gathering many small batches. So one call draws
a block of batches, in memory that TensorFlow takes without a copy, and tf.data slices it. The block
carries a flag for each batch in that same shared memory; a store clears the flags to drop batches
that have gone out of date.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from trajectory_tools.bridge import callbacks
from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.bridge.tensors import spec_like
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.specs import Array, text_bytes
from trajectory_tools.store.helper import meanwhile
from trajectory_tools.store.store import Lease, locked
from trajectory_tools.views.feeds import Feed

MOST_BATCHES = 64
BLOCK_BYTES = 16 << 20
_OVERLAP_BYTES = 128 << 10  # Batches this large are gathered while the ones before are used.
_START_SECONDS = 1.0


def dataset(feeds: Feed | Mapping[Hashable, Feed], batch_size: int) -> tf.data.Dataset:
    """Yields `(items, info)`; for feeds by agent, both are dicts."""
    batch_size = whole_number("batch_size", batch_size)
    parts = [feeds] if isinstance(feeds, Feed) else list(feeds.values())
    empties: list[Any] = [feed.empty for feed in parts]
    flat: list[tuple[list[Array], Any]] = [optree.tree_flatten(empty) for empty in empties]
    leaves = [leaf for part, _ in flat for leaf in part]
    is_endless, is_ragged = parts[0].is_endless, parts[0].is_ragged
    is_prioritized = any(store.settings for feed in parts for store in feed.live)
    batch_bytes = batch_size * sum(leaf.itemsize * int(np.prod(leaf.shape[1:])) for leaf in leaves)
    most = min(max(BLOCK_BYTES // batch_bytes, 1), MOST_BATCHES)
    if is_ragged or is_prioritized:
        most = 1
    overlaps = most > 1 and batch_bytes >= _OVERLAP_BYTES

    def spec_of(leaf: Array) -> tf.TensorSpec:
        shape = [batch_size if is_endless else None, *leaf.shape[1:]]
        if is_ragged and leaf.ndim > 1:
            shape[1] = None
        return spec_like(leaf, [None, *shape] if most > 1 else shape)

    def pack(_: Any, *tensors: Any) -> Any:
        remaining = iter(tensors)
        batches = [tree.unflatten(itertools.islice(remaining, len(part))) for part, tree in flat]
        if isinstance(feeds, Feed):
            return batches[0]
        return tuple(dict(zip(feeds, halves)) for halves in zip(*batches))

    def batches(blocks: Any) -> Any:
        if not is_endless:
            blocks = blocks.take_while(plain(lambda alive, *_: tf.size(alive) > 0))
        if most > 1:
            blocks = blocks.flat_map(_slices).filter(callbacks.first)
        return blocks.map(plain(pack))

    return callbacks.dataset(
        lambda: _Cursor(parts, batch_size, most, overlaps).next_block,
        [tf.TensorSpec([None], tf.bool), *map(spec_of, leaves)],
        batches,
    )


@plain
def _slices(*block: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(block)


class _Block(Lease):
    """Several batches of each feed, drawn at once."""

    def __init__(self, count: int) -> None:
        self.alive = callbacks.shared((count,), True)
        self.parts: list[list[Array]] = []


class _Cursor:
    """The state of one iterator."""

    def __init__(self, feeds: list[Feed], batch_size: int, most: int, overlaps: bool) -> None:
        self._feeds, self._batch_size, self._most = feeds, batch_size, most
        self._takes = [feed.start() for feed in feeds]
        self._stores = [store for feed in feeds for store in feed.live]
        self._overlaps = overlaps and bool(self._stores)
        self._current: _Block | None = None
        self._upcoming: Callable[[], _Block | None] | None = None
        empties = [feed.empty for feed in feeds]
        self._has_text = any(leaf.dtype.hasobject for leaf in tf.nest.flatten(empties))
        self._fitting = 1 if self._has_text else most  # Batches that fit in a block's bytes.
        self._leftovers: collections.deque[list[Array]] = collections.deque()

    def next_block(self) -> list[Array]:
        """A flag for each batch, then every leaf as `[batches, batch, ...]`. No flags end it."""
        if self._leftovers:
            return [np.ones(1, bool), *self._leftovers.popleft()]
        is_first, block = self._current is None, self._next()
        count, size = len(block.alive), self._batch_size
        lengths = {len(part[0]) for part in block.parts}
        leaves, block.parts = [leaf for part in block.parts for leaf in part], []
        if lengths == {0} and is_first:
            self._feeds[0].refuse_empty()
        if lengths == {0}:
            return [block.alive[:0], *(leaf[None] if self._most > 1 else leaf for leaf in leaves)]
        if self._most == 1:
            return [block.alive, *leaves]
        if lengths <= {0, count * size}:
            shaped = (leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]) for leaf in leaves)
            return [block.alive, *shaped]
        for start in range(0, max(lengths), size):
            self._leftovers.append([leaf[None, start : start + size] for leaf in leaves])
        return self.next_block()

    def _next(self) -> _Block:
        """Draws less far ahead while the buffer changes too fast for the batches to be used."""
        before, upcoming, self._upcoming = self._current, self._upcoming, None
        block, count = upcoming() if upcoming else None, self._fitting
        if before is not None:
            size = len(before.alive)
            count = max(size // 2, 1) if before.void else min(2 * size, self._fitting)
        if block is None or block.void:
            block = self._draw(count)
        self._current = block
        if self._overlaps and before is not None and not before.void and count == self._fitting:
            started = threading.Event()
            self._upcoming = meanwhile(self._draw_ahead, started)
            started.wait(_START_SECONDS)
        return block

    def _draw(self, count: int) -> _Block:
        block = _Block(count)
        for store in self._stores if self._most > 1 else ():
            store.lease(block)
        batches: list[Any] = [take(count * self._batch_size) for take in self._takes]
        block.parts = [optree.tree_leaves(batch) for batch in batches]
        if self._has_text:  # Only now is the size of its strings known.
            leaves = [leaf for part in block.parts for leaf in part]
            size = sum(text_bytes(x) if x.dtype.hasobject else x.nbytes for x in leaves)
            self._fitting = min(max(BLOCK_BYTES * count // (size + 1), 1), self._most)
        return block

    def _draw_ahead(self, started: threading.Event) -> _Block | None:
        """Takes the locks before the learner goes on, so that a seed still decides the batches."""
        with locked(self._stores):
            started.set()
            with contextlib.suppress(ValueError):  # If it still fails when needed, it says why.
                return self._draw(self._fitting)
        return None
