"""Gathers the items of a view that has a goal or returns."""

from typing import Any

from trajectory_tools.schema import nests
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store.gather import Plan, Span
from trajectory_tools.store.store import Store
from trajectory_tools.views.goals import Goal, Hindsight
from trajectory_tools.views.view import observed_fields, pick


def picks(view: Any, layout: Layout, goal_column: Span) -> Any:
    """What it takes beside its items."""
    if not isinstance(layout.spec, Trajectory):
        raise TypeError(f"goals and returns need Trajectory rows, found the fields {layout.names}")
    if isinstance(view.goal, Hindsight):
        if view.fields is not None:
            kept = view.field_numbers(layout).observation
            nests.selected(
                (nests.path_name(path) for path, _ in nests.walk(kept)), [view.goal.desired]
            )
        return view.goal.picks(layout, goal_column, view.n_step)
    if isinstance(view.goal, Goal):
        fields = view.fields if view.goal.fields is None else view.goal.fields
        return pick(observed_fields(layout, fields), goal_column)
    return ()


def gather(
    view: Any, store: Store, plan: Plan, grid: Array, anchor: int, random: Array
) -> tuple[Any, ...]:
    """The items, ids, mask, goals, their distances, and returns."""
    ring, goal, wider = store.known_ring(), view.goal, grid
    distances: Any = ()
    is_hindsight = isinstance(goal, Hindsight)
    if goal is not None:
        share, is_final = (goal.share, False) if is_hindsight else (1, goal.strategy == "final")
        wider, distances = store.futures().with_goals(grid, anchor, float(share), is_final, random)
    items, ids, mask, goals = plan.run(ring, wider)
    if is_hindsight:
        view.relabel(items, goals, distances, ring.index, grid)
        goals = ()
    returns = () if view.returns is None else store.returns(view.returns).at(ids, mask)
    return view.finish(items, ring.index, grid), ids, mask, goals, distances, returns
