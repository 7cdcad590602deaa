"""Ground truth from the environment, stored beside the observation that it describes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Layout, Nest, Spec, SpecNest


@dataclasses.dataclass(frozen=True)
class Labels:
    """For `make_env(labels=...)`: stores ground truth beside each observation.

    The label is `policy_info["label"]`. Where there is none it is zeros, and
    `policy_info["has_label"]` is false.

    Args:
        function: Called as `function(env, agent)` whenever an agent observes. It returns a label,
            or None.
        like: An example of a label, which gives its shapes and dtypes. Python floats mean float32.
    """

    function: Callable[[Any, Any], Nest | None]
    like: Nest

    def layout(self) -> Layout:
        def typed(value: Any) -> Any:
            return np.float32(value) if type(value) is float else value

        return Layout.of(map_leaves(typed, self.like), outer_rank=0)

    def extras(self) -> dict[str, SpecNest]:
        return {"has_label": Spec((), np.dtype(bool)), "label": self.layout().spec}
