import dataclasses
from typing import Any, NamedTuple

from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.rows import ACTS
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.anchors import EDGE, Reach
from trajectory_tools.store.gather import BLANK, MASK, REPEAT, Pick, Span
from trajectory_tools.store.index import OLDEST, RowIndex, slot_of
from trajectory_tools.store.native import kernel
from trajectory_tools.views.goals import ForwardView
from trajectory_tools.views.view import Picks, pick


class Chunk(NamedTuple):
    """An item of `Chunks`: the observations up to an action, and the actions from it on.

    Attributes:
        observation: `[B, history, ...]`. The first action was taken on the last of these.
        action: `[B, horizon, ...]`.
        reward: `[B, horizon]`, the reward that followed each action. It is 0 on padding.
        policy_info: `[B, ...]`, that of the first action.
        history_mask: `[B, history]`, false on padding.
        horizon_mask: `[B, horizon]`, false on padding.
    """

    observation: Any
    action: Any
    reward: Any
    policy_info: Any
    history_mask: Array
    horizon_mask: Array


@dataclasses.dataclass(frozen=True)
class Chunks(ForwardView[Chunk]):
    """A `Chunk` for each real action, for policies that predict several actions at once.

    Past the episode's last real action, that action repeats with reward 0, and `horizon_mask` is
    false.

    Args:
        history: The number of observations, up to the one that the first action was taken on.
        horizon: The number of actions.
        pad: Before the episode's start, "repeat" gives its first observation, and "zeros" zeros.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
        goal: A `Goal`, which adds a later observation of the episode as `info.goal`.
        returns: A gamma, which adds each row's discounted return as `info.returns`. With `goal` or
            `returns`, an episode's items are drawn only once it has ended.
    """

    history: int = 1
    horizon: int = 1
    pad: Padding = dataclasses.field(default="repeat", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("history", whole_number("history", self.history, most=MOST_STEPS))
        self._set("horizon", whole_number("horizon", self.horizon, most=MOST_STEPS))
        check_padding(self.pad)

    def reach(self) -> Reach:
        return Reach(behind=self.history - 1, ahead=self.horizon - 1, at_end=EDGE)

    def needs(self) -> str:
        return (
            f"an action with its history, and {self.horizon} rows from it on or its episode's end"
        )

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        grid = super().grid(index, anchors)
        _pad_with_last_action(grid, self.history - 1, index.entries, index.counters)
        return grid

    def time_axis(self, columns: int) -> Span:
        return Span(0)

    def picks(self, rows: Trajectory, time_axis: Span) -> Picks:
        if not isinstance(rows, Trajectory):
            raise TypeError(f"Chunks needs Trajectory rows, found {type(rows).__name__}")
        past, coming = Span(1 - self.history, self.history), Span(0, self.horizon)
        masks: list[Any] = [Pick(0, span, MASK) for span in (past, coming)]
        picks: Any = Chunk(
            pick(rows.observation, past, BLANK if self.pad == "zeros" else REPEAT),
            pick(rows.action, coming),
            pick(rows.reward, coming, BLANK),
            pick(rows.policy_info, time_axis),
            *masks,
        )
        return picks  # type: ignore[no-any-return]


@kernel
def _pad_with_last_action(grid: Array, anchor: int, entries: Array, counters: Array) -> None:
    """Takes the boundary row out of each line that reaches it."""
    origin = counters[OLDEST] - counters[OLDEST] % len(entries)
    for line in grid:
        last = len(line) - 1
        while line[last] < 0:
            last -= 1
        if last > anchor and not entries[slot_of(line[last], origin, len(entries))].flags & ACTS:
            line[last:] = ~line[last - 1]
