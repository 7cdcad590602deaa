"""Between an agent's values as its environment has them, and as its records do."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs import masks, spaces
from trajectory_tools.collectors.envs.masks import MASK
from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.schema.rows import label
from trajectory_tools.schema.specs import Layout


def _lone_array(layout: Layout) -> tuple[Any, ...]:
    """The shape and dtype of a layout that is one array and no nest. Otherwise ()."""
    return (layout.specs[0].shape, layout.specs[0].dtype) if layout.paths == [()] else ()


class AgentFormat:
    """Agents with equal spaces share one.

    Args:
        observation: The spec of the observation's fields that are kept.
        action: The spec of the action.
        extras: The specs of labels and kept infos.
        selects: Whether the observation has further fields, which are left out.
        mask: The spec of a mask that comes in the info, if one does.
        shifts: What to add to each leaf of an action for the environment, or None.
    """

    def __init__(
        self,
        observation: Any,
        action: Any,
        extras: dict[str, Any],
        *,
        selects: bool,
        mask: Any = None,
        shifts: Sequence[Any] = (),
    ) -> None:
        self._observation = observation
        self.needs_fitting = selects or spaces.has_text(observation)
        observes_mask = isinstance(observation, dict) and MASK in observation
        self.has_info_mask = mask is not None and not observes_mask
        if self.has_info_mask:
            observation = masks.with_mask(observation, mask)
        self.spec = AgentSpec(observation, action, extras)
        self.shifts = shifts if any(shift is not None for shift in shifts) else ()
        self.has_plain_action = _lone_array(self.spec.action)[:1] == ((),) and not self.shifts
        """Whether the action is one number, which the environment takes as it is."""
        self.lone_observation = _lone_array(self.spec.observation)
        self.info_mask_layout = Layout(mask)
        self._everything_legal = None
        if self.has_info_mask:
            values = self.spec.everything_legal()
            leaves = [values.get(field) for field in self.spec.observation_fields]
            self._everything_legal = self.spec.observation.unflatten(leaves)[MASK]

    def identity(self) -> Hashable:
        shifts = str([np.asarray(shift).tolist() for shift in self.shifts])
        return self.spec.identity(), self.needs_fitting, self.has_info_mask, shifts

    def fitted(self, agent: Hashable, observation: Any) -> Any:
        """The observation without the fields that are left out, and with its text as bytes."""
        if not self.needs_fitting:
            return observation
        try:
            return spaces.fitted(observation, self._observation)
        except ValueError as error:
            raise ValueError(f"{label(agent)}the observation: {error}") from None

    def mask(self, info: Any) -> Any:
        """The mask of one copy's info. Where that has none, every action is legal."""
        return masks.filled(masks.mask_in(info), self._everything_legal)

    def refuse_new_mask(self, agent: Hashable, info: Any) -> None:
        if masks.mask_in(info) is not None and not self.spec.mask_fields:
            raise ValueError(
                f"{label(agent)}the info has an {MASK!r} now, but had none at the first reset. "
                "Return one from reset() too."
            )
