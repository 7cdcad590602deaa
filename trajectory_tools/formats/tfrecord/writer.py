"""`TFRecordWriter`: experience to shards, while it is being collected."""

import atexit
import contextlib
import os
import threading
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import in_graph
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.formats.tfrecord.draft import SHARD_BYTES, Draft
from trajectory_tools.formats.tfrecord.shard_set import ShardSet
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import LONE_AGENT, Block, label
from trajectory_tools.schema.specs import Array, Layout, Nest, as_array, text_bytes
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.store import Store

_QUEUE_BYTES = 16 << 20
_QUEUE_ROWS = 1 << 16


class TFRecordWriter:
    """Writes experience to TFRecord shards while it is being collected.

    It is an observer for `MultiAgentDriver` or a TF-Agents driver. Use it as a context manager, or
    call `close`.

    Args:
        directory: Any `tf.io.gfile` folder. A run that is already there is appended to.
        overwrite: Replaces the dataset there instead, at the first flush that has a row.
        shard_bytes: The size at which a stream moves on to its next shard.
        keep_bytes: Deletes the oldest shards to stay under this total.
        compression: None or "gzip". TF-Agents' loader reads only the former.
        flush_seconds: Rows reach the files within this time. A crash loses only later ones.
        name: Lets several writers fill one folder at once. Each needs its own.
        metadata: Anything about the run that JSON can hold. It is kept in the manifest.

    Example:
        >>> with tt.TFRecordWriter("cartpole") as writer:
        ...     result = collectors.MultiAgentDriver("CartPole-v1", observers=[writer]).run(100)
        >>> tt.check("cartpole")
        []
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
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        self._shards = ShardSet(
            directory,
            if_exists="replace" if overwrite else "append",
            name=name,
            shard_bytes=shard_bytes,
            keep_bytes=keep_bytes,
            compression=compression,
            metadata=dict(metadata or {}),
        )
        self._flush_seconds = flush_seconds
        self._queues: dict[Hashable, Store] = {}
        self._withdrawn: dict[Hashable, int] = {}  # Queued rows up to here are not to be written.
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._overdue = self._closed = False
        self._unpacked_bytes = 0  # Of the strings and metadata that are waiting.
        self._shards.open()
        # A run that is appended to numbers its episodes from another start, so splits differ.
        is_first = not name and not self._shards.streams
        number = 0 if is_first else episode_ids.digest(name, self._shards.streams)
        self._first_episode_id = episode_ids.first_id(number=number)
        atexit.register(self.close)

    def __call__(self, rows: Trajectory | Nest) -> None:
        """Adds what a TF-Agents driver gives its observers.

        Args:
            rows: One row, or a row for each environment.
        """
        if len(getattr(getattr(rows, "step_type", None), "shape", [0])) == 0:
            lift = (lambda x: as_array(x)[None]) if tf.executing_eagerly() else (lambda x: x[None])
            rows = map_leaves(lift, rows)
        return self.add_batch(rows)

    def add_batch(self, rows: Trajectory | Nest, agent: Hashable = LONE_AGENT) -> None:
        """Adds the next row of each environment. It works inside `tf.function`.

        Args:
            rows: A `Trajectory [environments, ...]`, or another nest of such arrays.
            agent: The agent whose rows they are.
        """
        queue = self._queue_for(agent, rows)
        if not tf.executing_eagerly():
            return in_graph.write(queue, lambda rows: self.add_batch(rows, agent), rows)
        with self._lock:
            ring, leaves = queue.flatten(rows)
            self._make_room(agent, len(leaves[0]))
            self._count_strings(ring.layout, leaves)
            return queue.add_lanes(ring, leaves)

    def add_episode(
        self,
        rows: Trajectory | Nest,
        agent: Hashable = LONE_AGENT,
        *,
        metadata: Mapping[str, Nest] | None = None,
    ) -> None:
        """Adds one whole episode.

        Args:
            rows: A `Trajectory [T, ...]`, or another nest of such arrays.
            agent: The agent whose rows they are.
            metadata: Numbers, strings and arrays about the episode, which `tt.episode_table` shows.
        """
        self.add_block(agent, self._queue_for(agent, rows).episode_block(rows, metadata))

    def add_block(self, agent: Hashable, block: Block) -> None:
        """How `MultiAgentDriver` writes. If it raises an error, no row of the block was taken."""
        self._check_process()
        with self._lock:
            queue = self._queue(agent, block.layout)
            self._make_room(agent, min(block.size, queue.capacity))
            if block.size <= queue.capacity:
                self._count_strings(block.layout, block.leaves)
                for values in block.metadata.values():
                    self._unpacked_bytes += sum(array.nbytes for array in values.values())
                queue.add_block(block)
                return
            self.flush()
            before = self._shards.progress
            try:
                self._shards.transact(lambda draft: self._pass_through(draft, agent, block))
            except OSError:
                if self._shards.progress is before:  # Or else it came after the commit.
                    raise
            finally:
                self._withdrawn[agent] = queue.known_ring().index.written

    def _count_strings(self, layout: Layout, leaves: list[Array]) -> None:
        for field in layout.text_fields:
            self._unpacked_bytes += text_bytes(leaves[field])

    def _pass_through(self, draft: Draft, agent: Hashable, block: Block) -> None:
        """Writes a block that is larger than its queue."""
        queue = self._queues[agent]
        for start in range(0, block.size, queue.capacity):
            queue.add_block(block.take(slice(start, start + queue.capacity)))
            self._write_queues(draft)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"the writer of {self._shards.directory} belongs to the process that this one was "
                "forked from. Make a writer here, with a name= of its own."
            )

    def _queue_for(self, agent: Hashable, rows: Any) -> Store:
        self._check_process()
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
                self._check_open()
                self._shards.declare(agent, layout)
                rows = min(max(_QUEUE_BYTES // max(layout.row_bytes, 1), 1024), _QUEUE_ROWS)
                queue = Store(rows, agent=agent)
                queue.first_episode_id = self._first_episode_id
                queue.declare(layout)
                self._withdrawn[agent], self._queues[agent] = 0, queue
            self._queues[agent].declare(layout)
            return self._queues[agent]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the writer of {self._shards.directory} is closed")

    def _first_waiting(self, agent: Hashable, progress: Mapping[Hashable, int]) -> int:
        return max(progress.get(agent, 0), self._withdrawn[agent])

    def _make_room(self, agent: Hashable, count: int) -> None:
        self._check_open()
        queue = self._queues[agent]
        if count > queue.capacity:
            queue.refuse(
                f"a writer takes at most {queue.capacity:,} of these lanes, found {count:,}"
            )
        waiting = queue.known_ring().index.written - self._first_waiting(
            agent, self._shards.progress
        )
        is_full = waiting + count > queue.capacity or self._unpacked_bytes > _QUEUE_BYTES
        if self._overdue or is_full:
            self.flush()
        if self._timer is None:
            self._timer = threading.Timer(self._flush_seconds, self._flush_on_time)
            self._timer.daemon = True
            self._timer.start()

    def _flush_on_time(self) -> None:
        self._overdue = True  # If this fails, the next write tries again and raises.
        with self._lock, contextlib.suppress(OSError):
            if not self._closed:
                self.flush()

    def flush(self) -> None:
        """Makes every row so far readable. If it fails, the rows stay queued for the next try."""
        self._check_process()
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._closed:
                self.close()
                return
            self._shards.transact(self._write_queues)
            self._overdue, self._unpacked_bytes = False, 0
            for agent, queue in self._queues.items():
                queue.known_ring().release(self._first_waiting(agent, self._shards.progress))

    def _write_queues(self, draft: Draft) -> None:
        for agent, queue in self._queues.items():
            ring = queue.known_ring()
            ids = np.arange(self._first_waiting(agent, draft.progress), ring.index.written)
            ids, step = ring.index.in_stream_order(ids), records.rows_a_chunk(ring.layout.row_bytes)
            for at in range(0, len(ids), step):
                draft.write(agent, ring.read(ids[at : at + step]))
            draft.progress[agent] = ring.index.written

    def close(self) -> None:
        """Flushes, and frees the folder. If it fails, calling it again writes what is left."""
        if os.getpid() != self._process:  # The rows are the parent's to write.
            return
        with self._lock:
            self._closed = True
            atexit.unregister(self.close)
            if self._timer is not None:
                self._timer.cancel()
            try:
                if self._has_waiting_rows():
                    self._shards.open()
                    self._shards.transact(self._write_queues)
            finally:
                self._shards.close()

    def _has_waiting_rows(self) -> bool:
        return any(
            queue.known_ring().index.written > self._first_waiting(agent, self._shards.progress)
            for agent, queue in self._queues.items()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
