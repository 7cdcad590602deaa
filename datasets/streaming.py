"""Items from files that do not fit in memory, and in which seeking is impossible or dear.

The shuffle pool is an ordinary store, so the items are the ones that loading would give, but its
large values stay encoded until they are drawn. Each round fills a third of it from several chains
at once, and hands out the items that this completed. The rest keeps the history that those items
need, and the items left over from a round.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree

from trajectory_tools.datasets.placement import ROW_OVERHEAD, OnDisk
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.arguments import MOST_ROWS
from trajectory_tools.schema.rows import ENDS, LAST, Block
from trajectory_tools.schema.specs import Array
from trajectory_tools.sources import indexing
from trajectory_tools.store import held, rule, step_fields
from trajectory_tools.store.anchors import CROSS, WHOLE, Anchors
from trajectory_tools.store.columns import Columns, packed_offsets
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.native import states_at
from trajectory_tools.store.ring import Ring
from trajectory_tools.store.store import Store
from trajectory_tools.views.feeds import NO_IDS, Feed, Start, Take
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import AnyView

_CHAINS_AT_ONCE = 8
_BYTES_A_CHAIN = 64 << 20  # An open chain holds a few chunks, or a few whole episodes.
_BLOCKS_A_CHAIN = 16


class Order(NamedTuple):
    is_shuffled: bool
    is_endless: bool


class _Size(NamedTuple):
    """Of a pool."""

    rows: int
    value_bytes: int  # For its strings and encoded values.
    lanes: int


def feed(
    agent: Hashable,
    series: OnDisk,
    view: AnyView,
    episodes: EpisodeFilter,
    budget: int,
    order: Order,
) -> Feed:
    size = _size(series, budget, order)

    def reader(rows: int) -> Reader:
        given = {
            field: held.HeldColumn(series.layout.specs[field], containers)
            for field, containers in series.containers.items()
        }
        store = Store(rows, agent=agent)
        index = RowIndex(rows, episode_ids.first_id())
        store.adopt(Ring(index, Columns(series.layout, rows, given=given)))
        return Reader(store, view, episodes)

    def start(at: Start) -> Take:
        return _Pool(series, reader(size.rows), size, order, at, count).take

    def refuse_empty() -> None:
        if episodes.workers == 1:
            _refuse_empty(reader(1))

    def count_in_a_pass() -> int:
        anchors = Anchors(indexing.row_index_of(series), reader(1).reach, episodes, None)
        anchors.catch_up()
        return anchors.count

    @functools.cache
    def count() -> int:
        return series.counted((reader(1).reach, episodes), count_in_a_pass)

    made = Feed.of(reader(1), start, None if order.is_endless else count)
    return dataclasses.replace(
        made,
        refuse_empty=refuse_empty,
        facts=lambda: (series.rows, size, made.facts()),
        is_fixed=True,
        is_streamed=True,
    )


def _size(series: Series, budget: int, order: Order) -> _Size:
    """Goes by the first values. Rounds also count bytes, in case later ones are larger."""
    packed = packed_offsets(series.layout, series.containers)[-1] + ROW_OVERHEAD
    values, chain_bytes = series.most_text_bytes() // max(series.rows, 1), _BYTES_A_CHAIN
    if series.containers:
        for block in itertools.islice(itertools.chain(*series.encoded_chains(True)), 1):
            values += int(held.sizes(block, list(series.containers)).mean())
            chain_bytes = max(chain_bytes, _BLOCKS_A_CHAIN * values * block.size)
    rows = min(max(budget // (packed + values), 3), MOST_ROWS)
    lanes = min(max(budget // chain_bytes, 2), _CHAINS_AT_ONCE) if order.is_shuffled else 1
    return _Size(rows, max(budget - rows * packed, 0), lanes)


def _refuse_empty(reader: Reader) -> NoReturn:
    view = reader.view
    reader.store.refuse(f"no valid item for {view} in the files. It needs {view.needs()}.")


@dataclasses.dataclass
class _Lane:
    chain: Chain | None = None
    rest: Block | None = None


class _Pool:
    def __init__(
        self,
        series: Series,
        reader: Reader,
        size: _Size,
        order: Order,
        at: Start,
        count_items: Callable[[], int],
    ) -> None:
        self._count_items = count_items
        self._series, self._reader, self._order, self._seed = series, reader, order, at.seed
        self._store, self._ring = reader.store, reader.store.known_ring()
        self._index = self._ring.index
        self._round, self._round_bytes = size.rows // 3, size.value_bytes // 3
        self._item_rows = reader.reach.behind + 1 + reader.reach.ahead
        if self._item_rows > self._round:
            self._refuse(f"one item of {reader.view}")
        self._takes_episodes = reader.reach.at_end == WHOLE or reader.reach.waits_for_end
        self._goal_seed, self._taken = (
            at.branch(0 if order.is_endless else at.epoch).seed,
            at.position,
        )
        lanes = 1 if self._takes_episodes else min(size.lanes, self._round // self._item_rows)
        self._lanes = [_Lane() for _ in range(lanes)]
        self._chains = collections.deque[Chain]()
        self._is_given = np.zeros(size.rows, bool)  # By slot.
        self._waiting, self._round_start = NO_IDS, 0
        self._unended = NO_IDS  # The first row of the newest episode, unless that is over.
        self._begin_pass(0 if order.is_endless else at.epoch)
        self._pass_over(at.position, at.batch_size)

    def _refuse(self, what: str) -> NoReturn:
        self._store.refuse(f"{what} does not fit in a third of the memory_budget. Raise it.")

    def _begin_pass(self, number: int) -> None:
        self._pass, self._random = number, np.random.default_rng([self._seed, number])
        chains = self._series.encoded_chains(whole_streams=self._reader.reach.at_end == CROSS)
        if self._order.is_shuffled:
            chains = [chains[i] for i in self._random.permutation(len(chains))]
        self._chains.extend(chains)
        self._found = 0

    def _pass_over(self, count: int, batch_size: int) -> None:
        """Reads as far as these items, and decodes none. All passes are as long as the first."""
        if self._reader.view.is_ragged:  # Its rounds depend on where its batches end.
            for _ in range(count // batch_size):
                while len(self._waiting) < batch_size and self._has_more():
                    self._fill()
                self._waiting = self._waiting[batch_size:]
            return
        while count > len(self._waiting):
            count, self._waiting = count - len(self._waiting), NO_IDS
            if self._order.is_endless and self._found and not self._is_in_pass():
                passes, count = divmod(count, self._found)
                self._pass += passes
            if not self._has_more():
                return
            self._fill()
        self._waiting = self._waiting[count:]

    def take(self, positions: Array) -> Batch:
        count, parts = len(positions), list[Any]()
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
        states = states_at(self._goal_seed, self._taken + np.arange(len(ids)))
        self._taken += len(ids)
        return self._reader.fetch(ids, self._count_items(), states)

    def _is_in_pass(self) -> bool:
        return bool(self._chains) or any(lane.chain for lane in self._lanes)

    def _has_more(self) -> bool:
        if self._is_in_pass():
            return True
        if self._order.is_endless:
            if not self._found:
                _refuse_empty(self._reader)
            self._begin_pass(self._pass + 1)
        return self._order.is_endless

    def _make_room(self) -> int:
        """The rows of the next round. They evict no episode that is yet to be handed out."""
        index = self._index
        if not self._takes_episodes:
            if not len(self._waiting):
                self._ring.release(self._round_start)
            return self._round
        starts = index.unfinished_starts()
        if self._reader.reach.waits_for_end:  # Even an episode that lacks its start has items.
            starts = self._unended
        needed = int(np.append(self._waiting, starts).min(initial=index.written))
        self._ring.release(needed)
        room = index.capacity - (index.written - needed)
        if not room:
            self._refuse("one batch" if len(self._waiting) else "one episode")
        return min(room, self._round)

    def _fill(self) -> None:
        index, room = self._index, self._make_room()
        self._round_start = index.written
        for number in range(len(self._lanes)):
            self._read(number, room // len(self._lanes), self._round_bytes // len(self._lanes))
        for span in index.spans(self._round_start, index.written):
            self._is_given[span] = False
        ids = self._reader.anchors().ids()
        ids = ids[~self._is_given[ids % index.capacity]]
        self._is_given[ids % index.capacity] = True
        if self._order.is_shuffled:
            self._random.shuffle(ids)
        self._found += len(ids)
        self._waiting = np.concatenate([self._waiting, ids])

    def _read(self, number: int, wanted: int, room: int) -> None:
        """Up to `wanted` rows whose values fit in `room`, but no fewer than one item has."""
        lane, may_add_row, least = self._lanes[number], not self._takes_episodes, self._item_rows
        unpacked = list(self._ring.columns.unpacked)
        while wanted and (lane.chain or self._chains):
            lane.chain = lane.chain or self._chains.popleft()
            block = lane.rest or next(lane.chain, None)
            if block is None:
                lane.chain = None
                continue
            block = block._replace(writer="pool", lanes=len(self._lanes), metadata={})
            if unpacked:
                sizes = np.cumsum(held.sizes(block.take(slice(wanted)), unpacked))
                if sizes[-1] > room:
                    wanted = min(max(int(sizes.searchsorted(room)), least, 1), wanted)
                room -= int(sizes[:wanted][-1])
            part = block.take(slice(wanted))
            lane.rest = block.take(slice(wanted, None)) if block.size > wanted else None
            part.row_info["lane"] = number
            opening = self._index.written + np.flatnonzero(rule.opens_episode(part.row_info))
            self._unended = np.append(self._unended, opening)[-1:]
            if part.row_info["flags"][-1] & ENDS:
                self._unended = NO_IDS
            self._store.add_block(part)
            wanted, least = wanted - part.size, least - part.size
            # An item shows whether the LAST row after it acts, so that row comes in the same round.
            if not wanted and may_add_row and _awaits_last_row(part):
                wanted, may_add_row = 1, False


def _awaits_last_row(block: Block) -> bool:
    newest = block.take(slice(-1, None))
    _, next_step_type = step_fields.step_types(newest)[:, 0]
    return bool(next_step_type == LAST and not newest.row_info["flags"][0] & ENDS)
