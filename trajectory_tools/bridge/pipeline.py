"""Hands feeds to tf.data.

A call from TensorFlow into Python costs as much as gathering many small batches. So one call draws
a block of batches, in memory that TensorFlow takes without a copy, and tf.data slices it. The block
carries a flag for each batch in that same shared memory; a store clears the flags to drop batches
that have gone out of date.
"""

import itertools
import secrets
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from trajectory_tools.bridge import callbacks, sized
from trajectory_tools.bridge.callbacks import Bookmark, OpenAt, plain
from trajectory_tools.bridge.cursor import BLOCK_BYTES, Cursor, fingerprint
from trajectory_tools.bridge.direct import Route
from trajectory_tools.bridge.tensors import spec_like
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.specs import Array
from trajectory_tools.views.feeds import Feed, Start

MOST_BATCHES = 64
_OVERLAP_BYTES = 128 << 10  # Batches this large are gathered while the ones before are used.
_MOST_ITEMS = 1 << 62


def dataset(
    feeds: Feed | Mapping[Hashable, Feed],
    batch_size: int | None,
    seed: Sequence[int] | None = None,
    start: int = 0,
) -> tf.data.Dataset:
    """Yields `(items, info)` from batch number `start` on; for feeds by agent, both are dicts.

    With no batch size, items come singly. With no seed, each iterator takes fresh entropy.
    """
    is_batched = batch_size is not None
    batch_size = whole_number("batch_size", batch_size) if is_batched else 1
    start = whole_number("start", start, least=0, most=_MOST_ITEMS // batch_size)
    parts = [feeds] if isinstance(feeds, Feed) else list(feeds.values())
    empties: list[Any] = [feed.empty for feed in parts]
    flat: list[tuple[list[Array], Any]] = [optree.tree_flatten(empty) for empty in empties]
    leaves = [leaf for part, _ in flat for leaf in part]
    is_endless, is_ragged = parts[0].count is None, parts[0].is_ragged
    is_fixed = all(feed.is_fixed for feed in parts)
    is_prioritized = any(store.settings for feed in parts for store in feed.live)
    batch_bytes = batch_size * sum(leaf.itemsize * int(np.prod(leaf.shape[1:])) for leaf in leaves)
    most = min(max(BLOCK_BYTES // batch_bytes, 1), MOST_BATCHES)
    if is_ragged or is_prioritized:
        most = 1
    may_overlap = is_fixed or (is_endless and most > 1)
    opener = _Opener(parts, seed, start * batch_size, batch_size)

    def spec_of(leaf: Array) -> tf.TensorSpec:
        shape = [batch_size if is_endless else None, *leaf.shape[1:]]
        if is_ragged and leaf.ndim > 1:
            shape[1] = None
        return spec_like(leaf, shape)

    def pack(tensors: Sequence[Any]) -> Any:
        if isinstance(feeds, Feed):
            return flat[0][1].unflatten(tensors)
        remaining = iter(tensors)
        batches = [tree.unflatten(itertools.islice(remaining, len(part))) for part, tree in flat]
        return tuple(dict(zip(feeds, halves)) for halves in zip(*batches))

    def batches(blocks: Any) -> Any:
        if not is_endless:
            blocks = blocks.take_while(plain(lambda alive, *_: tf.size(alive) > 0))
        if most > 1:
            blocks = blocks.flat_map(_slices).filter(callbacks.first)
        blocks = blocks.map(plain(lambda _, *tensors: pack(tensors)))
        return blocks if is_batched else blocks.unbatch()

    def open_at(bookmark: Bookmark) -> Cursor:
        overlaps = may_overlap and batch_bytes >= _OVERLAP_BYTES
        return Cursor(parts, opener.start(bookmark), most, overlaps)

    def length() -> int:
        most_items = max(feed.count() for feed in parts if feed.count is not None)
        return max(-(-most_items // batch_size) - start, 0)

    specs = list(map(spec_of, leaves))

    def traced(open_at: OpenAt) -> Any:
        outer = [None] if most > 1 else []
        signature = [tf.TensorSpec([*outer, *spec.shape], spec.dtype) for spec in specs]
        return callbacks.dataset(open_at, [tf.TensorSpec([None], tf.bool), *signature], batches)

    count: sized.Length = length
    if is_endless:
        count = int(tf.data.INFINITE_CARDINALITY)
    elif is_fixed and not any(feed.is_streamed for feed in parts):
        count = length()
    if not is_batched:
        return sized.finished(traced(open_at), count, is_live=not is_fixed)
    route = Route(open_at, most > 1, pack, pack(specs), traced)
    return sized.direct(route, count, is_live=not is_fixed)


class _Opener:
    """Says where each iterator of one dataset starts."""

    def __init__(
        self, feeds: list[Feed], seed: Sequence[int] | None, position: int, batch_size: int
    ) -> None:
        self._feeds, self._position, self._batch_size = feeds, position, batch_size
        self._seed = None if seed is None else int(np.random.default_rng(seed).integers(1 << 62))
        self._epochs = itertools.count()

    def start(self, bookmark: Bookmark) -> Start:
        if not bookmark:
            seed = secrets.randbits(62) if self._seed is None else self._seed
            return Start(seed, next(self._epochs), self._position, self._batch_size)
        seed, epoch, position, saved = bookmark
        if saved != fingerprint(self._feeds, self._batch_size):
            raise ValueError(
                "this pass cannot be resumed: its source's rows, its view, its batch size, its "
                "workers or the memory_budget of its stream have changed. Make them as they were, "
                "or start a new pass."
            )
        self._epochs = itertools.count(epoch + 1)
        return Start(seed, epoch, position, self._batch_size)


@plain
def _slices(*block: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(block)
