"""Checks of what an environment returns."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from trajectory_tools.schema.rows import JOINT, label
from trajectory_tools.schema.specs import Array, Layout

SEVERAL_AGENTS = (
    "If each part of its Tuple spaces is an agent, give make_env a single environment or its "
    "factory, and name them, as in agents=['agent_0', 'agent_1']. Otherwise make it a PettingZoo "
    "environment, or return one value."
)


def checked(agent: Hashable, what: str, layout: Layout, value: Any, outer: tuple[int, ...]) -> Any:
    """The leaves of a value that its spec can hold. Floats may be rounded; nothing else is lost."""
    try:
        leaves = layout.leaves(value)
        for i, spec in enumerate(layout.specs):
            leaf = leaves[i]
            if leaf.__class__ is not np.ndarray:
                leaf = leaves[i] = np.asarray(leaf)
            if leaf.shape != outer + spec.shape:
                raise ValueError(
                    f"field {layout.names[i]!r}: expected shape {outer + spec.shape}, found "
                    f"{leaf.shape}. Make it agree with its space."
                )
            if leaf.dtype != spec.dtype and not fits(leaf, spec.dtype):
                layout.check_dtype(i, leaf.dtype)
    except ValueError as error:
        who = "the global state: " if agent is JOINT else f"{label(agent)}{what}: "
        raise ValueError(f"{who}{error}".replace("field '': ", "")) from None
    return leaves


def fits(values: Array, dtype: np.dtype[Any]) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    if dtype.kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())


def one_reward(agent: Hashable, reward: Any) -> float:
    if isinstance(reward, float | int | np.number):
        return float(reward)
    return float(_only_entry(agent, "one number as the reward", reward))


def one_flag(agent: Hashable, name: str, flag: Any) -> bool:
    """Python would take any tuple, list or dict of flags for true."""
    if flag is None or isinstance(flag, int | np.bool_):
        return bool(flag)
    return bool(_only_entry(agent, f"one flag as `{name}`", flag))


def _only_entry(agent: Hashable, expected: str, value: Any) -> Any:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{label(agent)}expected {expected}, found {value!r}. {SEVERAL_AGENTS}")
    return array.item()


def lost_reward(agent: Hashable, reward: Any) -> ValueError:
    return ValueError(
        f"{label(agent)}it was paid {reward} while it was not in the episode, so no action of its "
        "own can hold that reward. Keep it in the episode, with no flag set, until its last reward "
        "(as SuperSuit's black_death does), or pay it 0 while it is out."
    )
