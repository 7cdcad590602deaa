import dataclasses

from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import SHORTEN, Reach
from trajectory_tools.store.gather import BLANK, REPEAT, Span
from trajectory_tools.views.goals import ForwardView
from trajectory_tools.views.view import Picks, pick


@dataclasses.dataclass(frozen=True)
class Windows(ForwardView[Trajectory]):
    """`Trajectory [B, length]`: the history that ends on each real action.

    Before its episode's start, a window repeats the first row or, with `pad="zeros"`, is zero.
    """

    length: int
    pad: Padding = "repeat"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("length", whole_number("length", self.length, most=MOST_STEPS))
        check_padding(self.pad)

    def reach(self) -> Reach:
        return Reach(behind=self.length - 1, ahead=0, at_end=SHORTEN)

    def needs(self) -> str:
        if self.length == 1:
            return "an action"
        return f"an action with its history, back to {self.length} rows or the episode's start"

    def picks(self, rows: Trajectory, time_axis: Span) -> Picks:
        picks: Picks = pick(rows, time_axis, BLANK if self.pad == "zeros" else REPEAT)
        return picks
