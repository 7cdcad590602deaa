"""Random legal actions."""

import numpy as np

from trajectory_tools.collectors.envs.steps import UNBOUNDED, AgentSpec, bounds
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, clipped
from trajectory_tools.collectors.policies.distributions import LOG_ROOT_TWO_PI, Categorical, total
from trajectory_tools.schema.specs import Array, Spec

_DRAWN_AHEAD = 4096


class BoundRandomPolicy(BoundPolicy):
    """Uniform over the legal actions; normal where a continuous action has no bounds."""

    is_baseline = True

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        super().__init__(spec, size, random)
        self._ahead = max(_DRAWN_AHEAD // (size * max(spec.action.row_bytes // 8, 1)), 1)
        self._drawn: list[tuple[Array, ...]] = []

    def restart(self) -> None:
        self._drawn = []

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        if not self._drawn:
            self._drawn = list(zip(*map(self._draw, self.spec.action.specs)))
        leaves = list(self._drawn.pop())
        if self.spec.mask_fields:
            for i, legal in enumerate(self.spec.legal(steps)):
                if legal is not None:
                    scores = self.random.random(legal.shape)
                    spec, counts = self.spec.action.specs[i], self.spec.value_counts[i]
                    leaves[i] = Categorical(scores, legal, spec, counts).choose(None)
        return leaves

    def log_prob(self, steps: Array, action: list[Array]) -> Array:
        return log_prob(self.spec, steps, action)

    def _draw(self, spec: Spec) -> Array:
        shape, (low, high) = (self._ahead, self.size, *spec.shape), bounds(spec)
        if spec.dtype == bool:
            return self.random.random(shape) < 0.5
        if spec.dtype.kind in "iu":
            if spec.minimum is None:
                raise ValueError("random integer actions need a spec with bounds")
            return self.random.integers(low, high, shape, spec.dtype, endpoint=True)
        low, high = low.astype(float), high.astype(float)
        closed = (abs(low) < UNBOUNDED) & (abs(high) < UNBOUNDED)
        even = self.random.uniform(np.where(closed, low, 0), np.where(closed, high, 0), shape)
        normal = self.random.normal(size=shape)
        free = np.where(
            low > -UNBOUNDED,
            low + abs(normal),
            np.where(high < UNBOUNDED, high - abs(normal), normal),
        )
        return clipped(np.where(closed, even, free), spec)


def log_prob(spec: AgentSpec, steps: Array, action: list[Array]) -> Array:
    """Of these actions, if they are drawn at random on these steps."""
    found = np.zeros(len(steps))
    for leaf, values, legal, counts in zip(
        spec.action.specs, action, spec.legal(steps), spec.value_counts
    ):
        if counts:
            even = np.zeros((len(steps), sum(counts)))
            found += Categorical(even, legal, leaf, counts).log_prob(values)
        else:
            found += total(_log_density(leaf, values.astype(float)))
    return found


def _log_density(spec: Spec, values: Array) -> Array:
    low, high = (limit.astype(float) for limit in bounds(spec))
    has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
    centre = np.where(has_low, low, np.where(has_high, high, 0))
    normal = -0.5 * (values - centre) ** 2 - LOG_ROOT_TWO_PI + np.log(2) * (has_low | has_high)
    even = -np.log(np.where(has_low & has_high & (high > low), high - low, 1))
    is_inside = (low <= values) & (values <= high)
    return np.where(is_inside, np.where(has_low & has_high, even, normal), -np.inf)
