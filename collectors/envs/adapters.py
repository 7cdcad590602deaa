"""How adapters write records: for one copy at a time, or for a batch of copies."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.infos import kept_values
from trajectory_tools.collectors.envs.local import Adapter
from trajectory_tools.collectors.envs.masks import with_mask
from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec, write_header
from trajectory_tools.collectors.envs.values import checked, one_reward
from trajectory_tools.schema.rows import FIRST, JOINT, LAST, MID
from trajectory_tools.schema.specs import Array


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
        form = copies.formats[agent]
        spec = form.spec
        if form.needs_fitting:
            observation = form.fitted(agent, observation)
        if form.has_info_mask:
            observation = with_mask(observation, form.mask(info))
        elif info:
            form.refuse_new_mask(agent, info)
        is_array = observation.__class__ is np.ndarray
        if is_array and (observation.shape, observation.dtype) == form.lone_observation:
            leaves = [observation]
        else:
            leaves = checked(agent, "the observation", spec.observation, observation, ())
        if spec.extra_fields:
            leaves += self._extras(agent, spec, info)
        if reward.__class__ is not float:
            reward = one_reward(agent, reward)
        self._write(agent, spec, step_type, 0, reward, discount, leaves)
        self.peers += 1

    def _write(
        self,
        agent: Hashable,
        spec: AgentSpec,
        step_type: int,
        peers: int,
        reward: float,
        discount: Any,
        leaves: Sequence[Any],
    ) -> None:
        records: Any = self.copies.records(agent, step_type == LAST)
        index, steps = self.index, self.steps
        write_header(
            records.base, index * records.itemsize,
            ACTING, peers, step_type, steps, discount, self.episode, reward, reward, steps,
        )  # fmt: skip
        if len(leaves) == 1:
            records[spec.leaf_fields[0]][index] = leaves[0]
        elif leaves:
            for name, leaf in zip(spec.leaf_fields, leaves):
                records[name][index] = leaf

    def _extras(self, agent: Hashable, spec: AgentSpec, info: Any) -> list[Any]:
        extras: dict[str, Any] = {}
        if self.copies.kept_info is not None:
            extras |= kept_values(agent, spec.extras.spec["info"], info)
        labels, layout = self.copies.labels, self.copies.label_layout
        if labels is not None and layout is not None:
            value = labels.function(self.env, agent)
            if value is None:
                leaves = [0] * len(layout.specs)
            else:
                leaves = checked(agent, "the label", layout, value, ())
            extras |= {"has_label": value is not None, "label": layout.unflatten(leaves)}
        return spec.extras.leaves(extras)

    def commit(self, over: bool, state: Sequence[Array] = ()) -> None:
        """`state` holds the leaves of the global state."""
        copies = self.copies
        if JOINT not in copies.specs:
            copies.declare_joint(())
        step_type = MID if self.steps else FIRST
        if over:
            step_type = LAST
        self._write(JOINT, copies.specs[JOINT], step_type, self.peers, 0, 1, state)
        self.steps, self.peers = self.steps + 1, 0
        if over:
            self.reset(None)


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
        infos: Sequence[Any],
    ) -> None:
        """Records the copies in `which`. `step_type` is LAST itself, or other step types.

        If infos are kept, `infos` has one for each copy.
        """
        spec = self.copies.specs[agent]
        leaves = checked(agent, "the observation", spec.observation, observation, (self.size,))
        fields = {
            "step_type": step_type,
            "discount": discount,
            "reward": reward,
            "raw_reward": reward,
        }
        fields.update(zip(spec.observation_fields, leaves))
        if spec.extra_fields:
            fields.update(zip(spec.extra_fields, self._kept(agent, spec, which, infos)))
        self._write(agent, which, step_type is LAST, fields)
        self._peers += which

    def _kept(
        self, agent: Hashable, spec: AgentSpec, which: Array, infos: Sequence[Any]
    ) -> list[Array]:
        leaves = [leaf.zeros((self.size,)) for leaf in spec.extras.specs]
        for copy in np.flatnonzero(which).tolist():
            values = kept_values(agent, spec.extras.spec["info"], infos[copy])
            for leaf, value in zip(leaves, spec.extras.leaves(values)):
                leaf[copy] = value
        return leaves

    def commit(self, which: Array, over: bool) -> None:
        if JOINT not in self.copies.specs:
            self.copies.declare_joint(())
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
