import dataclasses

from trajectory_tools.schema.arguments import MOST_STEPS, whole_number
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import EDGE, Reach
from trajectory_tools.store.index import RowIndex
from trajectory_tools.views.goals import ForwardView
from trajectory_tools.views.view import mask_front


@dataclasses.dataclass(frozen=True)
class Sequences(ForwardView[Trajectory]):
    """Stretches of one episode for recurrent learners, as a `Trajectory [B, burn_in + length]`.

    Padding on either side repeats the row at the edge as a LAST row with reward 0 and discount 0.
    `info.mask` is false there, so use it to mask the loss.

    Args:
        length: The number of rows from the sequence's first action on.
        burn_in: The number of rows before that action, on which to warm up a recurrent state.
        stride: A sequence starts on every `stride`-th real action, counted from the episode's
            first.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
        goal: A `Goal`, which adds a later observation of the episode as `info.goal`.
        returns: A gamma, which adds each row's discounted return as `info.returns`. With `goal` or
            `returns`, an episode's items are drawn only once it has ended.
    """

    length: int
    burn_in: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("length", whole_number("length", self.length))
        self._set("burn_in", whole_number("burn_in", self.burn_in, least=0, most=MOST_STEPS))
        self._set("stride", whole_number("stride", self.stride))

    def reach(self) -> Reach:
        return Reach(self.burn_in, ahead=self.length - 1, at_end=EDGE, stride=self.stride)

    def needs(self) -> str:
        return f"an action with its burn-in, and {self.length} rows from it on or its episode's end"

    @property
    def is_by_step(self) -> bool:
        return True

    def finish(self, items: Trajectory, index: RowIndex, grid: Array) -> Trajectory:
        items = super().finish(items, index, grid)
        return mask_front(items, grid) if self.burn_in else items
