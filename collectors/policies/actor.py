"""`Actor`: a model that returns actions, or a distribution to draw them from."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import bound, distributions, inference, outputs
from trajectory_tools.collectors.policies.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Given,
)
from trajectory_tools.collectors.policies.models import LOG_PROB, VALUE, ModelPolicy, Reading
from trajectory_tools.collectors.policies.outputs import Sorted, width
from trajectory_tools.schema.specs import Array, Spec

_MEANINGS = ("actions", "logits", "probabilities", *outputs.GAUSSIAN, *outputs.ASIDE)


@dataclasses.dataclass(frozen=True, eq=False)
class Actor(ModelPolicy):
    """A policy whose model returns actions, or a distribution to draw them from.

    Discrete actions obey the environment's action mask, and continuous ones are clipped to their
    bounds.

    Args:
        model: A Keras model, a TF-Agents network or a function. It gets a batch of observations,
            exactly as they are stored.
        outputs: The meaning of each output, in order or by key: "actions", "logits",
            "probabilities", "mean", "std", "log_std", "value", "log_prob" or "state", or None to
            ignore it. It is needed only where the model's last operation and its outputs' names
            leave doubt. A TensorFlow Probability distribution counts as "actions".
        initial_state: One agent's recurrent state at the start of an episode, with no batch axis.
            The model then takes the observation and the state, and returns the next state too.
        record: Stores what applies of `log_prob`, `value`, `state` (before the action) and
            `raw_action` (before clipping) in `policy_info`.
        history: Gives the model the last frames, `[B, history, ...]`, as `Windows` gives a learner.
        pad, join_channels: How those frames are padded and stacked, as for `Transitions`.
        compile: Whether `model` takes tensors, and joins the driver's compiled call. By default a
            model or a `tf.function` does, and any other function gets NumPy arrays.
        sample: Whether to draw from the distribution. If false, the most likely action is taken.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
        >>> driver = collectors.MultiAgentDriver("CartPole-v1", collectors.Actor(model))
        >>> driver.run(episodes=2).episodes
        2
    """

    sample: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        outputs.check_meanings(self.outputs, _MEANINGS)

    @property
    def samples(self) -> bool:
        return self.sample

    def read(self, result: Sorted, spec: AgentSpec, deterministic: bool) -> Reading:
        named = inference.all_named(result, spec, self.record)
        reading: Reading = {key: named.pop(key[0]) for key in (VALUE, LOG_PROB) if key[0] in named}
        for (meaning, _), output in reading.items():
            if width(output) != 1:
                raise ValueError(
                    f"expected one {meaning} for each observation, found "
                    f"{outputs.describe(output)}. To ignore an output, give it None in outputs=."
                )
        drawn = []
        for meaning, i, output in _by_leaf(named, spec):
            counts = spec.value_counts[i]
            if not hasattr(output, "sample"):
                needs_chances = self.sample or self.record
                known = inference.meaning_of(output, meaning, counts, result, needs_chances)
                reading[known, i] = _joined(output)
            elif counts and (logits := _logits_of(output)) is not None:
                reading["logits", i] = logits
            elif counts and spec.mask_fields:
                raise ValueError(
                    "this distribution cannot obey the action mask. Return its logits."
                )
            else:
                action = output.sample() if self.sample and not deterministic else _mode(output)
                reading["actions", i] = action
                drawn.append((output, action))
        if self.record and len(drawn) == len(spec.action.specs):
            reading[LOG_PROB] = sum(_summed(one.log_prob(action)) for one, action in drawn)
        return _with_deviations_for_each_stream(reading)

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


def _by_leaf(named: dict[str, Any], spec: AgentSpec) -> Iterator[tuple[str, int, Any]]:
    """Each output, with its meaning and the leaf of the action that it is for."""
    for meaning, nest in named.items():
        for i, output in enumerate(spec.action.leaves(nest)):
            is_heads = isinstance(output, list | tuple)
            if isinstance(output, dict) and set(output) in inference.COMPLETE:
                yield from ((key, i, part) for key, part in output.items())
            elif isinstance(output, dict) or (
                is_heads and [*map(width, output)] != spec.value_counts[i]
            ):
                raise ValueError(
                    f"expected one output for the action, found {outputs.describe(output)}. Give "
                    "outputs= a meaning for each."
                )
            else:
                yield meaning, i, output


def _joined(output: Any) -> Any:
    """A head for each integer of a leaf, as one array."""
    if not isinstance(output, list | tuple):
        return output
    join = tf.concat if tf.is_tensor(output[0]) else np.concatenate
    return join(list(output), axis=-1)


def _logits_of(distribution: Any) -> Any:
    """Of independent integers. None for any other distribution."""
    while "Independent" in class_names(distribution):
        distribution = distribution.distribution
    is_plain = class_names(distribution) & {"Categorical", "Bernoulli"}
    return distribution.logits_parameter() if is_plain else None


def _mode(distribution: Any) -> Any:
    """For a squashed distribution, the image of the mode, as is usual."""
    try:
        return distribution.mode()
    except NotImplementedError:
        if hasattr(distribution, "bijector"):
            return distribution.bijector.forward(_mode(distribution.distribution))
        if "Independent" in class_names(distribution):
            return _mode(distribution.distribution)
        raise ValueError(f"{distribution} has no mode to take. Pass deterministic=False.") from None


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
    is_transposed = len(counts) > 1 and given[meaning].shape[1] not in (len(counts), sum(counts))
    if scores.shape[1] != sum(counts) or is_transposed:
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
