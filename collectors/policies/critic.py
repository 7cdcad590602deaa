"""`Critic`: a model that gives each discrete action a value."""

import dataclasses
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import bound, distributions, outputs
from trajectory_tools.collectors.policies.distributions import Categorical, Distribution
from trajectory_tools.collectors.policies.models import (
    VALUE,
    BoundModelPolicy,
    ModelPolicy,
    Reading,
)
from trajectory_tools.collectors.policies.origins import Origin
from trajectory_tools.collectors.policies.outputs import Sorted
from trajectory_tools.schema.specs import Array

_MEANINGS = ("q_values", "logits", "probabilities")


@dataclasses.dataclass(frozen=True, eq=False)
class Critic(ModelPolicy):
    """A policy that takes the legal action to which its model gives the highest value.

    It needs one discrete action. To explore, put it in `EpsilonGreedy` or `Boltzmann`.

    Args:
        model: A Keras model, a TF-Agents network or a function, from a batch of observations to
            Q-values `[B, actions]`. Of several equal heads, as a list or on axis 1, the last is
            used.
        outputs: The meaning of each output, where there is doubt: "q_values", "logits",
            "probabilities" or "state", or None to ignore it.
        record: Stores the highest legal value as `policy_info["value"]`, and any recurrent `state`.
        initial_state, history, pad, join_channels, compile: As for `Actor`.
        value_range: `(low, high)`, for a C51 model that returns logits or probabilities
            `[B, actions, atoms]` over that range.
        quantiles: True for a model that returns quantiles, `[B, actions, quantiles]`.
    """

    value_range: tuple[float, float] | None = dataclasses.field(default=None, kw_only=True)
    quantiles: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        outputs.check_meanings(self.outputs, (*_MEANINGS, "state"))
        if self.quantiles and self.value_range is not None:
            raise ValueError("give a Critic value_range or quantiles, not both")

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundModelPolicy:
        if bound.action_count(spec) is None:
            raise ValueError(f"a Critic needs one discrete action, found {spec.action.describe()}")
        return super().bind(spec, size, random)

    def read(self, result: Sorted, spec: AgentSpec, deterministic: bool) -> Reading:
        named = {key: output for key, output in result.named.items() if key in _MEANINGS}
        if not named and outputs.width(result.named.get("value")) not in (None, 1):
            named = {"q_values": result.named["value"]}
        meaning, heads = next(iter(named.items()), ("q_values", result.unnamed))
        heads = list(heads) if isinstance(heads, list | tuple) else [heads]
        are_alike = len({outputs.describe(head) for head in heads}) == 1
        if len(named) > 1 or not are_alike or (not named and len(heads) > 1 and result.strange):
            raise ValueError(
                "cannot tell which of the outputs "
                f"{outputs.describe([*result.unnamed, *result.named.values()])} holds the values. "
                'Say so, as in Critic(model, outputs=("q_values", None)).'
            )
        if self.value_range is None:
            return {("q_values", 0): heads[-1]}
        return {(self._kind_of_atoms(meaning, heads[-1], result), 0): heads[-1]}

    def _kind_of_atoms(self, meaning: str, output: Any, result: Sorted) -> str:
        origin = result.origin(output)
        if meaning != "q_values" and (result.is_declared or origin != Origin.SOFTMAX):
            return meaning
        if origin == Origin.SOFTMAX and meaning != "logits":
            return "probabilities"
        if origin == Origin.LINEAR:
            return "logits"
        raise ValueError(
            f"cannot tell whether the output {outputs.describe(output)} is logits or "
            'probabilities. Pass outputs="logits" or outputs="probabilities" to Critic.'
        )

    def recorded(self, reading: Reading) -> list[str]:
        return ["value"]

    def distributions(self, reading: Reading, spec: AgentSpec, steps: Array) -> list[Distribution]:
        (meaning, _), output = next(iter(reading.items()))
        (counts,), (legal,) = spec.value_counts, spec.legal(steps)
        values = self._last_head(output, counts[0])
        if self.value_range is not None:
            values = _means(values, meaning, self.value_range, bound.acting(steps))
        elif self.quantiles:
            values = values.mean(axis=2)
        if self.record:
            allowed = True if legal is None else legal
            reading[VALUE] = values.astype(float).max(axis=1, where=allowed, initial=-np.inf)
        return [Categorical(values, legal, spec.action.specs[0], counts)]

    def _last_head(self, values: Array, count: int) -> Array:
        is_distributional = self.quantiles or self.value_range is not None
        rank, found = 3 if is_distributional else 2, values.shape
        if is_distributional and values.ndim == 2 and found[1] % count == 0:
            values = values.reshape(len(values), count, -1)
        could_be_atoms = not is_distributional and found[1:] == (count, count)
        if values.ndim == rank + 1 and (self.outputs is not None or not could_be_atoms):
            values = values[:, -1]
        if values.ndim != rank or values.shape[1] != count:
            expected = f"[B, {count}, N]" if is_distributional else f"[B, {count}]"
            raise ValueError(
                f"expected values shaped {expected} for {count} actions, found {list(found)}. For "
                'a distribution, pass value_range or quantiles; for heads, outputs="q_values".'
            )
        return values


def _means(atoms: Array, meaning: str, value_range: tuple[float, float], acting: Array) -> Array:
    if meaning == "probabilities":
        streams, actions, count = atoms.shape
        flat = atoms.reshape(streams, -1)
        atoms = distributions.log_of(flat, [count] * actions, acting).reshape(atoms.shape)
    with np.errstate(invalid="ignore"):  # In streams that do not act.
        weights = np.exp(atoms - atoms.max(axis=2, keepdims=True))
    means: Array = weights @ np.linspace(*value_range, atoms.shape[2]) / weights.sum(axis=2)
    return means
