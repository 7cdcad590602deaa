"""An iterator that Python reads without tf.data, until TensorFlow itself needs it.

Tracing a pipeline takes a tenth of a second, and each of its elements costs more than a small batch
does. So `next` takes batches straight from the cursor. When a `tf.function` or a checkpoint first
touches the iterator, it becomes tf.data's for good, and goes on from the same batch.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from trajectory_tools.bridge import internals
from trajectory_tools.bridge.callbacks import Bookmark, Cursor, OpenAt
from trajectory_tools.schema.specs import Array


class Route(NamedTuple):
    """How a cursor's blocks become a dataset's elements."""

    open_at: OpenAt
    has_batch_axis: bool  # Whether leaves are `[batches, batch, ...]`, and not one batch.
    pack: Callable[[list[Any]], Any]
    element_spec: Any
    traced: Callable[[OpenAt], Any]  # The same as a tf.data pipeline.


class DirectIterator(internals.Deferred, internals.QuickIterator):
    def __init__(self, route: Route) -> None:
        self._route, self._turn = route, threading.RLock()
        self._cursor: Cursor | None = None
        self._block: tuple[list[Array], Bookmark] | None = None
        self._taken = 0  # Of the block's batches.

    def __copy__(self) -> "DirectIterator":
        """As with tf.data's, a copy shares its place."""
        return self

    @property
    def element_spec(self) -> Any:
        return self._route.element_spec

    def _next_element(self) -> Any:
        with self._turn:
            if tf.executing_eagerly() and not self._is_made:
                return self._route.pack(internals.as_tensors(self._next_arrays()))
        return super()._next_element()

    def _next_arrays(self) -> list[Array]:
        if self._block is None or self._is_spent(self._block[0][0]):
            self._block, self._taken = self._advance(), 0
        (alive, *leaves), number = self._block[0], self._taken
        if not len(alive):
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        self._taken += 1
        return [leaf[number] for leaf in leaves] if self._route.has_batch_axis else leaves

    def _is_spent(self, alive: Array) -> bool:
        """A block without flags is the end, which lasts."""
        return len(alive) > 0 and (self._taken == len(alive) or not alive[self._taken])

    def _advance(self) -> tuple[list[Array], Bookmark]:
        """Fails with the errors that tf.data would give."""
        try:
            return self._opened().advance()
        except KeyboardInterrupt:
            self._cursor = None  # It may have stopped anywhere, so another starts at its bookmark.
            raise
        except tf.errors.OpError:
            raise
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            if isinstance(error, ValueError | TypeError):
                raise tf.errors.InvalidArgumentError(None, None, message) from error
            raise tf.errors.UnknownError(None, None, message) from error

    def _opened(self) -> Cursor:
        if self._cursor is None:
            self._cursor = self._route.open_at([] if self._block is None else self._block[1])
        return self._cursor

    def _make(self) -> Any:
        route = self._route
        if self._block is None:
            return internals.QuickIterator(route.traced(route.open_at))
        # tf.data holds a bookmark only once it has read, so it is given a used batch to discard.
        alive = self._block[0][0]
        alive[1 : self._taken] = False
        handed = [_Repeating(self._opened(), self._block)]
        made = internals.QuickIterator(
            route.traced(lambda bookmark: handed.pop() if handed else route.open_at(bookmark))
        )
        with contextlib.suppress(StopIteration):
            next(made)
        self._cursor = self._block = None
        return made


class _Repeating:
    """A cursor that gives its latest block once more."""

    def __init__(self, cursor: Cursor, latest: tuple[list[Array], Bookmark]) -> None:
        self._cursor, self._latest = cursor, [latest]

    def advance(self) -> tuple[list[Array], Bookmark]:
        return self._latest.pop() if self._latest else self._cursor.advance()
