import dataclasses

from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import SHORTEN, Reach
from trajectory_tools.store.gather import BLANK, REPEAT, Span
from trajectory_tools.views.goals import ForwardView
from trajectory_tools.views.view import Picks, pick


@dataclasses.dataclass(frozen=True)
class Windows(ForwardView[Trajectory]):
    """The history that ends on each real action, as a `Trajectory [B, length]`.

    The last row holds the action that the window is for. A window never reaches into an earlier
    episode: it is padded in front, and `info.mask` is false there.

    Args:
        length: The number of rows in a window.
        pad: "repeat" pads with the episode's first row, and "zeros" with zeros.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
        goal: A `Goal`, which adds a later observation of the episode as `info.goal`.
        returns: A gamma, which adds each row's discounted return as `info.returns`. With `goal` or
            `returns`, an episode's items are drawn only once it has ended.

    Example:
        >>> buffer = tt.from_arrays(observations=[10, 11, 12], actions=[0, 1, 0])
        >>> items, info = next(iter(datasets.single_pass(buffer, tt.Windows(2), batch_size=3)))
        >>> items.observation.numpy().tolist()
        [[10, 10], [10, 11], [11, 12]]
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
