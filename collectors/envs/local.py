"""Copies in this process: adapters write each agent's steps into the records of a tick."""

import abc
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs import spaces
from trajectory_tools.collectors.envs.steps import ACTING, MASK, Actions, AgentSpec, Tick, Traits
from trajectory_tools.collectors.labels import Labels
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, JOINT, LAST, MID, label
from trajectory_tools.schema.spaces import spec_of
from trajectory_tools.schema.specs import Array, Layout


class Adapter(abc.ABC):
    """Drives one environment object, which holds `size` copies."""

    size = 1
    traits: Traits
    copies: "LocalCopies"
    index: int  # Of its first copy.

    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, seed: int | None) -> None: ...

    @abc.abstractmethod
    def step(self, actions: Actions) -> None: ...


class LocalCopies:
    def __init__(self, adapters: Sequence[Adapter], labels: Labels | None, state: bool) -> None:
        self.adapters, self.labels, self.wants_state = adapters, labels, state
        self.traits, self.size = adapters[0].traits, 0
        for adapter in adapters:
            adapter.copies, adapter.index = self, self.size
            self.size += adapter.size
        if labels is not None and not self.traits.pausable:
            raise ValueError("labels need single environments: pass a factory and num_envs")
        self.label_layout = None if labels is None else labels.layout()
        self.specs: dict[Hashable, AgentSpec] = {}
        self.shifts: dict[Hashable, list[Any]] = {}
        self.masked: set[Hashable] = set()  # The agents whose masks come from the info.
        self.tick = Tick({}, {})

    def reset(self, seeds: Sequence[int] | None) -> Tick:
        self.tick = Tick({}, {})
        for adapter in self.adapters:
            adapter.reset(None if seeds is None else seeds[adapter.index])
        return self.tick

    def step(self, actions: Actions, active: Array | None) -> Tick:
        self.tick = Tick({}, {})
        for adapter in self.adapters:
            if active is None or active[adapter.index]:
                adapter.step(actions)
        return self.tick

    def close(self) -> None:
        for adapter in self.adapters:
            if hasattr(adapter.env, "close"):
                adapter.env.close()

    def declare(self, agent: Hashable, observation: Any, action: Any) -> None:
        extras = None if self.labels is None or agent is JOINT else self.labels.extras()
        try:
            self.specs[agent] = AgentSpec(observation, action, extras)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None

    def declare_spaces(self, agent: Hashable, observed: Any, acted: Any, mask: Any) -> None:
        """`mask` is the spec of a mask that comes in the info, if one does."""
        try:
            observation = spec_of(observed, "the observation")
            action, shifts = spaces.action_spec_of(acted)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None
        if mask is not None and not (isinstance(observation, dict) and MASK in observation):
            observation = spaces.with_mask(observation, mask)
            self.masked.add(agent)
        if any(shift is not None for shift in shifts):
            self.shifts[agent] = shifts
        self.declare(agent, observation, action)

    def records(self, agent: Hashable, final: bool) -> Array:
        table = self.tick.final if final else self.tick.acting
        if agent not in table:
            table[agent] = np.zeros(self.size, self.specs[agent].dtype)
        return table[agent]

    def action(self, agent: Hashable, actions: Actions, where: int | slice) -> Any:
        """A copy of an action, as the environment wants it."""
        leaves = [
            leaf[where] if leaf.ndim == 1 and where.__class__ is int else leaf[where].copy()
            for leaf in actions[agent]
        ]
        if agent in self.shifts:
            leaves = [
                leaf if shift is None else leaf + shift
                for leaf, shift in zip(leaves, self.shifts[agent])
            ]
        return self.specs[agent].action.unflatten(leaves)

    def with_mask(
        self, agent: Hashable, observation: Any, info: Any, outer: tuple[int, ...]
    ) -> Any:
        """The observation with the info's mask. If the info has none, every action is legal."""
        mask = info.get(MASK) if isinstance(info, Mapping) else None
        if agent not in self.masked:
            if mask is not None and not self.specs[agent].mask_fields:
                raise ValueError(
                    f"{label(agent)}the info has an {MASK!r} now, but had none at the first reset. "
                    "Return one from reset() too."
                )
            return observation
        if mask is None:
            spec = self.specs[agent].observation.spec[MASK]
            mask = map_leaves(lambda part: np.ones(outer + part.shape, part.dtype), spec)
        return spaces.with_mask(observation, mask)


def checked(agent: Hashable, what: str, layout: Layout, value: Any, outer: tuple[int, ...]) -> Any:
    """The leaves of a value that its spec can hold. Floats may be rounded; nothing else is lost."""
    try:
        leaves = layout.leaves(value)
        for i, spec in enumerate(layout.specs):
            leaf = leaves[i]
            if leaf.__class__ is not np.ndarray:
                leaf = leaves[i] = np.asarray(leaf)
            if leaf.shape != outer + spec.shape:
                raise ValueError(
                    f"field {layout.names[i]!r}: expected shape {outer + spec.shape}, found "
                    f"{leaf.shape}. Make it agree with its space."
                )
            if leaf.dtype != spec.dtype and not _fits(leaf, spec.dtype):
                layout.check_dtype(i, leaf.dtype)
    except ValueError as error:
        who = "the global state: " if agent is JOINT else f"{label(agent)}{what}: "
        raise ValueError(f"{who}{error}".replace("field '': ", "")) from None
    return leaves


