"""Copies in this process: adapters write each agent's steps into the records of a tick."""

import abc
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs import masks, spaces, twins
from trajectory_tools.collectors.envs.agent_format import AgentFormat
from trajectory_tools.collectors.envs.infos import KeptInfo
from trajectory_tools.collectors.envs.state import GlobalState
from trajectory_tools.collectors.envs.steps import Actions, AgentSpec, Tick, Traits
from trajectory_tools.collectors.labels import Labels
from trajectory_tools.schema.rows import JOINT, naming
from trajectory_tools.schema.specs import Array


@dataclasses.dataclass(frozen=True)
class Recorded:
    """The arguments of `make_env` that say what is stored."""

    labels: Labels | None
    info: KeptInfo | None
    fields: Sequence[str] | None
    state: bool | None


class Adapter(abc.ABC):
    """Drives one environment object, which holds `size` copies."""

    size = 1
    traits: Traits
    copies: "LocalCopies"
    index: int  # Of its first copy.

    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, seeds: list[int] | None) -> None:
        """Takes a seed for each of its copies."""

    @abc.abstractmethod
    def step(self, actions: Actions) -> None: ...


class LocalCopies:
    def __init__(self, adapters: Sequence[Adapter], recorded: Recorded) -> None:
        self.adapters, self._fields = adapters, recorded.fields
        self.labels, self.kept_info = recorded.labels, recorded.info
        self.state = GlobalState(recorded.state)
        self.traits, self.size = adapters[0].traits, 0
        for adapter in adapters:
            adapter.copies, adapter.index = self, self.size
            self.size += adapter.size
        if self.labels is not None and not self.traits.pausable:
            raise ValueError("labels need single environments: pass a factory and num_envs")
        self.label_layout = None if self.labels is None else self.labels.layout()
        self.specs: dict[Hashable, AgentSpec] = {}
        self.formats: dict[Hashable, AgentFormat] = {}
        self._shared_formats: dict[Hashable, AgentFormat] = {}
        self.has_info_masks = False  # Whether any agent's mask comes from the info.
        self.tick = Tick({}, {})

    def reset(self, seeds: Sequence[int] | None) -> Tick:
        self.tick = Tick({}, {})
        for adapter in self.adapters:
            if seeds is None:
                adapter.reset(None)
            else:
                adapter.reset(list(map(int, seeds[adapter.index : adapter.index + adapter.size])))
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

    def local_envs(self) -> list[Any]:
        return [adapter.env for adapter in self.adapters]

    def statistics(self) -> list[Any]:
        return [twins.statistics(env) for env in self.local_envs()]

    def freeze_statistics(self, statistics: list[Any]) -> None:
        for i, env in enumerate(self.local_envs()):
            twins.freeze_statistics(env, statistics[i % len(statistics)])

    def declare_joint(self, state: Any) -> None:
        self.specs[JOINT] = AgentSpec(state, ())

    def declare_specs(self, agent: Hashable, observation: Any, action: Any) -> None:
        """For an environment that has TF-Agents' specs."""
        with naming(agent):
            self._declare(agent, spaces.selected(observation, self._fields), action, ())

    def declare_spaces(
        self, agent: Hashable, observed: Any, acted: Any, mask: Any, infos: Sequence[Any]
    ) -> None:
        """`mask` is one from an info, if they come there. `infos` starts with the agent's own."""
        with naming(agent):
            observation = spaces.observation_spec_of(observed, self._fields)
            action, shifts = spaces.action_spec_of(acted)
            mask_spec = None if mask is None else masks.mask_spec(acted, mask)
            self._declare(agent, observation, action, infos, mask=mask_spec, shifts=shifts)

    def _declare(
        self, agent: Hashable, observation: Any, action: Any, infos: Sequence[Any], **options: Any
    ) -> None:
        extras: dict[str, Any] = {}
        if self.labels is not None:
            extras |= self.labels.extras()
        if self.kept_info is not None:
            extras |= self.kept_info.extras(infos)
        made = AgentFormat(observation, action, extras, selects=self._fields is not None, **options)
        shared = self._shared_formats.setdefault(made.identity(), made)
        self.formats[agent], self.specs[agent] = shared, shared.spec
        self.has_info_masks |= shared.has_info_mask

    def records(self, agent: Hashable, final: bool) -> Array:
        """Their `base` is their bytes."""
        table = self.tick.final if final else self.tick.acting
        records = table.get(agent)
        if records is None:
            dtype = self.specs[agent].dtype
            records = np.ndarray(self.size, dtype, bytearray(self.size * dtype.itemsize))
            table[agent] = records
        return records

    def action(self, agent: Hashable, actions: Actions, where: int | slice) -> Any:
        """A copy of an action, as the environment wants it."""
        form = self.formats[agent]
        if form.has_plain_action and where.__class__ is int:
            return actions[agent][0][where]
        leaves = [
            leaf[where] if leaf.ndim == 1 and where.__class__ is int else leaf[where].copy()
            for leaf in actions[agent]
        ]
        if form.shifts:
            leaves = [
                leaf if shift is None else leaf + shift for leaf, shift in zip(leaves, form.shifts)
            ]
        return form.spec.action.unflatten(leaves)
