"""All agents' policies, acting together."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, IDLE, Actions, AgentSpec
from trajectory_tools.collectors.policies import bound, determinism, infos
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import ActingContext
from trajectory_tools.collectors.policies.pool import Draws, Pool
from trajectory_tools.collectors.policies.seats import Batch, Seats, SharedCall
from trajectory_tools.schema.recorded import POOL_INDEX
from trajectory_tools.schema.rows import FIRST, label
from trajectory_tools.schema.specs import Array, Layout

Policies: TypeAlias = PolicyLike | Mapping[Any, PolicyLike]
"""One policy that all agents share, or one for each."""


class Assignment:
    """Which policy each agent has, or will have when it joins."""

    def __init__(self, policies: Policies) -> None:
        self._given = copy.copy(policies) if isinstance(policies, Mapping) else policies
        self.changed: dict[Hashable, PolicyLike] = {}

    def of(self, agent: Hashable) -> PolicyLike:
        if agent in self.changed:
            return self.changed[agent]
        if not isinstance(self._given, Mapping):
            return self._given
        try:
            return self._given[agent]
        except KeyError:
            raise ValueError(
                f"agent {agent!r} has no policy; there are some for {list(self._given)}. "
                "Give it one, or None for random actions."
            ) from None

    def with_changes(self, changes: Mapping[Any, PolicyLike]) -> "Assignment":
        other = Assignment(self._given)
        other.changed = {**self.changed, **changes}
        return other


@dataclasses.dataclass
class _Player:
    """An agent, with a seat for its policy or for each policy of its pool."""

    spec: AgentSpec
    policy: PolicyLike
    batches: list[Batch]  # By index in the pool. A policy that is in it twice has one seat.
    draws: Draws | None
    info: Layout  # What is stored of it.
    has_not_acted: Array | None = None  # The copies in which this policy has yet to start.
    is_plain: bool = False  # Whether its one batch acts for it, and reports just its info.


class MultiAgentPolicy:
    def __init__(self, assignment: Assignment, copies: int, jit: bool | None) -> None:
        self.assignment, self._copies = assignment, copies
        self._random = np.random.default_rng()
        self._seats = Seats(copies, self._random, jit)
        self._draws = weakref.WeakKeyDictionary[Pool, Draws]()
        self.players: dict[Hashable, _Player] = {}
        self._refreshed: set[SharedCall] = set()

    def seed(self, sequence: np.random.SeedSequence) -> None:
        self._random.bit_generator.state = np.random.PCG64(sequence).state
        for batch in self._seats.batches():
            batch.policy.restart()
        for draws in self._draws.values():
            draws.restart()

    def expect_changes(self) -> None:
        """The user's code has run, and may have changed a value that a trace holds."""
        self._refreshed = set()

    def add(self, specs: Mapping[Hashable, AgentSpec]) -> None:
        """Seats agents with their policies. Nothing of them is stored until `store`."""
        policies = {agent: self.assignment.of(agent) for agent in specs}
        lone = [agent for agent, policy in policies.items() if not isinstance(policy, Pool)]
        wanted = [(agent, specs[agent], policies[agent]) for agent in lone]
        for (agent, spec, policy), batch in zip(wanted, self._seats.take(wanted, together=True)):
            self.players[agent] = _Player(spec, policy, [batch], None, infos.NO_INFO)
        for agent, policy in policies.items():
            if isinstance(policy, Pool):
                self.players[agent] = self._with_pool(agent, specs[agent], policy)

    def _with_pool(self, agent: Hashable, spec: AgentSpec, pool: Pool) -> _Player:
        distinct = {bound.identity(policy): policy for policy in pool.policies}
        wanted = [(agent, spec, policy) for policy in distinct.values()]
        taken = dict(zip(distinct, self._seats.take(wanted, together=False)))
        batches = [taken[bound.identity(policy)] for policy in pool.policies]
        if pool not in self._draws:
            self._draws[pool] = Draws(pool, self._copies, self._random)
        return _Player(spec, pool, batches, self._draws[pool], infos.NO_INFO)

    def remove(self, agent: Hashable) -> None:
        for batch in dict.fromkeys(self.players.pop(agent).batches):
            self._seats.leave(agent, batch)

    def take_over(self, agent: Hashable) -> None:
        """Its policy is new, so each episode under way is shown to it as starting."""
        self.players[agent].has_not_acted = np.ones(self._copies, bool)
        self.players[agent].is_plain = False
        self._seats.drop_oldest()

    def reported(self, agent: Hashable) -> list[Layout]:
        """The infos that its policies give."""
        player = self.players[agent]
        found = [batch.policy.info for batch in player.batches]
        return found if player.draws is None else [*found, infos.POOL_INFO]

    def store(self, agent: Hashable, info: Layout) -> None:
        self.players[agent].info = info

    def act(self, acting: Mapping[Hashable, Array], context: ActingContext) -> Actions:
        """The leaves of each acting agent's action, followed by those of its info."""
        shown: dict[Batch, dict[Hashable, Array]] = {}
        for agent, records in acting.items():
            player = self.players.get(agent)
            if player is not None and player.is_plain:
                shown.setdefault(player.batches[0], {})[agent] = records
            elif player is not None:
                for batch, part in self._parts(player, records):
                    shown.setdefault(batch, {})[agent] = part
        chosen: Actions = {}
        for call in dict.fromkeys([batch.call for batch in shown]):
            if call not in self._refreshed:
                call.refresh()
                self._refreshed.add(call)
            steps = [batch.steps(shown.get(batch, {})) for batch in call.batches]
            for batch, own, outputs in zip(
                call.batches, steps, call.run(steps, context, self._random)
            ):
                if batch in shown:
                    self._choose(batch, shown[batch], own, outputs, context, chosen)
        return chosen

    def _parts(self, player: _Player, records: Array) -> list[tuple[Batch, Array]]:
        """The records as each batch is to see them."""
        acts = records["status"] == ACTING
        if player.has_not_acted is not None:
            records = records.copy()
            records["step_type"][player.has_not_acted] = FIRST
            player.has_not_acted &= ~acts
            if not player.has_not_acted.any():
                player.has_not_acted = None
        if player.draws is None:
            info = player.batches[0].policy.info
            player.is_plain = player.has_not_acted is None and info.names == player.info.names
            return [(player.batches[0], records)]
        indices, parts = player.draws.indices(records), dict[Batch, Array]()
        for index in np.unique(indices[acts]).tolist():
            batch = player.batches[index]
            if batch not in parts:
                parts[batch] = records.copy()
                parts[batch]["status"] = IDLE
            parts[batch]["status"][acts & (indices == index)] = ACTING
        return list(parts.items())

    def _choose(
        self,
        batch: Batch,
        shown: Mapping[Hashable, Array],
        steps: Array,
        outputs: list[Array],
        context: ActingContext,
        chosen: Actions,
    ) -> None:
        try:
            if context.deterministic and batch.policy.is_always_random:
                raise ValueError(determinism.REFUSAL)
            leaves = batch.policy.choose(steps, outputs, context)
        except ValueError as error:
            error.args = (f"{label(next(iter(shown)))}{error}",)
            raise
        if len(batch.agents) == 1 and self.players[agent := batch.agents[0]].is_plain:
            chosen[agent] = leaves
            return
        for seat, agent in enumerate(batch.agents):
            if agent not in shown:
                continue
            streams = slice(seat * self._copies, (seat + 1) * self._copies)
            player, own = self.players[agent], [leaf[streams] for leaf in leaves]
            if player.is_plain:
                chosen[agent] = own
                continue
            count = len(player.spec.action.specs)
            log_prob = functools.partial(_log_prob, batch, steps, leaves[:count], streams)
            own[count:] = infos.completed(
                own[count:], batch.policy.info, player.info, own[:count], log_prob
            )
            chosen[agent] = _merged(player, shown[agent], own, chosen.get(agent))


def _log_prob(batch: Batch, steps: Array, action: list[Array], streams: slice) -> Array:
    return batch.policy.log_prob(steps, action)[streams]


def _merged(
    player: _Player, records: Array, leaves: list[Array], earlier: list[Array] | None
) -> list[Array]:
    """Adds the choices of one of a pool's policies to those of the others."""
    if player.draws is None:
        return leaves
    for place in player.info.under(POOL_INDEX):
        leaves[len(player.spec.action.specs) + place] = player.draws.indices(records)
    if earlier is None:
        return leaves
    acts = records["status"] == ACTING
    return [np.where(bound.by_stream(acts, new), new, old) for new, old in zip(leaves, earlier)]
