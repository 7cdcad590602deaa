import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import grids
from trajectory_tools.store.anchors import WHOLE, Reach
from trajectory_tools.store.index import RowIndex
from trajectory_tools.views.view import View


@dataclasses.dataclass(frozen=True)
class Episodes(View[Trajectory]):
    """Whole episodes with their boundary row, as a `Trajectory [B, T]` padded on the right.

    Padding repeats the last row as a LAST row with reward 0 and discount 0, and `info.mask` is
    false there. An episode that is unfinished, or has lost its start, is not drawn.

    Args:
        max_length: T, which counts the boundary row. Drawing a longer episode raises `ValueError`.
            By default T is the length of each batch's longest episode.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            self._set("max_length", whole_number("max_length", self.max_length))

    @property
    def is_ragged(self) -> bool:
        return self.max_length is None

    def reach(self) -> Reach:
        return Reach(behind=0, ahead=0, at_end=WHOLE)

    def needs(self) -> str:
        return "a finished episode that fits in the capacity"

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        if self.max_length is None:
            return super().grid(index, anchors)
        longest, length = grids.longest_episode(index, anchors), self.max_length
        if longest > length:
            raise ValueError(
                f"an episode has {longest} rows, its boundary row included, and max_length is "
                f"{length}. Raise max_length, or leave it out."
            )
        return grids.spread(index, anchors, behind=0, ahead=length - 1)
