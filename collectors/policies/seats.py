"""Seats: a bound policy serves a fixed number of agents as one batch, whoever they are.

An agent that joins, or changes its policy, takes a free seat, or one in a second batch that borrows
the first one's trace. So a policy that has been seen before is not traced again, and an agent that
has left takes no room.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec, join_records
from trajectory_tools.collectors.policies import binding, bound
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy
from trajectory_tools.collectors.policies.compiled import CompiledCall
from trajectory_tools.schema.rows import naming
from trajectory_tools.schema.specs import Array

MOST_UNUSED = 256
"""Policies that are kept traced although no agent has them now."""


@dataclasses.dataclass(eq=False)
class Batch:
    source: PolicyLike  # Kept, so that its id is not used again.
    policy: BoundPolicy
    agents: list[Hashable | None]  # By seat.
    idle: Array  # Stands in for the records of a seat that has none.
    call: "SharedCall"
    last_left: dict[int, Hashable] = dataclasses.field(default_factory=dict)  # Who, by seat.

    def steps(self, shown: Mapping[Hashable, Array]) -> Array:
        if len(self.agents) == 1:
            return shown.get(self.agents[0], self.idle)
        return join_records([shown.get(agent, self.idle) for agent in self.agents])


class SharedCall:
    """Batches whose graphs run in one compiled call."""

    def __init__(self, jit: bool | None) -> None:
        self.batches: list[Batch] = []
        self._jit = jit
        self._compiled: dict[bool, CompiledCall] = {}

    def refresh(self) -> None:
        for call in self._compiled.values():
            call.refresh()

    def release(self, batch: Batch) -> None:
        """Takes out a batch, which may be one that fails, unless the call has been traced."""
        if not any(call.is_traced for call in self._compiled.values()):
            self.batches.remove(batch)
            self._compiled = {}
            batch.call = SharedCall(self._jit)
            batch.call.batches.append(batch)

    def run(
        self, steps: list[Array], context: ActingContext, random: np.random.Generator
    ) -> list[list[Array]]:
        """The outputs of each batch, from its steps."""
        inputs = [batch.policy.inputs(own, context) for batch, own in zip(self.batches, steps)]
        if self.batches[0].policy.graph is None:
            return [[]]
        return self.execute(inputs, context, random)

    def execute(
        self, inputs: list[list[Array]], context: ActingContext, random: np.random.Generator
    ) -> list[list[Array]]:
        if context.deterministic not in self._compiled:
            policies = [batch.policy for batch in self.batches]
            self._compiled[context.deterministic] = CompiledCall(
                policies, self._agents, context.deterministic, self._jit
            )
        seed = int(random.bit_generator.random_raw())
        return self._compiled[context.deterministic](inputs, seed)

    def _agents(self) -> list[Hashable]:
        """One of each batch, for errors. None if it has none now."""
        return [next((a for a in batch.agents if a is not None), None) for batch in self.batches]


class BorrowedCall(SharedCall):
    """Runs one batch in the place that a batch of the same kind and size has in its own call."""

    def __init__(self, lender: Batch) -> None:
        super().__init__(None)
        self.lender = lender

    def refresh(self) -> None:
        self.lender.call.refresh()

    def release(self, batch: Batch) -> None:
        pass

    def execute(
        self, inputs: list[list[Array]], context: ActingContext, random: np.random.Generator
    ) -> list[list[Array]]:
        call = self.lender.call
        everyones = [
            inputs[0] if batch is self.lender else batch.policy.inputs(batch.steps({}), context)
            for batch in call.batches
        ]
        outputs = call.execute(everyones, context, random)[call.batches.index(self.lender)]
        self.batches[0].policy.is_always_random = self.lender.policy.is_always_random
        return [outputs]


class Seats:
    def __init__(self, copies: int, random: np.random.Generator, jit: bool | None) -> None:
        self._copies, self._random, self._jit = copies, random, jit
        self._by_kind: dict[Hashable, list[Batch]] = {}
        self._unused: dict[Batch, None] = {}  # The longest unused first.
        self._kinds: dict[Batch, Hashable] = {}

    def batches(self) -> list[Batch]:
        return list(self._kinds)

    def take(
        self, wanted: Sequence[tuple[Hashable, AgentSpec, PolicyLike]], together: bool
    ) -> list[Batch]:
        """Seats each agent with a policy. New batches share a call if they come `together`."""
        alike: dict[Hashable, list[int]] = {}
        for place, (_, spec, source) in enumerate(wanted):
            alike.setdefault((bound.identity(source), spec.signature()), []).append(place)
        free = {kind: self._free_seats(kind) for kind in alike}
        made, shared = {}, SharedCall(self._jit)
        for kind, places in alike.items():  # All that can fail comes before any seat is taken.
            if (missing := len(places) - len(free[kind])) > 0:
                made[kind] = self._sibling(kind, missing) or self._new_batch(
                    *wanted[places[0]], missing, shared if together else None
                )
        for kind, batch in made.items():
            self._by_kind.setdefault(kind, []).append(batch)
            self._kinds[batch] = kind
            free[kind] += [(batch, seat) for seat in range(len(batch.agents))]
        taken = {}
        for kind, places in alike.items():
            for place in places:
                agent = wanted[place][0]
                own = (one for one in free[kind] if one[0].last_left.get(one[1]) == agent)
                batch, seat = next(own, free[kind][0]) if len(places) == 1 else free[kind][0]
                free[kind].remove((batch, seat))
                batch.agents[seat], taken[place] = agent, batch
                self._unused.pop(batch, None)
        return [taken[place] for place in range(len(wanted))]

    def _new_batch(
        self,
        agent: Hashable,
        spec: AgentSpec,
        source: PolicyLike,
        seats: int,
        call: SharedCall | None,
    ) -> Batch:
        with naming(agent):
            policy = binding.bind(source, spec, seats * self._copies, self._random)
        if call is None or policy.graph is None:
            call = SharedCall(self._jit)
        idle = np.zeros(self._copies, spec.dtype)
        call.batches.append(Batch(source, policy, [None] * seats, idle, call))
        return call.batches[-1]

    def _sibling(self, kind: Hashable, seats: int) -> Batch | None:
        """A batch that borrows a trace, if there is one for enough seats."""
        for known in self._by_kind.get(kind, ()):
            lender = known.call.lender if isinstance(known.call, BorrowedCall) else known
            if lender.policy.graph is not None and len(lender.agents) >= seats:
                call, agents = BorrowedCall(lender), [None] * len(lender.agents)
                call.batches.append(
                    Batch(lender.source, lender.policy.sibling(), [*agents], lender.idle, call)
                )
                return call.batches[0]
        return None

    def _free_seats(self, kind: Hashable) -> list[tuple[Batch, int]]:
        return [
            (batch, seat)
            for batch in self._by_kind.get(kind, ())
            for seat, agent in enumerate(batch.agents)
            if agent is None
        ]

    def leave(self, agent: Hashable, batch: Batch) -> None:
        seat = batch.agents.index(agent)
        batch.agents[seat], batch.last_left[seat] = None, agent
        if all(other is None for other in batch.agents):
            self._unused[batch] = None
            batch.call.release(batch)

    def drop_oldest(self) -> None:
        while len(self._unused) > MOST_UNUSED:
            batch = next(iter(self._unused))
            del self._unused[batch]
            kind = self._kinds.pop(batch)
            self._by_kind[kind].remove(batch)
            if not self._by_kind[kind]:
                del self._by_kind[kind]
