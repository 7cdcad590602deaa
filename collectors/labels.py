"""Ground truth from the environment, stored beside the observation that it describes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Layout, Nest, Spec, SpecNest


@dataclasses.dataclass(frozen=True)
class Labels:
    """Stores `function(env, agent)` as `policy_info["label"]`, whenever the agent observes.

    `like` is an example of a label, which gives shapes and dtypes; Python floats mean float32.
    Where the function returns None, the label is zeros and `policy_info["has_label"]` is false.
    """

    function: Callable[[Any, Any], Nest | None]
    like: Nest

    def layout(self) -> Layout:
        def typed(value: Any) -> Any:
            return np.float32(value) if type(value) is float else value

        return Layout.of(map_leaves(typed, self.like), outer_rank=0)

    def extras(self) -> dict[str, SpecNest]:
        return {"has_label": Spec((), np.dtype(bool)), "label": self.layout().spec}
