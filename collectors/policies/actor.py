"""`Actor`: a model that returns actions, or a distribution to draw them from."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import bound, distributions, outputs
from trajectory_tools.collectors.policies.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Given,
)
from trajectory_tools.collectors.policies.models import LOG_PROB, VALUE, ModelPolicy, Reading
from trajectory_tools.collectors.policies.origins import Origin, origin_of
from trajectory_tools.collectors.policies.outputs import Sorted, width
from trajectory_tools.schema.specs import Array, Spec

_MEANINGS = ("actions", "logits", "probabilities", "mean", "std", "log_std")
_ASIDE = ("value", "log_prob", "state")
_UNTOLD = "untold"


@dataclasses.dataclass(frozen=True, eq=False)
class Actor(ModelPolicy):
    """Acts on what a model returns: actions, or a distribution to draw them from.

    `outputs` gives the meaning of each output: "actions", "logits", "probabilities", "mean", "std",
    "log_std", "value", "log_prob" or "state". It is needed only where the model's last operation
    and its outputs' names leave doubt. A TensorFlow Probability distribution counts as "actions".

    Without `sample`, the actor takes its most likely action. Continuous actions are clipped.
    """

    sample: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        outputs.check_meanings(self.outputs, _MEANINGS + _ASIDE)

    @property
    def samples(self) -> bool:
        return self.sample

    def read(self, result: Sorted, spec: AgentSpec, deterministic: bool) -> Reading:
        named = self._all_named(result, spec)
        reading: Reading = {key: named.pop(key[0]) for key in (VALUE, LOG_PROB) if key[0] in named}
        for (meaning, _), output in reading.items():
            if width(output) != 1:
                raise ValueError(
                    f"expected one {meaning} for each observation, found "
                    f"{outputs.describe(output)}. To ignore an output, give it None in outputs=."
                )
        drawn = []
        for meaning, nest in named.items():
            for i, output in enumerate(_by_leaf(nest, spec)):
                counts = spec.value_counts[i]
                if hasattr(output, "logits_parameter") and counts:
                    reading["logits", i] = output.logits_parameter()
                elif hasattr(output, "sample"):
                    action = output.sample() if self.sample and not deterministic else output.mode()
                    reading["actions", i] = action
                    drawn.append((output, action))
                else:
                    known = self._meaning(meaning, output, counts, result.is_declared)
                    reading[known, i] = output
        if self.record and len(drawn) == len(spec.action.specs):
            reading[LOG_PROB] = sum(_summed(one.log_prob(action)) for one, action in drawn)
        return _with_deviations_for_each_stream(reading)

    def _all_named(self, result: Sorted, spec: AgentSpec) -> dict[str, Any]:
        """Gives the unnamed outputs the only meanings that they can have."""
        named, rest = dict(result.named), list(result.unnamed)
        if "q_values" in named or (set(named) == {"value"} and not rest and not result.is_declared):
            rest.insert(0, named.pop("q_values" if "q_values" in named else "value"))
        counts = spec.value_counts[0] if spec.action.paths == [()] else []
        if rest and not named.keys() & {"actions", "logits", "probabilities", "mean"}:
            if len(counts) > 1 and [*map(width, rest[: len(counts)])] == counts:
                rest[: len(counts)] = [rest[: len(counts)]]  # A head for each integer.
            elif len(rest) == 2 and counts and [*map(width, rest)] == [1, sum(counts)]:
                rest.reverse()
            has_deviation = named.keys() & {"std", "log_std"}
            if has_deviation or (len(rest) > 1 and self._are_mean_and_std(*rest[:2])):
                named["mean"] = rest.pop(0)
            else:
                named[_UNTOLD] = rest.pop(0)
        if rest and "mean" in named and not named.keys() & {"std", "log_std"}:
            if self._are_mean_and_std(named["mean"], rest[0]):
                named["std"] = rest.pop(0)
        if len(rest) == 1 and width(rest[0]) == 1 and _is_a_whole_distribution(named, counts):
            named.setdefault("value", rest.pop())
        if rest or set(named) - set(_ASIDE) not in _COMPLETE:
            raise ValueError(
                "cannot tell how to act on the model's outputs, "
                f"{outputs.describe([*result.unnamed, *result.named.values()])}. Say what each is, "
                'as in Actor(model, outputs=("mean", "log_std")) or ("actions", "value").'
            )
        return named

    def _are_mean_and_std(self, first: Any, second: Any) -> bool:
        origins = origin_of(first, self.model), origin_of(second, self.model)
        is_pair = width(first) is not None and width(first) == width(second)
        return is_pair and origins[0] != Origin.POSITIVE and origins[1] == Origin.POSITIVE

    def _meaning(self, meaning: str, output: Any, counts: list[int], is_declared: bool) -> str:
        """What an output is for one leaf of the action, whose integers have these `counts`."""
        if meaning in ("mean", "std", "log_std", "logits", "probabilities"):
            if bool(counts) != (meaning in ("logits", "probabilities")):
                kind = "discrete" if counts else "continuous"
                raise ValueError(f"the model returns {meaning!r}, but the action is {kind}")
        if is_declared or not counts:
            return "actions" if meaning == _UNTOLD else meaning
        is_binary = set(counts) == {2} and width(output) == len(counts)
        has_scores = is_binary or width(output) == sum(counts)
        if not has_scores or "float" not in output.dtype.name:
            return "actions" if meaning == _UNTOLD else meaning
        origin = origin_of(output, self.model)
        if origin == (Origin.SIGMOID if is_binary else Origin.SOFTMAX):
            if meaning == "logits":
                raise ValueError(
                    "the output that is named for logits ends in a softmax or a sigmoid. Pass "
                    'outputs="probabilities", or remove the activation.'
                )
            return "probabilities"
        if meaning != _UNTOLD:
            return meaning
        if origin == Origin.LINEAR:
            return "logits"
        if is_binary or set(counts) == {1}:
            return "actions"
        if self.sample or self.record:
            raise ValueError(
                f"cannot tell whether the output {outputs.describe(output)} is logits or "
                'probabilities. Pass outputs="logits" or outputs="probabilities" to Actor.'
            )
        return "ranking"  # The highest is the best of either.

    def recorded(self, reading: Reading) -> list[str]:
        meanings = {meaning for meaning, _ in reading}
        is_drawn = not meanings & {"actions", "mean"} or meanings & {"log_prob", "std", "log_std"}
        return [*(["log_prob"] if is_drawn else []), *(meanings & {"value"})]

    def distributions(self, reading: Reading, spec: AgentSpec, steps: Array) -> list[Distribution]:
        found: list[Distribution] = []
        for i, (leaf, legal) in enumerate(zip(spec.action.specs, spec.legal(steps))):
            given = {meaning: output for (meaning, place), output in reading.items() if place == i}
            counts = spec.value_counts[i]
            if given.keys() & {"logits", "probabilities", "ranking"}:
                found.append(Categorical(_logits(given, counts, steps), legal, leaf, counts))
            elif given.keys() & {"std", "log_std"}:
                found.append(_gaussian(given, leaf, steps))
            else:
                action = given["actions"] if "actions" in given else given["mean"]
                found.append(Given(_checked_action(action, leaf, steps)))
        return found


_COMPLETE = [
    *({meaning} for meaning in (_UNTOLD, "actions", "logits", "probabilities", "mean")),
    {"mean", "std"},
    {"mean", "log_std"},
]


def _is_a_whole_distribution(named: dict[str, Any], counts: list[int]) -> bool:
    """If so, one more number is a value. Beside an action it could be its log-probability."""
    if _UNTOLD in named and not hasattr(named[_UNTOLD], "sample"):
        first = named[_UNTOLD]
        return isinstance(first, list) or (bool(counts) and (width(first) or 0) > 1)
    return bool(named.keys() & {_UNTOLD, "logits", "probabilities", "std", "log_std"})


def _by_leaf(nest: Any, spec: AgentSpec) -> list[Any]:
    """A list of heads for one leaf is joined."""
    leaves = spec.action.leaves(nest)
    for i, heads in enumerate(leaves):
        if isinstance(heads, list | tuple | dict):
            if isinstance(heads, dict) or [*map(width, heads)] != spec.value_counts[i]:
                raise ValueError(
                    f"expected one output for the action, found {outputs.describe(heads)}. Give "
                    "outputs= a meaning for each."
                )
            join = tf.concat if tf.is_tensor(heads[0]) else np.concatenate
            leaves[i] = join(list(heads), axis=-1)
    return leaves


def _summed(log_probs: Any) -> Any:
    return tf.reduce_sum(log_probs, axis=list(range(1, len(log_probs.shape))))


def _with_deviations_for_each_stream(reading: Reading) -> Reading:
    """A deviation that depends on no observation may come without a batch axis."""
    for (meaning, i), output in reading.items():
        if meaning in ("std", "log_std"):
            mean = reading["mean", i]
            if tf.is_tensor(mean):
                reading[meaning, i] = tf.broadcast_to(output, tf.shape(mean))
            else:
                reading[meaning, i] = np.broadcast_to(output, mean.shape)
    return reading


def _logits(given: dict[str, Array], counts: list[int], steps: Array) -> Array:
    are_probabilities = "probabilities" in given
    (meaning,) = given.keys() & {"logits", "probabilities", "ranking"}
    scores = given[meaning].reshape(len(steps), -1)
    if set(counts) == {2} and scores.shape[1] == len(counts):  # Those of the value 1.
        others = 1 - scores if are_probabilities else np.zeros_like(scores)
        scores = np.stack([others, scores], axis=2).reshape(len(steps), -1)
    if scores.shape[1] != sum(counts):
        raise ValueError(
            f"expected {meaning} shaped [B, {sum(counts)}], one for each value of the action, "
            f"found {list(given[meaning].shape)}"
        )
    if are_probabilities:
        return distributions.log_of(scores, counts, bound.acting(steps))
    return scores


def _gaussian(given: dict[str, Array], spec: Spec, steps: Array) -> Gaussian:
    mean = _checked_action(given["mean"], spec, steps)
    std = (given["std"] if "std" in given else np.exp(given["log_std"])).reshape(mean.shape)
    if (lowest := std[bound.acting(steps)].min(initial=0)) < 0:
        raise ValueError(
            f"expected a standard deviation, found {lowest:.3g}. For its logarithm, pass "
            'outputs=("mean", "log_std").'
        )
    return Gaussian(mean, std, spec)


def _checked_action(values: Array, spec: Spec, steps: Array) -> Array:
    """Checks the actions of the streams that act."""
    shape = (len(steps), *spec.shape)
    if spec.size == 1 and values.size == len(steps):
        values = values.reshape(shape)
    if values.shape != shape or values.dtype.kind not in "biuf":
        raise ValueError(
            f"the action: expected numbers of shape {shape}, found {values.dtype} of shape "
            f"{values.shape}. Make it agree with its space."
        )
    if spec.dtype.kind != "f":
        taken = values[bound.acting(steps)]
        if values.dtype.kind == "f" and (taken % 1).any():
            raise ValueError(
                f"expected a whole number as the action, found {taken[taken % 1 != 0][0]:.3g}. If "
                'it is not one, pass outputs="logits" or outputs="probabilities" to Actor.'
            )
        if spec.minimum is not None:
            outside = taken[(taken < spec.minimum) | (taken > spec.maximum)]
            if len(outside):
                raise ValueError(
                    f"expected an action from {spec.minimum} to {spec.maximum}, found "
                    f"{outside[0]}. Discrete actions count from 0."
                )
    return values.astype(spec.dtype)
