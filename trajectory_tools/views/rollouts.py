import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import CROSS, Reach
from trajectory_tools.views.view import View


@dataclasses.dataclass(frozen=True)
class Rollouts(View[Trajectory]):
    """`Trajectory [B, length]`: consecutive rows of one stream, across its episodes' ends.

    One starts on every `stride`-th row, counted from the stream's first.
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
