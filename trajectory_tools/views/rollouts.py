import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import CROSS, Reach
from trajectory_tools.views.view import View


@dataclasses.dataclass(frozen=True)
class Rollouts(View[Trajectory]):
    """`Trajectory [B, length]`: consecutive rows of one stream, across its episodes' ends."""

    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("length", whole_number("length", self.length))

    def reach(self) -> Reach:
        return Reach(behind=0, ahead=self.length - 1, at_end=CROSS)

    def needs(self) -> str:
        return "a row" if self.length == 1 else f"{self.length} consecutive rows of one stream"
