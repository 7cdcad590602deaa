"""The state of one iterator over feeds, which draws their batches a block at a time."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from trajectory_tools.bridge import callbacks
from trajectory_tools.bridge.callbacks import Bookmark
from trajectory_tools.schema import episode_ids, nests
from trajectory_tools.schema.specs import Array, text_bytes
from trajectory_tools.store.helper import meanwhile
from trajectory_tools.store.store import Lease, Store, locked
from trajectory_tools.views.feeds import Feed, Start

BLOCK_BYTES = 16 << 20
_START_SECONDS = 1.0


def fingerprint(feeds: list[Feed], batch_size: int) -> int:
    """Tells whether a bookmark is of the same pass. Endless feeds can go on from any."""
    facts = [feed.facts() for feed in feeds if feed.count is not None]
    return episode_ids.digest(facts, batch_size) if facts else 0


class _Block(Lease):
    """Several batches of each feed, drawn at once."""

    def __init__(self, count: int, position: int) -> None:
        self.alive = callbacks.shared((count,), True)
        self.position = position  # Of its first item.
        self.parts: list[list[Array]] = []


class Cursor:
    def __init__(self, feeds: list[Feed], at: Start, most: int, overlaps: bool) -> None:
        """A block has up to `most` batches. If it `overlaps`, the next is drawn meanwhile."""
        self._feeds, self._at, self._most, self._overlaps = feeds, at, most, overlaps
        self._fingerprint = fingerprint(feeds, at.batch_size)
        self._takes = [feed.start(at.branch(number)) for number, feed in enumerate(feeds)]
        self._is_fixed = all(feed.is_fixed for feed in feeds)
        self._undrawn = at.position
        self._current: _Block | None = None
        self._upcoming: Callable[[], _Block | None] | None = None
        empties = nests.walk([feed.empty for feed in feeds])
        self._has_text = any(leaf.dtype.hasobject for _, leaf in empties)
        self._fitting = 1 if self._has_text else most  # Batches that fit in a block's bytes.
        self._leftovers: collections.deque[tuple[list[Array], Bookmark]] = collections.deque()

    @property
    def _stores(self) -> list[Store]:
        """A joint feed's grow as agents join."""
        return [store for feed in self._feeds for store in feed.live]

    def advance(self) -> tuple[list[Array], Bookmark]:
        """A flag for each batch, then every leaf as `[batches, batch, ...]`. No flags end it."""
        if self._leftovers:
            return self._leftovers.popleft()
        is_first, block = self._current is None, self._next()
        count, size = len(block.alive), self._at.batch_size
        lengths = {len(part[0]) for part in block.parts}
        leaves, block.parts = [leaf for part in block.parts for leaf in part], []
        bookmark = self._bookmark(block.position + count * size)
        if lengths == {0} and is_first and not block.position:
            self._feeds[0].refuse_empty()
        if lengths == {0}:
            shaped = [leaf[None] if self._most > 1 else leaf for leaf in leaves]
            return [block.alive[:0], *shaped], bookmark
        if self._most == 1:
            return [block.alive, *leaves], bookmark
        if lengths <= {0, count * size}:
            shaped = [leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]) for leaf in leaves]
            return [block.alive, *shaped], bookmark
        for start in range(0, max(lengths), size):
            arrays = [np.ones(1, bool), *(leaf[None, start : start + size] for leaf in leaves)]
            self._leftovers.append((arrays, self._bookmark(block.position + start + size)))
        return self.advance()

    def _bookmark(self, position: int) -> Bookmark:
        return [self._at.seed, self._at.epoch, position, self._fingerprint]

    def _next(self) -> _Block:
        """Draws less far ahead while the buffer changes too fast for the batches to be used."""
        before, upcoming, self._upcoming = self._current, self._upcoming, None
        block = upcoming() if upcoming else None
        count = 1 if self._is_fixed else self._fitting  # Files may take a while to decode.
        if before is not None:
            size = len(before.alive)
            count = max(size // 2, 1) if before.void else min(2 * size, self._fitting)
        if block is None or block.void:
            block = self._draw(count)
        self._current = block
        if not self._overlaps or before is None or before.void or count < self._fitting:
            return block
        if self._is_fixed:
            self._upcoming = meanwhile(self._draw, self._fitting)
        else:
            started = threading.Event()
            self._upcoming = meanwhile(self._draw_ahead, started)
            started.wait(_START_SECONDS)
        return block

    def _draw(self, count: int) -> _Block:
        block = _Block(count, self._undrawn)
        for store in self._stores if self._most > 1 else ():
            store.lease(block)
        positions = np.arange(block.position, block.position + count * self._at.batch_size)
        try:
            batches: list[Any] = [take(positions) for take in self._takes]
        except (OSError, ValueError):
            if self._is_fixed:  # It would fail in the same way for ever.
                self._undrawn += len(positions)
            raise
        self._undrawn += len(positions)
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
