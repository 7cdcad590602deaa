import dataclasses

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import TERMINAL
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import SHORTEN, Reach
from trajectory_tools.store.gather import Span
from trajectory_tools.store.index import BEFORE, OLDEST, RowIndex
from trajectory_tools.store.native import kernel
from trajectory_tools.views.view import View, mask_front


@dataclasses.dataclass(frozen=True)
class Steps(View[Trajectory]):
    """A `Trajectory [B, length]` for each real action, for TF-Agents' agents, which take no mask.

    This is the view of `ReplayBuffer.as_dataset`. A window starts on its action, and stays in its
    episode. Past a termination the boundary row repeats with reward 0 and discount 0. Such padding
    would make a time limit pass for a termination, so there the window slides back to end on the
    final observation. If the episode is too short for that, the window is padded in front with LAST
    rows, to which DQN gives no loss.

    Args:
        length: The number of rows, which TF-Agents calls `num_steps`. With None, items are single
            rows `[B]`.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
    """

    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            self._set("length", whole_number("length (num_steps)", self.length))

    def reach(self) -> Reach:
        return Reach(behind=0, ahead=(self.length or 1) - 1, at_end=SHORTEN)

    def needs(self) -> str:
        if self.length in (None, 1):
            return "an action"
        return f"{self.length} rows of one episode that start on an action, or an episode's end"

    @property
    def slides(self) -> bool:
        return (self.length or 1) > 2

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        grid = super().grid(index, anchors)
        if self.slides:
            _slide_back(grid, index.links, index.entries, index.counters)
        return grid

    def time_axis(self, columns: int) -> Span:
        return Span(0, self.length)

    def finish(self, items: Trajectory, index: RowIndex, grid: Array) -> Trajectory:
        items = super().finish(items, index, grid)
        return mask_front(items, grid) if self.slides else items


@kernel
def _slide_back(grid: Array, links: Array, entries: Array, counters: Array) -> None:
    for line in grid:
        if line[-1] >= 0 or entries[~line[-1] % len(entries)].flags & TERMINAL:
            continue
        cell = ~line[-1]
        for column in range(len(line) - 1, -1, -1):
            line[column] = cell
            if cell >= 0:
                link = links[cell % len(links), BEFORE]
                cell = cell - link if 0 < link <= cell - counters[OLDEST] else ~cell
