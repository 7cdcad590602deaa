"""Random legal actions."""

import numpy as np

from trajectory_tools.collectors.envs.steps import UNBOUNDED, AgentSpec, bounds
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, clipped
from trajectory_tools.schema.specs import Array, Spec

_DRAWN_AHEAD = 4096


class BoundRandomPolicy(BoundPolicy):
    """Uniform over the legal actions; normal where a continuous action has no bounds."""

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        super().__init__(spec, size, random)
        self._ahead = max(_DRAWN_AHEAD // (size * max(spec.action.row_bytes // 8, 1)), 1)
        self._drawn: list[tuple[Array, ...]] = []

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        if self.spec.mask_fields:
            return self._legal(steps)
        if not self._drawn:
            self._drawn = list(zip(*map(self._draw, self.spec.action.specs)))
        return list(self._drawn.pop())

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

    def _legal(self, steps: Array) -> list[Array]:
        """Masks hold an entry for each value of each integer of the action, in order."""
        mask = np.hstack([steps[name].reshape(self.size, -1) for name in self.spec.mask_fields])
        scores = np.where(mask, self.random.random(mask.shape), -1)
        leaves, column = [], 0
        for spec in self.spec.action.specs:
            if spec.dtype.kind not in "iu" or spec.minimum is None:
                leaves.append(self._draw(spec)[0])
                continue
            chosen = np.zeros((self.size, spec.size), spec.dtype)
            lows, highs = (limit.ravel().tolist() for limit in bounds(spec))
            for i, (low, high) in enumerate(zip(lows, highs)):
                values = high - low + 1
                if column < mask.shape[1]:
                    chosen[:, i] = low + scores[:, column : column + values].argmax(axis=1)
                column += values
            leaves.append(chosen.reshape(self.size, *spec.shape))
        if column != mask.shape[1]:
            raise ValueError(
                f"the action mask has {mask.shape[1]} entries for {column} action values"
            )
        return leaves
