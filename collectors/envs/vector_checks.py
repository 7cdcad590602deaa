"""Guards against three things that Gymnasium's vector environments get wrong without a word.

They take a tuple or dict of flags for true. They cut each copy's info to the dtype of the first
copy's. And in same-step mode they keep the final observation and info uncopied over the reset,
which may overwrite them.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.masks import mask_in
from trajectory_tools.collectors.envs.values import SEVERAL_AGENTS, one_flag, one_reward
from trajectory_tools.schema.nests import map_leaves, map_with_paths, value_at, walk
from trajectory_tools.schema.rows import LONE_AGENT

_PROBED_LENGTHS = (1, 2, 3, 5, 8, 13)
_OVERWRITTEN = (
    "this environment reuses the memory of its observation or info, so in same-step autoreset mode "
    "the reset overwrites the final one. Use the default next-step mode, or return copies."
)


class _CheckedMember:
    """Stands in for one member of a SyncVectorEnv."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        outcome = self._env.step(action)
        observation, reward, terminated, truncated, info = outcome
        if terminated is False and truncated is False and isinstance(reward, float):
            return outcome
        reward = one_reward(LONE_AGENT, reward)
        terminated = one_flag(LONE_AGENT, "terminated", terminated)
        truncated = one_flag(LONE_AGENT, "truncated", truncated)
        if terminated or truncated:
            observation, info = _copied(observation), _copied(info)
        return observation, reward, terminated, truncated, info


def _copied(value: Any) -> Any:
    """Copies containers and arrays. An info may hold other objects, which cannot be copied."""
    if isinstance(value, dict):
        return {key: _copied(entry) for key, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def step_with_checked_members(env: Any, action: Any) -> Any:
    """Steps a SyncVectorEnv, or a wrapper around one, and leaves it with its own members."""
    base = env.unwrapped
    members = base.envs
    base.envs = list(map(_CheckedMember, members))
    try:
        return env.step(action)
    finally:
        base.envs = members


@contextlib.contextmanager
def widened_infos(base: Any) -> Iterator[None]:
    """Makes a SyncVectorEnv or AsyncVectorEnv keep one copy's 0.5 after another's 0."""
    add_info = base._add_info

    def add_widened(batched: dict[str, Any], info: dict[str, Any], index: int) -> Any:
        for key in batched.keys() & info.keys():
            if _is_numeric(batched[key]) and _is_numeric(info[key]):
                dtype = np.promote_types(batched[key].dtype, np.asarray(info[key]).dtype)
                batched[key] = batched[key].astype(dtype, copy=False)
        return add_info(batched, info, index)

    base._add_info = add_widened
    try:
        yield
    finally:
        del base._add_info


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def check_one_for_each_copy(outcome: Sequence[Any], copies: int) -> None:
    for name, values in zip(("the reward", "`terminated`", "`truncated`"), outcome[1:4]):
        if np.shape(values) != (copies,):
            raise ValueError(
                f"{name}: expected one value for each of {copies} copies, found {values!r}. "
                f"{SEVERAL_AGENTS}"
            )


def stacked(observations: Sequence[Any]) -> Any:
    """Single observations as a vector environment batches them."""

    def stack(path: Any, first: Any) -> Any:
        leaves = [value_at(observation, path) for observation in observations]
        return leaves if isinstance(first, str) else np.stack(leaves)

    return map_with_paths(stack, observations[0])


def refuse_shared_memory(finals: Iterable[Any], observations: Any) -> None:
    for final in finals:
        for path, leaf in walk(final):
            if isinstance(leaf, np.ndarray):
                if np.shares_memory(leaf, value_at(observations, path)):
                    raise ValueError(_OVERWRITTEN)


def any_field_repeats(finals: Mapping[int, Any], observations: Any) -> bool:
    """Whether a field of a final observation equals the reset's, as an overwritten one would."""
    for index, final in finals.items():
        for path, leaf in walk(final):
            restarted = np.asarray(value_at(observations, path)[index])
            if _same(np.asarray(leaf, restarted.dtype), restarted):
                return True
    return False


def probe(factories: Sequence[Callable[[], Any]], same_step: bool, keys: set[str]) -> None:
    """The members of an AsyncVectorEnv are out of reach, so this tries a new one here.

    `keys` are those of the info that are stored.
    """
    with contextlib.closing(factories[0]()) as env:
        for length in _PROBED_LENGTHS:
            observation, info = env.reset(seed=length)
            for _ in range(length):
                action = _legal_action(env.action_space, observation, info)
                observation, _reward, terminated, truncated, info = env.step(action)
                terminated = one_flag(LONE_AGENT, "terminated", terminated)
                if one_flag(LONE_AGENT, "truncated", truncated) or terminated:
                    break
            before = copy.deepcopy((observation, [info.get(key) for key in keys]))
            env.reset()
            if same_step and not _same(before, (observation, [info.get(key) for key in keys])):
                raise ValueError(_OVERWRITTEN)


def _legal_action(space: Any, observation: Any, info: Any) -> Any:
    for mask in (mask_in(observation), mask_in(info)):
        if mask is not None:
            # Not every mask is in a form that Gymnasium can draw from.
            with contextlib.suppress(AssertionError, TypeError, ValueError):
                return space.sample(mask=map_leaves(lambda part: np.asarray(part, np.int8), mask))
    return space.sample()


def _same(first: Any, second: Any) -> bool:
    def contents(nest: Any) -> list[Any]:
        return [(path, np.asarray(leaf).tobytes()) for path, leaf in walk(nest)]

    return contents(first) == contents(second)
