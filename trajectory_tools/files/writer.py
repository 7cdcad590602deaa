"""`TFRecordWriter`: experience to shards, while it is being collected."""

import atexit
import contextlib
import os
import threading
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from trajectory_tools import in_graph
from trajectory_tools.files.shard_set import SHARD_BYTES, ShardSet
from trajectory_tools.rows import BREAK, LONE_AGENT, Block, label, whole_episode
from trajectory_tools.specs import Layout, as_array, map_leaves
from trajectory_tools.store.store import Store

_QUEUE_BYTES = 16 << 20
_QUEUE_ROWS = 1 << 16


class TFRecordWriter:
    """An observer for `MultiAgentDriver` or a stock TF-Agents driver, and a context manager.

    Args:
        directory: Any `tf.io.gfile` path. A run that is already there is appended to.
        overwrite: Replaces that run instead, at the first flush.
        shard_bytes: The size at which a stream moves on to its next shard.
        keep_bytes: Deletes the oldest shards to stay under this total.
        compression: None or "gzip". TF-Agents' loader reads only the former.
        flush_seconds: Rows reach the files within this time. A crash loses only later ones.
        name: Lets several writers fill one folder at once. Each needs its own.
        metadata: Anything JSON can hold, kept in the manifest.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        shard_bytes: int = SHARD_BYTES,
        keep_bytes: int | None = None,
        compression: str | None = None,
        flush_seconds: float = 5.0,
        name: str = "",
        metadata: dict[str, Any] | None = None,
    ) -> None:
        self._shards = ShardSet(
            directory,
            if_exists="replace" if overwrite else "append",
            name=name,
            shard_bytes=shard_bytes,
            keep_bytes=keep_bytes,
            compression=compression,
            metadata=metadata,
        )
        self._flush_seconds = flush_seconds
        self._queues: dict[Hashable, Store] = {}
        self._flushed: dict[Hashable, int] = {}
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._overdue = self._closed = False
        atexit.register(self.close)

    def __call__(self, rows: Any) -> None:
        """Takes a row, or `[lanes, ...]` rows, from a TF-Agents driver."""
        if len(getattr(getattr(rows, "step_type", None), "shape", [0])) == 0:
            lift = (lambda x: as_array(x)[None]) if tf.executing_eagerly() else (lambda x: x[None])
            rows = map_leaves(lift, rows)
        return self.add_batch(rows)

    def add_batch(self, rows: Any, agent: Hashable = LONE_AGENT) -> None:
        """Adds `[lanes, ...]`: the next row of each environment. Works inside `tf.function`."""
        queue = self._queue_for(agent, rows)
        if not tf.executing_eagerly():
            return in_graph.write(queue, lambda rows: self.add_batch(rows, agent), rows)
        with self._lock:
            ring, leaves = queue.flatten(rows)
            self._make_room(agent, len(leaves[0]))
            return queue.add_lanes(ring, leaves)

    def add_episode(self, rows: Any, agent: Hashable = LONE_AGENT) -> None:
        """Adds `[T, ...]`: one whole episode."""
        queue = self._queue_for(agent, rows)
        ring, leaves = queue.flatten(rows)
        self.add_block(
            agent, Block(ring.layout, leaves, whole_episode(len(leaves[0])), "episodes", 1)
        )

    def add_block(self, agent: Hashable, block: Block) -> None:
        """How `MultiAgentDriver` writes."""
        with self._lock:
            queue = self._queue(agent, block.layout)
            for start in range(0, len(block.marks), queue.capacity):
                part = block.take(slice(start, start + queue.capacity))
                self._make_room(agent, len(part.marks))
                queue.add_block(part)

    def _queue_for(self, agent: Hashable, rows: Any) -> Store:
        if agent in self._queues:
            return self._queues[agent]
        try:
            layout = Layout.of(rows)
            if tf.executing_eagerly():
                layout.flatten(rows)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None
        return self._queue(agent, layout)

    def _queue(self, agent: Hashable, layout: Layout) -> Store:
        with self._lock:
            if agent not in self._queues:
                self._shards.declare(agent, layout)
                rows = min(max(_QUEUE_BYTES // max(layout.row_bytes, 1), 1024), _QUEUE_ROWS)
                queue = Store(rows, agent=agent)
                queue.declare(layout)
                self._queues[agent], self._flushed[agent] = queue, 0
            self._queues[agent].declare(layout)
            return self._queues[agent]

    def _make_room(self, agent: Hashable, count: int) -> None:
        if self._closed:
            raise ValueError(f"the writer of {self._shards.directory} is closed")
        queue = self._queues[agent]
        if count > queue.capacity:
            queue.refuse(
                f"a writer takes at most {queue.capacity:,} of these lanes, found {count:,}"
            )
        if (
            self._overdue
            or queue.known_ring().written - self._flushed[agent] + count > queue.capacity
        ):
            self.flush()
        if self._timer is None:
            self._timer = threading.Timer(self._flush_seconds, self._flush_on_time)
            self._timer.daemon = True
            self._timer.start()

    def _flush_on_time(self) -> None:
        self._overdue = True  # If this fails, the next write tries again and raises.
        with contextlib.suppress(OSError):
            self.flush()

    def flush(self) -> None:
        """Makes every row so far readable. If it fails, the rows stay queued for the next try."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._closed:
                return
            rings = {agent: queue.known_ring() for agent, queue in self._queues.items()}
            with self._shards.transaction():
                for agent, ring in rings.items():
                    ids = ring.in_stream_order(np.arange(self._flushed[agent], ring.written))
                    block = ring.read(ids)
                    # A row that left the queue is on disk, so its loss breaks nothing.
                    block.marks["flags"] &= ~np.uint8(BREAK)
                    self._shards.write(agent, block)
            self._flushed = {agent: ring.written for agent, ring in rings.items()}
            self._overdue = False

    def close(self) -> None:
        with self._lock:
            self.flush()
            self._closed = True
            self._shards.close()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
