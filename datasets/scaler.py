"""Applies scales to each kind of item, and to the goals and returns of its info."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trajectory_tools.datasets import blanks
from trajectory_tools.datasets.scales import PARTS, Scales, is_within, stacked
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.trajectories import Transition


@dataclasses.dataclass(frozen=True)
class Scaler:
    scales: list[Scales]  # Of one agent, or of each on a stacked batch's axis of agents.
    fields: tuple[str, ...]
    is_stacked: bool = False

    def batch(self, items: Any, info: Any) -> tuple[Any, Any]:
        names = getattr(items, "_fields", ())
        if isinstance(items, Transition):
            items = self._transition(items)
        elif "history_mask" in names:
            items = self._replaced(items, ["observation"], blanks.of_chunk_history(items))
            items = self._replaced(items, ["action", "reward"], blanks.of_chunk_horizon(items))
        elif "next_step_type" in names:
            is_blank = blanks.of_trajectory(items, getattr(info, "mask", None))
            items = self._replaced(items, PARTS, is_blank)
        elif set(names) & set(PARTS) and not self.is_stacked:
            items = self._replaced(items, [part for part in PARTS if part in names], None)
        else:
            raise TypeError(
                f"expected a Trajectory, a Transition or a Chunk, found {type(items).__name__}. "
                "A bare observation goes to normalize_observation."
            )
        if hasattr(info, "goal"):
            is_absent = tf.logical_not(info.present) if hasattr(info, "present") else None
            info = info._replace(
                goal=self._part("observation", info.goal, is_absent),
                returns=self._part("reward", info.returns, tf.logical_not(info.mask)),
            )
        return items, info

    def _transition(self, items: Transition) -> Transition:
        is_absent = blanks.of_transition(items)
        step, next_step = (
            one._replace(observation=self._history(one.observation, is_absent))
            for one in (items.time_step, items.next_time_step)
        )
        action = self._replaced(items.action_step, ["action"], is_absent)
        return Transition(step, action, self._replaced(next_step, ["reward"], is_absent))

    def _history(self, observation: Any, is_absent: tf.Tensor) -> Any:
        """A transition has no mask of its frames, so zeros are padding only if none can be real."""
        result, time_axis = self._part("observation", observation, is_absent), is_absent.shape.rank
        leaves = nests.walk(observation, ("observation",))
        changed = {path: leaf for path, leaf in leaves if self._changes(path, leaf)}
        has_frames = all(
            len(leaf.shape) == time_axis + 1 + self.scales[0][path].centre.ndim
            for path, leaf in changed.items()
        )
        may_be_real = any(all(one[path].may_be_zero for path in changed) for one in self.scales)
        if may_be_real or not has_frames:
            return result
        is_blank = blanks.of_frames(observation, time_axis)
        return nests.map_with_paths(
            lambda path, leaf: blanks.zeroed(leaf, is_blank) if path in changed else leaf,
            result,
            ("observation",),
        )

    def _replaced(self, step: Any, parts: Sequence[str], is_blank: tf.Tensor | None) -> Any:
        return step._replace(
            **{part: self._part(part, getattr(step, part), is_blank) for part in parts}
        )

    def _part(self, part: str, nest: Any, is_blank: tf.Tensor | None) -> Any:
        def changed(path: Path, leaf: Any) -> Any:
            if not self._is_chosen(path):
                return leaf
            return self.leaf(path, tf.convert_to_tensor(leaf), is_blank)

        return nests.map_with_paths(changed, nest, (part,))

    def _is_chosen(self, path: Path) -> bool:
        return any(is_within(path, name) for name in self.fields)

    def _changes(self, path: Path, leaf: Any) -> bool:
        """Whole numbers change too, if they are given for a floating-point field."""
        if not self._is_chosen(path):
            return False
        dtypes = tf.convert_to_tensor(leaf).dtype, self.scales[0].dtype(path)
        return any(dtype is not None and dtype.is_floating for dtype in dtypes)

    def leaf(
        self, path: Path, leaf: Any, is_blank: tf.Tensor | None = None, is_inverse: bool = False
    ) -> Any:
        """`is_blank` has the leaf's first axes. In a stack, the last of those is the agents'."""
        if not self._changes(path, leaf):
            return leaf
        scale = self.scales[0][path]
        hint = None if hasattr(leaf, "dtype") else scale.dtype
        values = tf.convert_to_tensor(leaf, dtype_hint=hint)
        if not values.dtype.is_floating:
            values = tf.cast(values, scale.dtype)
        outer_rank = values.shape.rank - scale.centre.ndim
        least_rank = 0 if is_blank is None else is_blank.shape.rank
        if outer_rank < least_rank or values.shape[outer_rank:] != scale.centre.shape:
            raise ValueError(
                f"{self.scales[0].label}field {path_name(path)!r}: values of shape {values.shape} "
                f"do not end in the statistics' {scale.centre.shape}. Normalise before joining "
                "channels."
            )
        if self.is_stacked:
            scale = stacked([one[path] for one in self.scales], gap=outer_rank - least_rank)
        result = scale.inverse(values) if is_inverse else scale.forward(values)
        return result if is_blank is None else blanks.zeroed(result, is_blank)
