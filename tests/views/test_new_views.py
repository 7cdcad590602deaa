"""What the author of a view can rely on."""

import dataclasses

import numpy as np
import pytest

import trajectory_tools as tt
from tests import toys
from tests.twin import episode, example, stack, whole
from trajectory_tools import collectors
from trajectory_tools.store import grids
from trajectory_tools.store.anchors import PAD, Reach
from trajectory_tools.store.gather import Span
from trajectory_tools.views.view import View, pick


@dataclasses.dataclass(frozen=True)
class Around(View):
    span: Span = Span(-1, 3)  # noqa: RUF009

    def reach(self):
        return Reach(behind=1, ahead=1, at_end=PAD)

    def needs(self):
        return "an action with a row on each side"

    def picks(self, rows, time_axis):
        return pick(rows.observation, self.span)


def test_an_anchor_in_the_middle_gets_the_priority():
    buffer = example(priorities=tt.Prioritized())
    items, info = whole(buffer, Around())
    assert items.tolist() == [[10, 10, 11], [10, 11, 12], [20, 20, 21], [20, 21, 22], [21, 22, 23]]
    buffer.update_priorities(info.ids, items[:, 1] == 21)
    assert set(buffer.sample(tt.Transitions(), 99)[0].time_step.observation) == {21}


@pytest.mark.parametrize("span", [Span(-2, 3), Span(0, 3), Span(2), Span(0, 0)])
def test_a_pick_beyond_the_reach_is_refused(span):
    with pytest.raises(ValueError, match="reaches only from -1 to 1"):
        example().sample(Around(span), 4)


def test_a_grid_that_names_an_evicted_row_is_refused():
    class Overreaching(Around):
        def grid(self, index, anchors):
            return grids.spread(index, anchors, behind=5, ahead=0)

    buffer = tt.ReplayBuffer(capacity=5)
    buffer.add_episode(stack(episode(0, np.ones(20), True)))
    with pytest.raises(ValueError, match="not held"):
        buffer.sample(Overreaching(), 4)


def test_items_of_any_structure_can_be_joint():
    buffers = tt.AgentBuffers()
    collectors.MultiAgentDriver(toys.Shifts({"a": (0, 4), "b": (0, 2)}), None, buffers, seed=0).run(
        20
    )
    items, info = buffers.sample(Around(), 30, aligned=True)
    assert items["a"][..., 1].tolist() == info["a"].state.tolist()
    assert info["b"].present.tolist() == (info["b"].state[:, 1] < 2).tolist()


def test_settings_that_are_not_fields_are_refused():
    class Undeclared(Around):
        def __init__(self, length):
            self.length = length

    with pytest.raises(TypeError, match="'length'.*not its fields"):
        example().sample(Undeclared(2), 1)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reach", Reach(1, 1, "pad"), "must return a Reach"),
        ("reach", Reach(-1, 1, PAD), "behind must be"),
        ("time_axis", Span(1), "do not include its anchor"),
        ("picks", 3, "what pick"),
        ("picks", pick(0, Span(0), PAD), "mode must be"),
    ],
)
def test_other_mistakes_are_named(method, result, message):
    view = type("Mistaken", (Around,), {method: lambda *_: result})()
    with pytest.raises((TypeError, ValueError), match=message):
        example().sample(view, 1)
