import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import PAD, Reach
from trajectory_tools.store.gather import Span
from trajectory_tools.views.view import View


@dataclasses.dataclass(frozen=True)
class Steps(View[Trajectory]):
    """`Trajectory [B, length]` from each real action on, within its episode: `as_dataset`'s view.

    Past a termination the boundary row repeats with reward 0 and discount 0. A window that would
    pass a truncation is no item. With no length, items are single rows `[B]`.
    """

    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            self._set("length", whole_number("num_steps", self.length))

    def reach(self) -> Reach:
        return Reach(behind=0, ahead=(self.length or 1) - 1, at_end=PAD)

    def needs(self) -> str:
        if self.length in (None, 1):
            return "an action"
        return f"{self.length} rows of one episode that start on an action, or a termination"

    def time_axis(self, columns: int) -> Span:
        return Span(0, self.length)
