"""The adapter for a Gymnasium vector environment, in any of its three autoreset modes."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs import vector_checks
from trajectory_tools.collectors.envs.adapters import Batched
from trajectory_tools.collectors.envs.masks import MASK, mask_in, with_mask
from trajectory_tools.collectors.envs.spaces import filler_action
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.collectors.envs.values import checked
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT, MID
from trajectory_tools.schema.specs import Array

_STILL_RESTING: weakref.WeakKeyDictionary[Any, Array] = weakref.WeakKeyDictionary()
"""Without shared memory, a copy of an AsyncVectorEnv that has ended spends its next step on
restarting, even after a reset. These are such copies, whichever adapter stepped them last."""


class Vector(Batched):
    traits = Traits(several_agents=False, pausable=False)

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.num_envs)
        base, kinds = env.unwrapped, class_names(env.unwrapped)
        # The metadata may be shared with another vector environment, so it comes second.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        mode = getattr(mode, "value", mode) or "NextStep"
        self._same_step = mode == "SameStep"
        self._is_sync, is_async = "SyncVectorEnv" in kinds, "AsyncVectorEnv" in kinds
        self._is_gymnasiums = self._is_sync or is_async
        self._needs_probe = is_async
        self._rests_after_reset = is_async and mode == "NextStep" and not base.shared_memory
        # Where a copy can be reset alone, no tick is spent on it, and all modes give the same rows.
        plain = type(env).__name__ in ("SyncVectorEnv", "AsyncVectorEnv")
        can_reset_alone = plain and not self._same_step and not self._rests_after_reset
        self._resets = mode == "Disabled" or can_reset_alone
        self._resting = np.zeros(self.size, bool)

    def reset(self, seeds: list[int] | None) -> None:
        self._resting = _STILL_RESTING.get(self.env.unwrapped, np.zeros(self.size, bool))
        if self._resting.all():
            self.env.step(self.env.action_space.sample())  # Every copy ignores it.
            self._rest(~self._resting)
        seed = seeds if seeds is None or self._is_gymnasiums else seeds[0]
        with self._exact_infos():
            observation, info = self.env.reset(seed=seed)
        if LONE_AGENT not in self.copies.specs:
            infos = self._by_copy(info)
            mask = next((mask for mask in map(mask_in, infos) if mask is not None), None)
            observed, acted = self.env.single_observation_space, self.env.single_action_space
            self.copies.declare_spaces(LONE_AGENT, observed, acted, mask, infos)
        self._start(~self._resting, observation, info)

    def step(self, actions: Actions) -> None:
        with self._exact_infos():
            observation, reward, terminated, truncated, info = self._step_env(actions)
        rested, over = self._resting, np.logical_or(terminated, truncated) & ~self._resting
        restarts_at_once = self._resets or self._same_step
        if not restarts_at_once:
            self._rest(over)
        self._record(~over & ~rested, MID, reward, 1, observation, info)
        if rested.any():
            self._start(rested, observation, info)
        if not over.any():
            return
        if (self.steps[over] == 1).any():  # As if flags for several agents were read as one.
            self._probe()
        final, final_info = observation, info
        if self._same_step:
            final, final_info = self._finals(over, observation, info)
        self._record(over, LAST, reward, np.logical_not(terminated), final, final_info)
        if self._resets:
            with self._exact_infos():
                observation, info = self.env.reset(options={"reset_mask": over.copy()})
        if restarts_at_once:
            self._start(over, observation, info)

    def _step_env(self, actions: Actions) -> Any:
        if LONE_AGENT in actions:
            action = self.copies.action(LONE_AGENT, actions, self.where)
        else:  # Every copy is between episodes.
            action = filler_action(self.copies.specs[LONE_AGENT].action, (self.size,))
        if self._is_sync:
            return vector_checks.step_with_checked_members(self.env, action)
        outcome = self.env.step(action)
        vector_checks.check_one_for_each_copy(outcome, self.size)
        return outcome

    def _exact_infos(self) -> contextlib.AbstractContextManager[None]:
        if self._is_gymnasiums and self.copies.kept_info is not None:
            return vector_checks.widened_infos(self.env.unwrapped)
        return contextlib.nullcontext()

    def _rest(self, which: Array) -> None:
        self._resting = which
        if self._rests_after_reset:
            _STILL_RESTING[self.env.unwrapped] = which

    def _probe(self) -> None:
        if self._needs_probe:
            vector_checks.probe(self.env.unwrapped.env_fns, self._same_step, self._info_keys())
            self._needs_probe = False

    def _finals(self, over: Array, observation: Any, info: Any) -> tuple[Any, list[Any]]:
        """In same-step mode: the observations and infos that the episodes ended on."""
        ends = [_of_copy(info, i, ("final_obs", "final_info")) for i in range(self.size)]
        finals = {int(i): ends[i]["final_obs"] for i in np.flatnonzero(over)}
        vector_checks.refuse_shared_memory(finals.values(), observation)
        if self._needs_probe:
            if self._reads_infos() or vector_checks.any_field_repeats(finals, observation):
                self._probe()
        any_final = next(iter(finals.values()))
        batch = vector_checks.stacked([finals.get(i, any_final) for i in range(self.size)])
        return batch, [end.get("final_info") for end in ends]

    def _start(self, which: Array, observation: Any, info: Any) -> None:
        self.begin(which)
        self._record(which, FIRST, 0, 1, observation, info)

    def _record(
        self, which: Array, step_type: Any, reward: Any, discount: Any, observation: Any, info: Any
    ) -> None:
        if not which.any():
            return
        form = self.copies.formats[LONE_AGENT]
        observation = form.fitted(LONE_AGENT, observation)
        if form.has_info_mask:
            observation = with_mask(observation, self._masks(info))
        else:
            for one in info if isinstance(info, list | tuple) else [info]:
                form.refuse_new_mask(LONE_AGENT, one)
        infos = () if self.copies.kept_info is None else self._by_copy(info)
        self.put(LONE_AGENT, which, step_type, reward, discount, observation, infos)
        self.commit(which, step_type is LAST)

    def _masks(self, info: Any) -> Any:
        form, mask = self.copies.formats[LONE_AGENT], mask_in(info)
        layout = form.info_mask_layout
        if isinstance(mask, np.ndarray) and mask.dtype != object and layout.names == [""]:
            if np.all(info.get(f"_{MASK}", True)):  # By far the most common form.
                return mask
        masks = [
            checked(LONE_AGENT, "the action mask", layout, form.mask(one), ())
            for one in self._by_copy(info)
        ]
        return layout.unflatten([np.stack(leaves) for leaves in zip(*masks)])

    def _reads_infos(self) -> bool:
        return self.copies.kept_info is not None or self.copies.has_info_masks

    def _info_keys(self) -> set[str]:
        return {MASK} if self.copies.kept_info is None else {MASK, *self.copies.kept_info.keys}

    def _by_copy(self, info: Any) -> list[Any]:
        keys = self._info_keys()
        return [_of_copy(info, i, keys) for i in range(self.size)]


def _of_copy(info: Any, copy: int, keys: Iterable[Any]) -> Any:
    """One copy's info, with at least these keys where it has them.

    A batched info is a list, or a dict in which `_key` says which copies have `key`.
    """
    if isinstance(info, list | tuple):
        return info[copy]
    found = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][copy]):
            found[key] = _entry(info[key], copy)
    return found


def _entry(batched: Any, copy: int) -> Any:
    if isinstance(batched, Mapping):
        flags = {f"_{key}" for key in batched}
        return _of_copy(batched, copy, [key for key in batched if key not in flags])
    if isinstance(batched, tuple) and all(getattr(part, "ndim", 0) > 1 for part in batched):
        return tuple(part[copy] for part in batched)
    if isinstance(batched, list | tuple) or np.ndim(batched):
        return batched[copy]
    return batched  # One value for all copies.
