"""One agent's rows, in a buffer or in any format."""

import abc
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trajectory_tools._lazy import tf
from trajectory_tools.schema.rows import BREAK, FIRST, LAST, MID, Block
from trajectory_tools.schema.specs import Array, Layout, text_bytes
from trajectory_tools.store import encoded, step_fields
from trajectory_tools.store.encoded import Containers
from trajectory_tools.store.episodes import EpisodeTable
from trajectory_tools.store.helper import cores

Chain = Iterator[Block]
"""Consecutive rows of one stream, in lane 0, as the episode rule has settled them.

No block is empty, and nothing is read before it is iterated.
"""

OUTLINE = ("step_type", "next_step_type", "reward", "discount")
_DECODED_BYTES = 4 << 20  # For each core.


class Series(abc.ABC):
    layout: Layout
    rows: int  # At most this many.
    origin = 0  # An `episode_ids.digest` of the dataset, if its episode ids come from one.
    containers: Mapping[int, Containers] = types.MappingProxyType({})
    """For each field that `encoded_chains` leaves encoded, what its values lie in."""

    @abc.abstractmethod
    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        """All rows, as chains that can be read in any order.

        No episode spans two chains and, with `whole_streams`, no stream does. `as_written` leaves
        faults in place, for `check` to find.
        """

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        """The same, with `ENCODED` leaves for the fields that have `containers`."""
        return self.chains(whole_streams, as_written)

    def decoded(self, chain: Chain) -> Chain:
        """One of `encoded_chains` as one of `chains`, a few megabytes at a time."""
        if not self.containers:
            yield from chain
            return
        at_once = max(_DECODED_BYTES * cores() // self.layout.row_bytes, cores())
        for block in chain:
            for start in range(0, block.size, at_once):
                part = block.take(slice(start, start + at_once))
                for field, containers in self.containers.items():
                    spec = self.layout.specs[field]
                    part.leaves[field] = encoded.decoded(containers, part.leaves[field], spec)
                yield part

    def can_seek(self) -> bool:
        """Whether rows can be read in any order, once an index says where they are."""
        return all(one.can_seek for found in self.containers.values() for one in found)

    def outline(self) -> list[Chain]:
        """Whole streams that need have only the parts in `OUTLINE`."""
        return self.encoded_chains(whole_streams=True)

    def episodes(self) -> EpisodeTable:
        return self.episodes_in(self.outline())

    def episodes_in(self, streams: Iterable[Chain]) -> EpisodeTable:
        """The table, from a pass over its whole streams."""
        table = EpisodeTable.of(streams)
        table.lines["is_newest"] &= ~np.array(self.newest_are_cut(), bool)[table.lines["stream"]]
        return table

    def newest_are_cut(self) -> list[bool]:
        """For each whole stream, whether its last episode is known never to go on."""
        return [False] * len(self.outline())

    def most_text_bytes(self) -> int:
        """At least what its strings take in memory."""
        return self.text_bytes

    @functools.cached_property
    def text_bytes(self) -> int:
        """What its strings take in memory. If it has any, this makes a pass over it."""
        fields = self.layout.text_fields
        blocks = itertools.chain(*self.encoded_chains(whole_streams=True)) if fields else ()
        return sum(text_bytes(block.leaves[field]) for block in blocks for field in fields)

    def dataset(self, check: Callable[[], None]) -> "tf.data.Dataset":
        """All rows in order, as blocks `[rows, ...]`. `check` runs before they are read."""
        from trajectory_tools.bridge import callbacks
        from trajectory_tools.bridge.tensors import dtype_of

        specs = self.layout.specs

        def open_at(bookmark: callbacks.Bookmark) -> _Rows:
            check()
            return _Rows(self, *bookmark)

        signature = [tf.TensorSpec([None, *spec.shape], dtype_of(spec)) for spec in specs]
        pack = callbacks.plain(lambda _, *leaves: self.layout.unflatten(leaves))
        return callbacks.dataset(
            open_at,
            [tf.TensorSpec([], tf.bool), *signature],
            lambda blocks: blocks.take_while(callbacks.first).map(pack),
        )


class _Rows:
    """Gives a flag that is false at the end, and the leaves of a block."""

    def __init__(self, series: Series, position: int = 0) -> None:
        self._layout, self._position = series.layout, position
        self._blocks = _with_seams(itertools.chain(*series.chains(whole_streams=True)))
        while position and (block := next(self._blocks, None)):
            if position < block.size:
                self._blocks = itertools.chain([block.take(slice(position, None))], self._blocks)
            position = max(position - block.size, 0)

    def advance(self) -> tuple[list[Array], list[int]]:
        block = next(self._blocks, None)
        if block is None:
            nothing = [spec.zeros((0,)) for spec in self._layout.specs]
            return [np.array(False), *nothing], [self._position]
        self._position += block.size
        return [np.array(True), *block.leaves], [self._position]


class Wrapped(Series):
    """Is like another series in all that a subclass does not change."""

    def __init__(self, whole: Series) -> None:
        self.whole, self.layout, self.rows = whole, whole.layout, whole.rows
        self.origin, self.containers = whole.origin, whole.containers

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.changed, self.whole.chains(whole_streams, as_written)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.changed, self.whole.encoded_chains(whole_streams, as_written)))

    def outline(self) -> list[Chain]:
        return list(map(self.changed, self.whole.outline()))

    def changed(self, chain: Chain) -> Chain:
        return chain

    def newest_are_cut(self) -> list[bool]:
        return self.whole.newest_are_cut()

    def can_seek(self) -> bool:
        return self.whole.can_seek()

    def most_text_bytes(self) -> int:
        return self.whole.most_text_bytes() if self.layout.text_fields else 0

    @property
    def text_bytes(self) -> int:
        return self.whole.text_bytes if self.layout.text_fields else 0


def with_next_rows(blocks: Iterable[Block]) -> Iterator[tuple[Block, Array, Array]]:
    """Each block, with the step type and flags of the row after each row. FIRST follows the end."""
    for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
        assert block is not None
        step_type, flags = FIRST, BREAK
        if following is not None:
            step_type = step_fields.step_types(following.take(slice(1)))[0, 0]
            flags = following.row_info["flags"][0]
        yield (
            block,
            np.append(step_fields.step_types(block)[0, 1:], step_type),
            np.append(block.row_info["flags"][1:], flags),
        )


def seam(step_type: Any, next_step_type: Any, found: Any, where: Callable[..., Any]) -> Any:
    """The next step type of a row that is followed by a row of type `found` from elsewhere.

    It contradicts that row, so that neither `filter_episodes` nor a buffer joins the two.
    `where` is NumPy's or TensorFlow's.
    """
    zero = next_step_type * 0
    before_mid = where((found == MID) & (step_type != LAST), zero + LAST, next_step_type)
    return where(found == LAST, zero + FIRST, before_mid)


def _with_seams(blocks: Iterable[Block]) -> Iterator[Block]:
    for block, found, flags in with_next_rows(blocks):
        if fields := step_fields.step_type_fields(block.layout):
            step_type, next_step_type = (block.leaves[field] for field in fields)
            found = np.where(flags & BREAK, found, FIRST)
            block.leaves[fields[1]] = seam(step_type, next_step_type, found, np.where)
        yield block
