"""The arithmetic of n-step returns."""

from typing import Any

import numpy as np
import optree

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import kernel


def fold(rewards: Any, discounts: Array, grid: Array, now: int, gamma: float) -> tuple[Any, Array]:
    """Rewards and discounts `[B, n, ...]` as the return and discount `[B, ...]` of `Transitions`.

    Step i counts while `grid[:, now + i]` is a real row.
    """
    table, final = _table(discounts), _like(discounts)

    def total(leaf: Array) -> Array:
        parts, result = _table(leaf), _like(leaf)
        if table.shape[2] not in (1, parts.shape[2]):
            raise ValueError("n-step returns need one discount a row, or one for each reward")
        _fold(parts, table, grid, now, gamma, result.reshape(-1), final.reshape(-1))
        return result.astype(np.float16) if leaf.dtype == np.float16 else result

    summed = total(rewards) if isinstance(rewards, np.ndarray) else optree.tree_map(total, rewards)
    return summed, final


def _dtype(values: Array) -> Any:
    return np.float64 if values.dtype == np.float64 else np.float32


def _like(values: Array) -> Array:
    return np.empty(values.shape[:1] + values.shape[2:], _dtype(values))


def _table(values: Array) -> Array:
    parts = 1 if values.ndim == 2 else int(np.prod(values.shape[2:]))
    return values.reshape(*values.shape[:2], parts).astype(_dtype(values), copy=False)


@kernel
def _fold(
    rewards: Array,
    discounts: Array,
    grid: Array,
    now: int,
    gamma: float,
    total: Array,
    final: Array,
) -> None:
    count, steps, parts = rewards.shape
    for i in range(count):
        for part in range(parts):
            discount_part = min(part, discounts.shape[2] - 1)
            earned, factor, discount = 0.0, 1.0, 1.0
            for step in range(steps):
                if grid[i, now + step] < 0:
                    break
                if factor:  # Filler may be NaN.
                    earned += factor * rewards[i, step, part]
                discount = factor * discounts[i, step, discount_part]
                factor = discount * gamma
            total[i * parts + part] = earned
            final[i * discounts.shape[2] + discount_part] = discount
