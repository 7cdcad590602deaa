"""Lets policies that record different things write into one buffer, as a random warm-up does."""

import dataclasses
import weakref

import numpy as np

from trajectory_tools.collectors.envs.steps import MASK, AgentSpec
from trajectory_tools.collectors.policies import uniform
from trajectory_tools.collectors.row_maker import Joined, Rows, as_block
from trajectory_tools.schema import recorded
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.ring import Ring
from trajectory_tools.store.store import Store


@dataclasses.dataclass
class _RandomRows:
    """A ring's rows before the id `stop` hold random actions."""

    spec: AgentSpec
    stop: int


_RANDOM_ROWS = weakref.WeakKeyDictionary[object, _RandomRows]()  # By row index.


def add(store: Store, rows: Rows, writer: str, if_random: AgentSpec | None) -> None:
    """`if_random` is the agent's spec if all these actions were drawn at random."""
    with store.lock:
        ring = store.ring
        takes_payload = ring is not None and ring.takes_payload(rows.layout)
        if takes_payload and isinstance(rows, Joined) and not rows.metadata:
            store.add_payload(rows.payload, rows.row_info, writer, rows.lanes)
        else:
            block = as_block(rows)._replace(writer=writer)
            if ring is not None and ring.layout.names != block.layout.names:
                block = _reconciled(store, ring, block, if_random)
            store.add_block(block)
        if if_random is not None:
            _note_random(store.known_ring().index, len(rows.row_info), if_random)


def _note_random(index: RowIndex, count: int, spec: AgentSpec) -> None:
    """The newest `count` rows are random. That is kept only if all those before them are too."""
    known, written = _RANDOM_ROWS.get(index), index.written
    if known is not None and known.stop == written - count:
        known.spec, known.stop = spec, written
    elif index.oldest >= written - count:
        _RANDOM_ROWS[index] = _RandomRows(spec, written)


def _reconciled(store: Store, ring: Ring, block: Block, if_random: AgentSpec | None) -> Block:
    """Gives each side the recorded entries that only the other has. Other differences remain."""
    wide = recorded.joined(ring.layout, block.layout)
    if wide is None:
        return block
    if wide.difference(ring.layout):
        known = _RANDOM_ROWS.get(ring.index)
        spec, stop = (None, 0) if known is None else (known.spec, known.stop)
        masks = ["observation"] if spec is not None and spec.mask_fields else []
        needed = ring.layout.only("action", *masks)

        def log_probs(ids: Array) -> Array:
            return np.where(ids < stop, _log_probs(ring.read(ids, needed), spec), np.nan)

        store.widen(wide, log_probs)
    leaves = dict(zip(block.layout.names, block.leaves))
    leaves |= recorded.stand_ins(block, block.layout, wide, lambda: _log_probs(block, if_random))
    return block._replace(layout=wide, leaves=[leaves[name] for name in wide.names])


def _log_probs(rows: Block, if_random: AgentSpec | None) -> Array:
    if if_random is None or not rows.size:
        return np.full(rows.size, np.nan)
    steps = np.zeros(rows.size, [(name, if_random.dtype[name]) for name in if_random.mask_fields])
    for name, field in zip(if_random.mask_fields, rows.layout.under("observation", MASK)):
        steps[name] = rows.leaves[field]
    action = [rows.leaves[field] for field in rows.layout.under("action")]
    found = uniform.log_prob(if_random, steps, action)
    return np.where(np.isfinite(found), found, 0)  # The filler of a boundary row may be illegal.
