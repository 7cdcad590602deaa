"""How one leaf of the action is drawn, for a batch of streams, in NumPy."""

import abc
import copy
import math
from collections.abc import Sequence

import numpy as np

from trajectory_tools.schema.specs import Array, Spec

_LOWEST_LEGAL = -(2.0**100)  # The same in every precision.
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(abc.ABC):
    @abc.abstractmethod
    def choose(self, random: np.random.Generator | None) -> Array:
        """A draw, before any clipping. With no generator, the most likely value."""

    @abc.abstractmethod
    def log_prob(self, action: Array) -> Array:
        """`[streams]`."""


class Categorical(Distribution):
    """Independent integers. `logits` and `legal` hold an entry for each value of each, in order."""

    def __init__(self, logits: Array, legal: Array | None, spec: Spec, counts: list[int]) -> None:
        if legal is not None:
            logits = np.where(legal, np.maximum(logits, _LOWEST_LEGAL), -np.inf)
        most = max(counts)
        if min(counts) < most:
            padded = np.full((len(logits), len(counts), most), -np.inf)
            padded[:, np.arange(most) < np.array(counts)[:, None]] = logits
            logits = padded
        self._logits, self._spec = logits.reshape(len(logits), len(counts), most), spec
        self._lowest = 0 if spec.minimum is None else spec.minimum

    def tempered(self, temperature: float) -> "Categorical":
        tempered = copy.copy(self)
        with np.errstate(invalid="ignore", over="ignore"):
            tempered._logits = self._below_best() / max(temperature, 1e-30)
        return tempered

    def _below_best(self) -> Array:
        logits = self._logits.astype(np.float64)
        # A stream that does not act may have no legal value.
        best = logits.max(axis=2, keepdims=True, initial=_LOWEST_LEGAL)
        return logits - best  # type: ignore[no-any-return]

    def choose(self, random: np.random.Generator | None) -> Array:
        logits = self._logits
        if random is not None:
            logits = self._below_best() + random.gumbel(size=logits.shape)
        chosen: Array = logits.argmax(axis=2).reshape(-1, *self._spec.shape) + self._lowest
        return chosen.astype(self._spec.dtype, copy=False)

    def log_prob(self, action: Array) -> Array:
        index = (action.astype(np.int64) - self._lowest).reshape(len(action), -1, 1)
        logits = self._below_best()
        taken = np.take_along_axis(logits, index, axis=2)[..., 0]
        with np.errstate(divide="ignore", invalid="ignore"):
            return total(taken - np.log(np.exp(logits).sum(axis=2)))


class Gaussian(Distribution):
    def __init__(self, mean: Array, std: Array, spec: Spec) -> None:
        self._mean, self._std, self._dtype = mean, std, spec.dtype

    def choose(self, random: np.random.Generator | None) -> Array:
        if random is None:
            return self._mean.astype(self._dtype)
        return (self._mean + self._std * random.normal(size=self._mean.shape)).astype(self._dtype)

    def log_prob(self, action: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            deviations = (action.astype(np.float64) - self._mean) / self._std
            return total(-0.5 * deviations**2 - np.log(self._std) - LOG_ROOT_TWO_PI)


class Given(Distribution):
    """An action that the model chose itself."""

    def __init__(self, action: Array) -> None:
        self._action = action

    def choose(self, random: np.random.Generator | None) -> Array:
        return self._action

    def log_prob(self, action: Array) -> Array:
        return np.full(len(action), np.nan)


def joint_log_prob(distributions: Sequence[Distribution], action: list[Array]) -> Array:
    """Of all the leaves of an action."""
    parts = [one.log_prob(leaf) for one, leaf in zip(distributions, action)]
    return np.sum(parts, axis=0)  # type: ignore[no-any-return]


def total(values: Array) -> Array:
    """The sum for each stream."""
    return values.reshape(len(values), -1).sum(axis=1)  # type: ignore[no-any-return]


def log_of(probabilities: Array, counts: list[int], acting: Array) -> Array:
    """The logits of probabilities, which may be rounded as float16 and bfloat16 are."""
    used = probabilities[acting]
    sums = np.add.reduceat(used, np.cumsum([0, *counts[:-1]]), axis=1)
    if (used < 0).any() or (abs(sums - 1) > 0.05).any():
        raise ValueError(
            f"expected probabilities that sum to 1, found values from {used.min():.3g} with sums "
            f'from {sums.min():.3g} to {sums.max():.3g}. For logits, pass outputs="logits".'
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(probabilities)
