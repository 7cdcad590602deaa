import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import CROSS, Reach
from trajectory_tools.views.view import View


@dataclasses.dataclass(frozen=True)
class Rollouts(View[Trajectory]):
    """Consecutive rows of one stream, across its episodes' ends, as a `Trajectory [B, length]`.

    Boundary rows are included and nothing is padded, which is what TF-Agents' PPO expects. To
    collect on-policy data without a buffer, see `MultiAgentDriver.rollout`.

    Args:
        length: The number of rows in an item.
        stride: An item starts on every `stride`-th row, counted from the stream's first.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
    """

    length: int
    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("length", whole_number("length", self.length))
        self._set("stride", whole_number("stride", self.stride))

    def reach(self) -> Reach:
        return Reach(behind=0, ahead=self.length - 1, at_end=CROSS, stride=self.stride)

    def needs(self) -> str:
        return "a row" if self.length == 1 else f"{self.length} consecutive rows of one stream"
