"""What an on-policy learner does with a rollout: advantages, and minibatches."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import optree
from numpy.typing import ArrayLike

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import LAST
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Transition

Data = TypeVar("Data")


def gae(
    items: Transition,
    values: ArrayLike,
    next_values: ArrayLike,
    gamma: float = 0.99,
    lam: float = 0.95,
    *,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Computes the generalised advantage estimates and the returns of a rollout.

    With the reward r and discount d of each step's outcome, and the same agent's next step t'::

        delta[t]     = r[t] + gamma * d[t] * next_values[t] - values[t]
        advantage[t] = delta[t] + gamma * lam * d[t] * advantage[t'], while the episode goes on
        return[t]    = advantage[t] + values[t]

    So a time limit bootstraps from the final observation, and a termination does not. Steps where
    the agent did not act are passed over, and get zeros.

    Args:
        items: From `MultiAgentDriver.rollout`: one agent's `[copies, T]`, or a stack
            `[copies, T, agents]`.
        values: The critic's values of `items.time_step`. They may have a last axis of one. In a
            stack, `[copies, T, 1]` is one value for all agents.
        next_values: Its values of `items.next_time_step`, shaped in the same way.
        gamma: The discount factor, from 0 to 1.
        lam: GAE's lambda, from 0 to 1.
        mask: False for any further steps to pass over.

    Returns:
        `(advantages, returns)`, float32 arrays shaped like the rollout's mask.

    Example:
        >>> driver = collectors.MultiAgentDriver(collectors.make_env("CartPole-v1", num_envs=4))
        >>> items, info = driver.rollout(16)
        >>> values = next_values = np.zeros((4, 16))  # From your critic.
        >>> advantages, returns = tt.gae(items["agent"], values, next_values)
        >>> advantages.shape
        (4, 16)
    """
    if not isinstance(items, Transition):
        raise TypeError(
            f"expected the Transition of a rollout, found {type(items).__name__}. Pass one "
            "agent's, or use rollout(stack=True)."
        )
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"gamma and lam must be from 0 to 1, found {gamma} and {lam}")
    step_type, outcome = np.asarray(items.time_step.step_type), items.next_time_step
    if step_type.ndim < 2:
        raise ValueError(f"expected a rollout [copies, T], found the shape {step_type.shape}")
    acts = step_type != LAST
    if mask is not None:
        acts &= _shaped("mask", mask, acts.shape).astype(bool)
    current = np.where(acts, _shaped("values", values, acts.shape), 0)
    discount = np.where(acts, np.asarray(outcome.discount, float), 0)
    following = np.where(discount != 0, _shaped("next_values", next_values, acts.shape), 0)
    deltas = np.where(acts, outcome.reward, 0) + gamma * discount * following - current
    ends = np.asarray(outcome.step_type) == LAST
    advantages, carried = np.zeros(acts.shape), np.zeros(acts[:, 0].shape)
    for column in reversed(range(acts.shape[1])):
        stops = ends[:, column] & (step_type[:, column] != LAST)
        carried = np.where(stops, 0, carried)
        here = deltas[:, column] + gamma * lam * discount[:, column] * carried
        carried = np.where(acts[:, column], here, carried)
        advantages[:, column] = np.where(acts[:, column], here, 0)
    return advantages.astype(np.float32), (advantages + current).astype(np.float32)


def _shaped(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A last axis of one is a Keras head's, or one value for all agents."""
    array = np.asarray(values, float)
    if array.shape == (*shape, 1):
        return array[..., 0]
    if array.shape == shape or (len(shape) == 3 and array.shape == (*shape[:2], 1)):
        return np.broadcast_to(array, shape)
    raise ValueError(
        f"expected {name} of shape {shape}, found {array.shape}. One value for all agents of a "
        "stacked rollout is [copies, T, 1]."
    )


def minibatches(
    data: Data,
    batch_size: int,
    *,
    mask: ArrayLike,
    length: int | None = None,
    seed: int | np.random.Generator | None = None,
) -> Iterator[tuple[Data, Array]]:
    """Makes one shuffled pass over a rollout.

    Args:
        data: Any nest of arrays `[copies, T, ...]`, such as `(items, advantages, returns)`.
        batch_size: The number of steps or sequences in a batch. The last batch may be smaller.
        mask: The rollout's `info.mask`. Steps at which no agent acted are left out.
        length: Gives sequences `[B, length, ...]` of consecutive steps, in place of steps
            `[B, ...]`. A copy's last sequence repeats its last step, with the mask false there.
        seed: A number or a NumPy generator that decides the order. Without it, each pass differs.

    Returns:
        An iterator of `(batch, mask)`, where `batch` has the structure of `data`.
    """
    batch_size, acts = whole_number("batch_size", batch_size), np.asarray(mask)
    if acts.dtype != bool or acts.ndim < 2:
        raise ValueError(
            f"expected a rollout's mask, found {acts.dtype} of shape {acts.shape}. Pass "
            "info.mask of a stacked rollout, or info[agent].mask."
        )
    leaves: list[Any]
    leaves, tree = optree.tree_flatten(data)  # type: ignore[arg-type]
    arrays = [np.asarray(leaf) for leaf in leaves]
    for array in arrays:
        if array.shape[:2] != acts.shape[:2]:
            raise ValueError(
                f"expected arrays that start with the mask's {acts.shape[:2]}, found {array.shape}"
            )
    lanes, columns = np.nonzero(acts.reshape(*acts.shape[:2], -1).any(axis=2))
    places, is_real = np.arange(len(lanes)), np.ones(len(lanes), bool)
    if length is not None:
        places, is_real = _sequences(lanes, whole_number("length", length))
    order = np.random.default_rng(seed).permutation(len(places))

    def batches() -> Iterator[tuple[Any, Array]]:
        for start in range(0, len(order), batch_size):
            chosen = order[start : start + batch_size]
            cells = lanes[places[chosen]], columns[places[chosen]]
            batch_mask = acts[cells]
            batch_mask[~is_real[chosen]] = False
            yield tree.unflatten([array[cells] for array in arrays]), batch_mask

    return batches()


def _sequences(lanes: Array, length: int) -> tuple[Array, Array]:
    """Cuts each lane's steps into lines of places in `lanes`, and says which are not padding."""
    firsts, stops = np.searchsorted(lanes, lanes), np.searchsorted(lanes, lanes, side="right")
    (starts,) = ((np.arange(len(lanes)) - firsts) % length == 0).nonzero()
    places, lasts = starts[:, None] + np.arange(length), stops[starts, None] - 1
    return np.minimum(places, lasts), places <= lasts
