"""What every kind of environment is reduced to: a record for each agent in each copy, each tick."""

import itertools
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import optree

from trajectory_tools.collectors.envs.masks import MASK as MASK
from trajectory_tools.collectors.envs.masks import MaskReader
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout, Spec

IDLE, ACTING, WAITING = 0, 1, 2  # WAITING: shown to the agent, in a copy that is paused.
UNBOUNDED = 1e30  # Many environments write the largest float for "no bound".

HEADER = np.dtype(
    [
        ("status", np.int16),  # IDLE, ACTING or WAITING.
        ("peers", np.uint16),  # In the joint stream: how many agents have a record for this step.
        ("step_type", np.int32),
        ("step", np.int32),
        ("discount", np.float32),
        ("episode", np.int64),  # Counts this copy's episodes.
        ("reward", np.float64),  # Since the agent's last action; on FIRST, before its first.
        ("raw_reward", np.float64),  # The same, before any wrapper.
        ("raw_steps", np.int64),  # Since the episode began, counting skipped frames.
    ]
)
write_header = struct.Struct("=hHiifqddq").pack_into
"""Takes memory, an offset, and the fields of HEADER in order. NumPy is several times slower."""


class AgentSpec:
    """One agent's spaces, and the record that holds one of its steps.

    `extras` describe the observation, as labels do, and are stored in `policy_info`.
    """

    def __init__(self, observation: Any, action: Any, extras: dict[str, Any] | None = None) -> None:
        self.observation, self.action = Layout(observation), Layout(action)
        self.extras = Layout(extras or {})
        specs = self.observation.specs + self.extras.specs
        for layout in (self.observation, self.action, self.extras):
            for name, spec in zip(layout.names, layout.specs):
                if spec.is_text:
                    raise ValueError(
                        f"field {name!r} is a string of unknown length. Encode it as numbers, or "
                        "leave it out with make_env(fields=[...])."
                    )
        self.leaf_fields = names = [f"leaf{i}" for i in range(len(specs))]
        self.observation_fields = names[: len(self.observation.specs)]
        self.extra_fields = names[len(self.observation.specs) :]
        fields = [(name, spec.dtype, spec.shape) for name, spec in zip(names, specs)]
        self.dtype = np.dtype(HEADER.descr + fields)
        self.value_counts = [_value_counts(spec) for spec in self.action.specs]
        self._masks = MaskReader(
            self.observation, self.observation_fields, self.action, self.value_counts
        )
        self.mask_fields = self._masks.fields

    def __reduce__(self) -> tuple[Any, ...]:
        return AgentSpec, (self.observation.spec, self.action.spec, self.extras.spec)

    def signature(self) -> Hashable:
        """Equal for agents that one batch can serve."""
        limits = [np.array(bounds(spec), float).tobytes() for spec in self.action.specs]
        return str(self.observation.describe()), str(self.action.describe()), self.dtype, *limits

    def identity(self) -> Hashable:
        """Equal for specs that differ in nothing, so that one object can stand for them all."""
        return tuple(map(_identity, (self.observation, self.action, self.extras)))

    def legal(self, records: Array) -> list[Array | None]:
        """For each leaf of the action, which values are allowed; None where all are.

        A mask is `[streams, values]`: an entry for each value of each of the leaf's integers.
        """
        return self._masks.legal(records)

    def everything_legal(self) -> dict[str, Array]:
        """For each of the `mask_fields`, the value in one record that allows every action."""
        return self._masks.everything_legal()

    def observations(self, records: Array) -> Any:
        return self.observation.unflatten([records[name] for name in self.observation_fields])


def _identity(layout: Layout) -> Hashable:
    leaves = [
        (str(spec), spec.name, _as_bytes(spec.minimum), _as_bytes(spec.maximum))
        for spec in layout.specs
    ]
    return optree.tree_structure(layout.spec), *leaves


def _as_bytes(limit: Any) -> Hashable:
    return None if limit is None else (np.shape(limit), np.asarray(limit).tobytes())


def newest(specs: dict[Hashable, AgentSpec], known: int) -> dict[Hashable, AgentSpec]:
    """The entries after the first `known`, at no cost for those."""
    latest_first = list(itertools.islice(reversed(specs.items()), len(specs) - known))
    return dict(reversed(latest_first))


def bounds(spec: Spec) -> tuple[Array, Array]:
    """A spec's minimum and maximum for each element; infinite where it has none."""
    low, high = (-np.inf, np.inf) if spec.minimum is None else (spec.minimum, spec.maximum)
    return np.broadcast_to(low, spec.shape), np.broadcast_to(high, spec.shape)


def _value_counts(spec: Spec) -> list[int]:
    """How many values each integer of a leaf can take. Empty unless the leaf is discrete."""
    if spec.dtype.kind == "b":
        return [2] * spec.size
    if spec.dtype.kind not in "iu" or spec.minimum is None:
        return []
    lows, highs = (limit.ravel().tolist() for limit in bounds(spec))
    return [high - low + 1 for low, high in zip(lows, highs)]


def under_way(records: Array) -> Array:
    """Which records are steps that an action led to."""
    led_to: Array = (records["status"] != IDLE) & (records["step_type"] != FIRST)
    return led_to


def join_records(parts: list[Array]) -> Array:
    """np.concatenate, which is slow on records."""
    if len(parts) == 1:
        return parts[0]
    return np.frombuffer(bytearray().join([part.tobytes() for part in parts]), parts[0].dtype)


class Tick(NamedTuple):
    """Records `[copies]` by agent; agents with none are left out. `JOINT` is the copy itself.

    A copy whose episode ends starts the next at once, so a tick may hold both.
    """

    final: dict[Hashable, Array]  # The agents that have just finished.
    acting: dict[Hashable, Array]  # The agents that act next.


class Traits(NamedTuple):
    several_agents: bool
    pausable: bool = True  # Whether some copies can step while others wait.
    turn_based: bool = False


Actions = dict[Hashable, list[Array]]
"""The leaves `[copies, ...]` of each acting agent's action."""


class Copies(Protocol):
    """Copies of an environment that step together."""

    size: int
    traits: Traits
    specs: dict[Hashable, AgentSpec]  # Only grows. Agents with equal spaces share one spec.

    def reset(self, seeds: Sequence[int] | None) -> Tick: ...

    def step(self, actions: Actions, active: Array | None) -> Tick: ...

    def close(self) -> None: ...

    def local_envs(self) -> list[Any]:
        """The environment objects that are in this process."""

    def statistics(self) -> list[Any]:
        """For each environment object, what its normalising wrappers have learnt."""

    def freeze_statistics(self, statistics: list[Any]) -> None:
        """Takes over the `statistics` of other copies, and stops updating them."""
