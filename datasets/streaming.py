"""Items from files that do not fit in memory.

The shuffle pool is an ordinary store, so the items are the ones that loading would give. Each round
fills a third of it from several chains at once, and hands out the items that this completed. The
other two thirds keep the history that those items need, and the items left over from a round.
"""

import collections
import dataclasses
from collections.abc import Hashable

import numpy as np
import optree

from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema.rows import BREAK, Block
from trajectory_tools.store.anchors import CROSS, WHOLE, Share
from trajectory_tools.store.ring import MAX_CAPACITY, OUTGROWN
from trajectory_tools.store.store import Store
from trajectory_tools.views.feeds import NO_IDS, Feed, Take
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import View

ROW_OVERHEAD = 64  # The store's books, and the ids of the items waiting.
_CHAINS_AT_ONCE = 8
_BYTES_A_CHAIN = 64 << 20  # An open chain holds a few decoded chunks.


def streamed(
    agent: Hashable,
    series: Series,
    view: View,
    share: Share,
    budget: int,
    *,
    shuffle: bool,
    endless: bool,
    seed: int | None,
) -> Feed:
    capacity = min(max(budget // (series.layout.row_bytes + ROW_OVERHEAD), 3), MAX_CAPACITY)
    lanes = min(max(budget // _BYTES_A_CHAIN, 2), _CHAINS_AT_ONCE) if shuffle else 1
    orders = np.random.default_rng(seed)

    def reader(rows: int) -> Reader:
        store = Store(rows, agent=agent)
        store.declare(series.layout)
        return Reader(store, view, share)

    def start() -> Take:
        random = np.random.default_rng(seed) if endless else orders
        return _Pool(series, reader(capacity), lanes, random if shuffle else None, endless).take

    def refuse_empty() -> None:
        if share.workers == 1:
            _refuse_empty(reader(1))

    return dataclasses.replace(Feed.of(reader(1), start), refuse_empty=refuse_empty)


def _refuse_empty(reader: Reader) -> None:
    view = reader.view
    reader.store.refuse(f"no valid item for {view} in the files: it needs {view.needs()}")


@dataclasses.dataclass
class _Lane:
    chain: Chain | None = None
    rest: Block | None = None
    fresh: bool = True


class _Pool:
    def __init__(
        self,
        series: Series,
        reader: Reader,
        lanes: int,
        random: np.random.Generator | None,
        endless: bool,
    ) -> None:
        self._series, self._reader, self._random, self._endless = series, reader, random, endless
        self._store, self._ring = reader.store, reader.store.known_ring()
        self._round = self._ring.capacity // 3
        reach = reader.rule.behind + reader.rule.ahead + 1
        if reach > self._round:
            self._refuse(f"one item of {reader.view}")
        self._lanes = [_Lane() for _ in range(min(lanes, self._round // reach))]
        self._lanes = self._lanes[:1] if reader.rule.end == WHOLE else self._lanes
        self._chains: collections.deque[Chain] = collections.deque()
        self._given = np.zeros(self._ring.capacity, bool)
        self._waiting = NO_IDS
        self._ragged = reader.view.ragged
        self._found = 0
        self._begin_pass()

    def _refuse(self, what: str) -> None:
        self._store.refuse(f"{what} does not fit in a third of the memory_budget. Raise it.")

    def _begin_pass(self) -> None:
        chains = self._series.chains(whole_streams=self._reader.rule.end == CROSS)
        order = (
            range(len(chains)) if self._random is None else self._random.permutation(len(chains))
        )
        self._chains.extend(chains[i] for i in order)
        self._found = 0

    def take(self, count: int) -> Batch:
        parts = []
        while len(self._waiting) < count and self._has_more():
            if not self._ragged and len(self._waiting):  # Gather them before the pool moves on.
                count -= len(self._waiting)
                parts.append(self._fetch(len(self._waiting)))
            self._fill()
        last = self._fetch(count)
        return optree.tree_map(lambda *x: np.concatenate(x), *parts, last) if parts else last

    def _fetch(self, count: int) -> Batch:
        ids, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._reader.fetch(ids, self._series.rows)

    def _has_more(self) -> bool:
        if self._chains or any(lane.chain for lane in self._lanes):
            return True
        if self._endless:
            if not self._found:
                _refuse_empty(self._reader)
            self._begin_pass()
        return self._endless

    def _fill(self) -> None:
        ring, start = self._ring, self._ring.written
        for number in range(len(self._lanes)):
            self._read(number, self._round // len(self._lanes))
        if ring.counters[OUTGROWN] and self._reader.rule.end == WHOLE:
            self._refuse("one episode")
        if not self._reader.are_valid(self._waiting).all():
            self._refuse("one batch")
        for span in ring.spans(start, ring.written):
            self._given[span] = False
        ids = self._store.anchors(self._reader.rule).ids()
        ids = ids[~self._given[ids % ring.capacity]]
        self._given[ids % ring.capacity] = True
        if self._random is not None:
            self._random.shuffle(ids)
        self._found += len(ids)
        self._waiting = np.concatenate([self._waiting, ids])

    def _read(self, number: int, wanted: int) -> None:
        lane = self._lanes[number]
        while wanted and (lane.chain or self._chains):
            if lane.chain is None:
                lane.chain, lane.fresh = self._chains.popleft(), True
            block = lane.rest or next(lane.chain, None)
            if block is None:
                lane.chain = None
                continue
            part, rest = block.take(slice(wanted)), block.take(slice(wanted, None))
            lane.rest = rest if len(rest.marks) else None
            if len(part.marks):
                part.marks["lane"] = number
                part.marks["flags"][0] |= BREAK * lane.fresh
                self._store.add_block(part._replace(writer="pool", lanes=len(self._lanes)))
                wanted, lane.fresh = wanted - len(part.marks), False
