"""Items from files that do not fit in memory.

The shuffle pool is an ordinary store, so the items are the ones that loading would give. Each round
fills a third of it from several chains at once, and hands out the items that this completed. The
other two thirds keep the history that those items need, and the items left over from a round.
"""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree

from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema.arguments import MOST_ROWS
from trajectory_tools.schema.rows import ENDS, LAST, Block
from trajectory_tools.store import step_fields
from trajectory_tools.store.anchors import CROSS, WHOLE
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.store import Store
from trajectory_tools.views.feeds import NO_IDS, Feed, Take
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import AnyView

_ROW_OVERHEAD = 64  # The row index, and the ids of the items waiting.
_CHAINS_AT_ONCE = 8
_BYTES_A_CHAIN = 64 << 20  # An open chain holds a few decoded chunks.


class Order(NamedTuple):
    is_shuffled: bool
    is_endless: bool


def bytes_in_memory(series: Series) -> int:
    return series.rows * (series.layout.row_bytes + _ROW_OVERHEAD) + series.most_text_bytes()


def feed(
    agent: Hashable,
    series: Series,
    view: AnyView,
    episodes: EpisodeFilter,
    budget: int,
    order: Order,
    seed: int | None,
) -> Feed:
    capacity = min(max(budget * series.rows // max(bytes_in_memory(series), 1), 3), MOST_ROWS)
    lanes = min(max(budget // _BYTES_A_CHAIN, 2), _CHAINS_AT_ONCE) if order.is_shuffled else 1
    epochs = np.random.default_rng(seed)  # Shared by iterators: each pass has a new order.

    def reader(rows: int) -> Reader:
        store = Store(rows, agent=agent)
        store.declare(series.layout)
        return Reader(store, view, episodes)

    def start() -> Take:
        random = np.random.default_rng(seed) if order.is_endless else epochs
        return _Pool(series, reader(capacity), lanes, order, random).take

    def refuse_empty() -> None:
        if episodes.workers == 1:
            _refuse_empty(reader(1))

    return dataclasses.replace(
        Feed.of(reader(1), start, order.is_endless), refuse_empty=refuse_empty
    )


def _refuse_empty(reader: Reader) -> NoReturn:
    view = reader.view
    reader.store.refuse(f"no valid item for {view} in the files. It needs {view.needs()}.")


@dataclasses.dataclass
class _Lane:
    chain: Chain | None = None
    rest: Block | None = None


class _Pool:
    def __init__(
        self, series: Series, reader: Reader, lanes: int, order: Order, random: np.random.Generator
    ) -> None:
        self._series, self._reader, self._order, self._random = series, reader, order, random
        self._store, self._index = reader.store, reader.store.known_ring().index
        self._round = self._index.capacity // 3
        item_rows = reader.reach.behind + 1 + reader.reach.ahead
        if item_rows > self._round:
            self._refuse(f"one item of {reader.view}")
        self._takes_episodes = reader.reach.at_end == WHOLE
        lanes = 1 if self._takes_episodes else min(lanes, self._round // item_rows)
        self._lanes = [_Lane() for _ in range(lanes)]
        self._chains = collections.deque[Chain]()
        self._is_given = np.zeros(self._index.capacity, bool)  # By slot.
        self._waiting = NO_IDS
        self._begin_pass()

    def _refuse(self, what: str) -> NoReturn:
        self._store.refuse(f"{what} does not fit in a third of the memory_budget. Raise it.")

    def _begin_pass(self) -> None:
        chains = self._series.chains(whole_streams=self._reader.reach.at_end == CROSS)
        if self._order.is_shuffled:
            chains = [chains[i] for i in self._random.permutation(len(chains))]
        self._chains.extend(chains)
        self._found = 0

    def take(self, count: int) -> Batch:
        parts: list[Any] = []
        while len(self._waiting) < count and self._has_more():
            if len(self._waiting) and not self._reader.view.is_ragged:
                count -= len(self._waiting)  # Gather them before the pool moves on.
                parts.append(self._fetch(len(self._waiting)))
            self._fill()
        if not parts:
            return self._fetch(count)
        parts.append(self._fetch(count))
        batch: Any = optree.tree_map(lambda *leaves: np.concatenate(leaves), *parts)
        return batch  # type: ignore[no-any-return]

    def _fetch(self, count: int) -> Batch:
        ids, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._reader.fetch(ids, self._series.rows)

    def _has_more(self) -> bool:
        if self._chains or any(lane.chain for lane in self._lanes):
            return True
        if self._order.is_endless:
            if not self._found:
                _refuse_empty(self._reader)
            self._begin_pass()
        return self._order.is_endless

    def _room(self) -> int:
        """The rows of the next round. They evict no episode that is yet to be handed out."""
        if not self._takes_episodes:
            return self._round
        starts = np.append(self._waiting, self._index.unfinished_starts())
        room = self._index.capacity - (
            self._index.written - starts.min(initial=self._index.written)
        )
        if not room:
            self._refuse("one batch" if len(self._waiting) else "one episode")
        return min(int(room), self._round)

    def _fill(self) -> None:
        index, start, room = self._index, self._index.written, self._room()
        for number in range(len(self._lanes)):
            self._read(number, room // len(self._lanes))
        for span in index.spans(start, index.written):
            self._is_given[span] = False
        ids = self._reader.anchors().ids()
        ids = ids[~self._is_given[ids % index.capacity]]
        self._is_given[ids % index.capacity] = True
        if self._order.is_shuffled:
            self._random.shuffle(ids)
        self._found += len(ids)
        self._waiting = np.concatenate([self._waiting, ids])

    def _read(self, number: int, wanted: int) -> None:
        lane, may_add_row = self._lanes[number], not self._takes_episodes
        while wanted and (lane.chain or self._chains):
            lane.chain = lane.chain or self._chains.popleft()
            block = lane.rest or next(lane.chain, None)
            if block is None:
                lane.chain = None
                continue
            block = block._replace(writer="pool", lanes=len(self._lanes), metadata={})
            part = block.take(slice(wanted))
            lane.rest = block.take(slice(wanted, None)) if block.size > wanted else None
            part.row_info["lane"] = number
            self._store.add_block(part)
            wanted -= part.size
            # An item shows whether the LAST row after it acts, so that row comes in the same round.
            if not wanted and may_add_row and _awaits_last_row(part):
                wanted, may_add_row = 1, False


def _awaits_last_row(block: Block) -> bool:
    newest = block.take(slice(-1, None))
    _, next_step_type = step_fields.step_types(newest)[:, 0]
    return bool(next_step_type == LAST and not newest.row_info["flags"][0] & ENDS)
