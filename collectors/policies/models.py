"""Policies made from a model or a function of observations: actors and critics."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from trajectory_tools.collectors.envs.local import checked
from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import bound
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Policy
from trajectory_tools.collectors.policies.rewriting import inlined
from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.views import frames

Model: TypeAlias = Callable[..., object]
"""A Keras model, a TF-Agents network, or a function of a batch of observations."""


def is_tensorflow(model: Any) -> bool:
    """A Keras 3 or tf-keras model, a `tf.Module` or a `tf.function`."""
    return hasattr(model, "trainable_variables") or hasattr(model, "get_concrete_function")


@dataclasses.dataclass(frozen=True, eq=False)
class ModelPolicy(Policy):
    """Calls `model` with a batch of observations, exactly as they are stored.

    Attributes:
        history: Gives it the last frames instead, `[B, history, ...]`, as `Windows` would.
        pad, join_channels: As for `Transitions`.
        compile: Whether `model` takes tensors and joins the tick's compiled call. By default
            models and `tf.function`s do, and other functions get NumPy arrays.
    """

    model: Model
    _: dataclasses.KW_ONLY
    history: int | None = None
    pad: Padding = "repeat"
    join_channels: bool = False
    compile: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"expected a model or a function, found {self.model!r}")
        if getattr(self.model, "state_spec", ()):
            raise ValueError("a recurrent network needs its state carried: pass the agent's policy")
        check_padding(self.pad)
        if self.history is not None or self.join_channels:
            history = whole_number("history", self.history, most=MOST_STEPS)
            object.__setattr__(self, "history", history)

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> "BoundModelPolicy":
        return BoundModelPolicy(self, spec, size, random)

    @abc.abstractmethod
    def outputs(self, result: object, spec: AgentSpec, deterministic: bool) -> list[Any]:
        """The arrays or tensors to keep of what the model returned."""

    @abc.abstractmethod
    def scores(self, outputs: list[Array], count: int) -> Array | None:
        """A value for each of `count` discrete actions, if the outputs give one."""

    @abc.abstractmethod
    def choose(
        self, batch: "BoundModelPolicy", steps: Array, outputs: list[Array], sample: bool
    ) -> list[Array]: ...


class BoundModelPolicy(BoundPolicy):
    def __init__(
        self, policy: ModelPolicy, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self.policy, self.count = policy, bound.action_count(spec)
        self._frames = [
            np.zeros((size, policy.history or 0, *leaf.shape), leaf.dtype)
            for leaf in spec.observation.specs
        ]
        compiles = is_tensorflow(policy.model) if policy.compile is None else policy.compile
        if compiles:
            self.graph = self.evaluate

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        leaves = [steps[name] for name in self.spec.observation_fields]
        if self.policy.history is not None:
            acting, starting = bound.acting(steps), bound.starting(steps)
            for past, leaf in zip(self._frames, leaves):
                past[starting] = leaf[starting, None] if self.policy.pad == "repeat" else 0
                past[acting, :-1] = past[acting, 1:]
                past[acting, -1] = leaf[acting]
            joins = self.policy.join_channels
            leaves = [frames.join_channels(past) if joins else past for past in self._frames]
        self._seen = leaves
        return leaves

    def evaluate(self, leaves: list[Any], deterministic: bool) -> list[Any]:
        model: Any = self.policy.model
        observation = self.spec.observation.unflatten(leaves)
        if hasattr(model, "state_spec"):  # A TF-Agents network.
            result = model(observation, step_type=None, network_state=())[0]
        else:
            result = (inlined(model) if self.graph else model)(observation)
        return self.policy.outputs(result, self.spec, deterministic)

    def _on_host(self, steps: Array, deterministic: bool) -> list[Array]:
        """A plain function sees only the streams that act."""
        acting = bound.acting(steps)
        count = int(acting.sum())
        results = self.evaluate([leaf[acting] for leaf in self._seen], deterministic)
        outputs = []
        for leaf in map(np.asarray, results):
            if leaf.shape[:1] != (count,):
                raise ValueError(
                    f"the policy got a batch of {count} observations, and returned shape "
                    f"{leaf.shape}. It must return one result for each."
                )
            outputs.append(np.zeros((self.size, *leaf.shape[1:]), leaf.dtype))
            outputs[-1][acting] = leaf
        return outputs

    def scores(self, steps: Array, outputs: list[Array]) -> Array:
        scores = self.legal_scores(steps, outputs if self.graph else self._on_host(steps, False))
        return super().scores(steps, outputs) if scores is None else scores

    def legal_scores(self, steps: Array, outputs: list[Array]) -> Array | None:
        scores = None if self.count is None else self.policy.scores(outputs, self.count)
        if scores is None:
            return None
        if np.isnan(scores).any() and np.isnan(scores[bound.acting(steps)]).any():
            raise ValueError("the model returned NaN. Its training has probably diverged.")
        for name in self.spec.mask_fields:
            scores = np.where(steps[name].reshape(scores.shape), np.maximum(scores, -1e30), -np.inf)
        return scores

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        outputs = outputs if self.graph else self._on_host(steps, context.deterministic)
        return self.policy.choose(self, steps, outputs, not context.deterministic)


@dataclasses.dataclass(frozen=True, eq=False)
class Actor(ModelPolicy):
    """Acts on what a model returns: actions, or a distribution to draw them from.

    A distribution is the logits or probabilities of a discrete action, a `(mean, std)` pair for a
    continuous one, or a TensorFlow Probability distribution. Without `sample`, the actor takes its
    most likely action. Continuous actions are clipped to their bounds.
    """

    sample: bool = dataclasses.field(default=True, kw_only=True)

    def outputs(self, result: object, spec: AgentSpec, deterministic: bool) -> list[Any]:
        if hasattr(result, "logits_parameter") and bound.action_count(spec):
            return [result.logits_parameter()]
        lone = spec.action.paths == [()]
        if lone and isinstance(result, tuple) and len(result) == 2 and hasattr(result[0], "shape"):
            return list(result)

        def value(leaf: Any) -> Any:
            if not hasattr(leaf, "sample"):
                return leaf
            return leaf.sample() if self.sample and not deterministic else leaf.mode()

        return [value(leaf) for leaf in spec.action.leaves(result)]

    def scores(self, outputs: list[Array], count: int) -> Array | None:
        values = outputs[0]
        if values.dtype.kind != "f" or values.size != len(values) * count or values.ndim < 2:
            return None
        values = values.reshape(len(values), count)
        chances = (values >= 0).all(axis=1) & (abs(values.sum(axis=1) - 1) < 1e-5)
        if not chances.any():
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(chances[:, None], np.log(values), values)

    def choose(
        self, batch: BoundModelPolicy, steps: Array, outputs: list[Array], sample: bool
    ) -> list[Array]:
        sample, layout = sample and self.sample, batch.spec.action
        scores = batch.legal_scores(steps, outputs)
        if scores is not None:
            if sample:
                scores = scores + batch.random.gumbel(size=scores.shape)
            return bound.best(scores, batch.spec)
        if len(outputs) > len(layout.specs):
            mean, std = outputs
            outputs = [mean + std * batch.random.normal(size=mean.shape) if sample else mean]
        return _as_actions(outputs, layout, bound.acting(steps))


def _as_actions(outputs: list[Array], layout: Layout, acting: Array) -> list[Array]:
    """Checks the actions of the streams that act, and clips continuous ones."""
    size = len(acting)
    leaves = [
        leaf.reshape(size, *spec.shape) if spec.size == 1 and leaf.size == size else leaf
        for leaf, spec in zip(outputs, layout.specs)
    ]
    leaves = checked(None, "the action", layout, layout.unflatten(leaves), (size,))
    actions = []
    for leaf, spec in zip(leaves, layout.specs):
        if leaf.dtype.kind == "f" and np.isnan(leaf[acting]).any():
            raise ValueError("the policy returned NaN. Its training has probably diverged.")
        if spec.dtype.kind == "f":
            actions.append(bound.clipped(leaf, spec))
            continue
        if spec.minimum is not None:
            taken = leaf[acting]
            outside = taken[(taken < spec.minimum) | (taken > spec.maximum)]
            if len(outside):
                raise ValueError(
                    f"expected an action from {spec.minimum} to {spec.maximum}, found "
                    f"{outside[0]}. Discrete actions count from 0."
                )
        actions.append(leaf.astype(spec.dtype))
    return actions


@dataclasses.dataclass(frozen=True, eq=False)
class Critic(ModelPolicy):
    """Takes the legal action of the highest value.

    The model returns Q-values `[B, actions]`; with `value_range=(low, high)`, logits or
    probabilities `[B, actions, atoms]` over that range; or with `quantiles`, those
    `[B, actions, quantiles]`. Of several heads, as a list or on axis 1, it acts on the last.
    """

    value_range: tuple[float, float] | None = dataclasses.field(default=None, kw_only=True)
    quantiles: bool = dataclasses.field(default=False, kw_only=True)

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundModelPolicy:
        if bound.action_count(spec) is None:
            raise ValueError(f"a Critic needs one discrete action, found {spec.action.describe()}")
        if self.quantiles and self.value_range is not None:
            raise ValueError("give a Critic value_range or quantiles, not both")
        return super().bind(spec, size, random)

    def outputs(self, result: object, spec: AgentSpec, deterministic: bool) -> list[Any]:
        if isinstance(result, list | tuple) and len(getattr(result[-1], "shape", ())) > 1:
            return [result[-1]]  # The last of several heads.
        return [result]

    def scores(self, outputs: list[Array], count: int) -> Array:
        (values,) = outputs
        distributional = self.quantiles or self.value_range is not None
        rank = 3 if distributional else 2
        found = values.shape
        if distributional and values.ndim == 2 and found[1] % count == 0:
            values = values.reshape(len(values), count, -1)
        if values.ndim == rank + 1:  # Several heads.
            values = values[:, -1]
        if values.ndim != rank or values.shape[1] != count:
            expected = f"[B, {count}, N]" if distributional else f"[B, {count}]"
            raise ValueError(
                f"expected values shaped {expected} for {count} actions, found "
                f"{list(found)}. For a distribution of values, pass value_range or quantiles."
            )
        if self.value_range is None:
            return values.mean(axis=2) if distributional else values
        if (values < 0).any() or (abs(values.sum(axis=2) - 1) > 1e-4).any():
            values = np.exp(values - values.max(axis=2, keepdims=True))
        atoms = np.linspace(*self.value_range, values.shape[2])
        means: Array = values @ atoms / values.sum(axis=2)
        return means

    def choose(
        self, batch: BoundModelPolicy, steps: Array, outputs: list[Array], sample: bool
    ) -> list[Array]:
        scores = batch.legal_scores(steps, outputs)
        assert scores is not None
        return bound.best(scores, batch.spec)