def _fits(values: Array, dtype: np.dtype[Any]) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or bool((values.astype(dtype) == values).all())


class Single(Adapter):
    """An adapter for one copy. It `put`s each agent's step, and then `commit`s the copy's."""

    episode = steps = peers = 0

    def begin(self) -> None:
        self.episode, self.steps, self.peers = self.episode + 1, 0, 0

    def put(
        self,
        agent: Hashable,
        step_type: int,
        reward: Any,
        discount: Any,
        observation: Any,
        info: Any,
    ) -> None:
        copies = self.copies
        spec = copies.specs[agent]
        if info or agent in copies.masked:
            observation = copies.with_mask(agent, observation, info, ())
        leaves = checked(agent, "the observation", spec.observation, observation, ())
        if copies.labels is not None:
            leaves += self._label(agent, copies.labels)
        if reward.__class__ is not float:
            reward = _number(agent, reward)
        # The fields of HEADER in order. One assignment is many times faster than one a field.
        steps = self.steps
        header = ACTING, 0, step_type, steps, discount, self.episode, reward, reward, steps
        copies.records(agent, step_type == LAST)[self.index] = (*header, *leaves)
        self.peers += 1

    def _label(self, agent: Hashable, labels: Labels) -> list[Any]:
        value, layout = labels.function(self.env, agent), self.copies.label_layout
        assert layout is not None
        if value is None:
            return [False, *[0] * len(layout.specs)]
        return [True, *checked(agent, "the label", layout, value, ())]

    def commit(self, over: bool, state: Any = ()) -> None:
        copies = self.copies
        if JOINT not in copies.specs:
            copies.declare(JOINT, Layout.of(state, outer_rank=0).spec, ())
        layout = copies.specs[JOINT].observation
        leaves = checked(JOINT, "", layout, state, ()) if layout.specs else ()
        step_type = MID if self.steps else FIRST
        if over:
            step_type = LAST
        header = ACTING, self.peers, step_type, self.steps, 1, self.episode, 0, 0, self.steps
        copies.records(JOINT, over)[self.index] = (*header, *leaves)
        self.steps, self.peers = self.steps + 1, 0
        if over:
            self.reset(None)


def _number(agent: Hashable, reward: Any) -> float:
    if isinstance(reward, int | np.number):
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{label(agent)}expected one number as the reward, found {reward!r}")
    return float(array.item())


class Batched(Adapter):
    """An adapter for copies that step together, in arrays."""

    def __init__(self, env: Any, size: int) -> None:
        super().__init__(env)
        self.size = size
        self.episodes, self.steps = np.zeros(size, np.int64), np.zeros(size, np.int32)
        self._peers = np.zeros(size, np.uint16)

    @property
    def where(self) -> slice:
        return slice(self.index, self.index + self.size)

    def begin(self, which: Array) -> None:
        self.episodes[which] += 1
        self.steps[which] = 0

    def put(
        self,
        agent: Hashable,
        which: Array,
        step_type: Any,
        reward: Any,
        discount: Any,
        observation: Any,
    ) -> None:
        """Records the copies in `which`. `step_type` is LAST itself, or other step types."""
        spec = self.copies.specs[agent]
        leaves = checked(agent, "the observation", spec.observation, observation, (self.size,))
        fields = {
            "step_type": step_type,
            "discount": discount,
            "reward": reward,
            "raw_reward": reward,
        }
        fields.update(zip(spec.observation_fields, leaves))
        self._write(agent, which, step_type is LAST, fields)
        self._peers += which

    def commit(self, which: Array, over: bool) -> None:
        if JOINT not in self.copies.specs:
            self.copies.declare(JOINT, (), ())
        step_type = LAST if over else np.where(self.steps, MID, FIRST)
        fields = {
            "peers": self._peers,
            "step_type": step_type,
            "discount": 1,
            "raw_steps": self.steps,
        }
        self._write(JOINT, which, over, fields)
        self.steps += which
        self._peers[which] = 0

    def _write(self, agent: Hashable, which: Array, final: bool, fields: dict[str, Any]) -> None:
        """The first write of a tick goes straight into its table, and later ones are merged."""
        tick = self.copies.tick
        is_first_write = agent not in (tick.final if final else tick.acting)
        target = self.copies.records(agent, final)[self.where]
        records = target if is_first_write else np.zeros_like(target)
        records["status"] = which  # True is ACTING, and False is IDLE.
        records["step"], records["episode"] = self.steps, self.episodes
        for name, value in fields.items():
            records[name] = value
        if not is_first_write:
            target[which] = records[which]
