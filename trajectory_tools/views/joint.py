"""Joint samples: the same environment steps for every agent.

The view is applied to the joint stream, which has a row for each environment step. Each agent's
rows are then looked up by (episode, step). A step is drawn only if as many rows are found as the
joint stream counted, so an evicted or unfinished row never passes for an absence.
"""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.schema.rows import ACTS, LAST
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.anchors import CROSS, WHOLE, Share
from trajectory_tools.store.gather import ABSENT
from trajectory_tools.store.native import kernel
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import Transitions, View

_TRIES = 20
_CHUNK = 1 << 20  # Cells checked at once.


class JointInfo(NamedTuple):
    """What comes with one agent's part of a joint batch. Only the masks differ between agents."""

    ids: Any  # Of environment steps, for `AgentBuffers.update_priorities`.
    probabilities: Any
    weights: Any
    mask: Any  # False on padding, and where the agent is absent.
    present: Any  # [B]: whether the agent has any part in the item.
    state: Any  # The global state, shaped as the view shapes observations; () if there is none.
    next_state: Any  # For `Transitions`; otherwise ().


class JointReader(Reader):
    def __init__(
        self,
        joint: Store | None,
        agents: Mapping[Hashable, Store],
        view: View,
        share: Share,
        chosen: Collection[Hashable],
    ) -> None:
        if joint is None or joint.ring is None:
            raise ValueError(
                "aligned=True needs to know which rows share an environment step. Give it all the "
                "AgentBuffers that a MultiAgentDriver filled from several agents, or their files."
            )
        self._agents = {agent: Reader(store, view) for agent, store in agents.items()}
        super().__init__(joint, dataclasses.replace(view, fields=None), share)
        self.stores = [joint, *agents.values()]
        self._chosen = chosen
        self._by_step = self.rule.end in (WHOLE, CROSS)  # Columns are environment steps.

    def _rows(self, anchors: Array) -> tuple[Array, dict[Hashable, Array]]:
        """Which anchors have all their agents' rows, and the ids of those rows."""
        ring = self.store.known_ring()
        cells = self.view.grid(ring, anchors) if self._by_step else anchors[:, None]
        books = ring.books(np.maximum(cells, 0))
        missing, rows = books["peers"] * (cells >= 0).astype(int), {}
        keys = books["episode"].copy(), np.where(cells >= 0, books["step"], -1)
        for agent, reader in self._agents.items():
            ids = reader.store.find(*keys)
            if self._by_step:
                missing -= ids != ABSENT
            else:
                valid = reader.store.anchors(reader.rule).valid
                _keep_anchors(ids[:, 0], missing[:, 0], reader.store.known_ring().book, valid)
            rows[agent] = ids
        return ~missing.any(axis=1), rows

    def are_valid(self, ids: Array) -> Array:
        with locked(self.stores):
            valid = super().are_valid(ids)
            places = np.flatnonzero(valid)
            step = 256 if self.rule.end == WHOLE else max(_CHUNK // (self.rule.ahead + 1), 1)
            for start in range(0, len(places), step):
                part = places[start : start + step]
                valid[part] = self._rows(ids[part])[0]
            return valid

    def ids(self) -> Array:
        ids = super().ids()
        return ids[self.are_valid(ids)]

    def draw(self, count: int, random: Array | None = None) -> Batch:
        with locked(self.stores):
            ids, probabilities, weights = self.choose(count, random)
            complete, rows = self._rows(ids)
            if complete.all():
                return self._assemble(super().read(ids, probabilities, weights), rows)
            wanting, tries = np.flatnonzero(~complete), 0
            while len(wanting):
                tries += 1
                if tries == _TRIES and not self._any_can_be_drawn():
                    self.refuse_empty()
                more, chances, _ = self.choose(count, random)
                good = np.flatnonzero(self._rows(more)[0])[: len(wanting)]
                places, wanting = wanting[: len(good)], wanting[len(good) :]
                ids[places], probabilities[places] = more[good], chances[good]
            if self.store.settings is not None:
                weights = (
                    probabilities.min() / probabilities
                ) ** self.store.settings.current_beta()
            return self.read(ids, probabilities, weights)

    def _any_can_be_drawn(self) -> bool:
        ids, priorities = self.ids(), self.store.priorities
        if priorities is None:
            return len(ids) > 0
        return bool(priorities.values[ids % self.store.capacity].any())

    def refuse_empty(self) -> None:
        if not self.store.anchors(self.rule).count:
            super().refuse_empty()
        raise ValueError(
            f"no valid joint item for {self.view}: no environment step has a valid item for every "
            f"agent that took part, among {list(self._agents)}. Give the whole source."
        )

    def read(self, anchors: Array, probabilities: Array, weights: Array) -> Batch:
        steps = super().read(anchors, probabilities, weights)
        return self._assemble(steps, self._rows(anchors)[1])

    def _assemble(self, batch: Batch, rows: dict[Hashable, Array]) -> Batch:
        steps, shared = batch
        if isinstance(self.view, Transitions):
            states = steps.time_step.observation, steps.next_time_step.observation
        else:
            states = steps.observation, ()
        items, infos = {}, {}
        for agent in self._chosen:
            ids = rows[agent]
            items[agent], mask = self._read_agent(self._agents[agent], ids)
            present = (ids != ABSENT).any(axis=1)
            infos[agent] = JointInfo._make([*shared[:3], mask, present, *states])
        return items, infos

    def _read_agent(self, reader: Reader, ids: Array) -> tuple[Any, Array]:
        """An absent agent gets zeros, and the step type LAST, which stock agents give no loss."""
        ring, grid = reader.store.known_ring(), ids
        if ids.min(initial=0) != ABSENT:
            items, _, mask = reader.gather(
                ring, ids if self._by_step else reader.view.grid(ring, ids[:, 0])
            )
            return items, mask
        if not self._by_step:
            present = ids[:, 0] != ABSENT
            lines = reader.view.grid(ring, ids[present, 0])
            grid = np.full((len(ids), lines.shape[1]), ABSENT)
            grid[present] = lines
        items, found, mask = reader.gather(ring, grid)
        for step in items[::2] if isinstance(self.view, Transitions) else [items]:
            step.step_type[found < 0] = LAST
        return items, mask


@kernel
def _keep_anchors(ids: Array, missing: Array, book: Array, valid: Array) -> None:
    """Counts each row that is a valid anchor or a boundary row. The latter is an absence."""
    for i in range(len(ids)):
        if ids[i] != ABSENT:
            slot = ids[i] % len(book)
            if book[slot].flags & ACTS:
                missing[i] -= valid[slot]
            else:
                missing[i], ids[i] = missing[i] - 1, ABSENT
