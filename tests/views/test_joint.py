import numpy as np
import pytest
from pettingzoo.classic import tictactoe_v3

import trajectory_tools as tt
from tests import toys
from tests.twin import LAST, assert_same, example, take, whole
from trajectory_tools import collectors, datasets

SHIFTS = {"a": (0, 4), "b": (0, 2), "c": (1, 3)}


def collected(capacity=1000, steps=120, **options):
    buffers = tt.AgentBuffers(capacity, **options)
    driver = collectors.MultiAgentDriver(
        collectors.make_env(lambda: toys.Shifts(SHIFTS), 3), None, buffers
    )
    driver.run(steps)
    return buffers, driver


@pytest.mark.parametrize("capacity", [17, 40, 1000])
@pytest.mark.parametrize(
    "view", [tt.Transitions(), tt.Transitions(2, 0.5, history=2), tt.Windows(2)]
)
def test_agents_get_the_same_step_and_absence_is_never_eviction(capacity, view):
    buffers, driver = collected(capacity)
    for _ in range(12):
        driver.collect_step()
        items, info = buffers.sample(view, 200, aligned=True)
        time = info["a"].state.reshape(200, -1)[:, -1]
        now = {
            a: getattr(own, "time_step", own).observation.reshape(200, -1, 2)[:, -1]
            for a, own in items.items()
        }
        for agent, (start, end) in SHIFTS.items():
            present = info[agent].present
            assert (present == (start <= time) & (time < end)).all()
            assert (now[agent] == now["a"] * present[:, None]).all()
        assert (now["a"][:, 1] == time).all()


def test_episodes_and_rollouts_line_up_by_environment_step():
    buffers, _ = collected()
    items, info = buffers.sample(tt.Episodes(6), 2, aligned=True)
    assert info["c"].mask[0].tolist() == [0, 1, 1, 1, 0, 0]
    assert items["c"].observation[0, :, 1].tolist() == [0, 1, 2, 3, 0, 0]
    assert items["c"].step_type[0, 0] == LAST
    assert info["c"].state[0].tolist() == [0, 1, 2, 3, 4, 4]
    items, info = buffers.sample(tt.Rollouts(7), 50, aligned=True)
    assert (info["b"].mask == (info["b"].state <= 2)).all()
    assert (items["b"].observation == items["a"].observation * info["b"].mask[..., None]).all()


def test_joint_samples_survive_export(tmp_path):
    buffers, _ = collected(capacity=50)
    tt.export(buffers, tmp_path)
    expected = whole(buffers, tt.Transitions(), aligned=True)
    for source in (tmp_path, tt.load(tmp_path)):
        items, info = whole(source, tt.Transitions(), aligned=True)
        assert_same((items, info["c"][3:]), (expected[0], expected[1]["c"][3:]))
    items, info = next(iter(datasets.sample(tmp_path, tt.Transitions(), 8, aligned=True)))
    assert_same(items["a"].next_time_step.observation[:, 1], info["a"].next_state)


def test_in_turn_based_games_one_agent_is_present():
    buffers = tt.AgentBuffers()
    result = collectors.MultiAgentDriver(tictactoe_v3.env, None, buffers).run(episodes=5)
    info = whole(buffers, tt.Transitions(), aligned=True)[1]
    assert (info["player_1"].present != info["player_2"].present).sum() == result.steps


def test_joint_items_have_priorities():
    buffers, _ = collected(priorities=tt.Prioritized())
    info = whole(buffers, tt.Transitions(), aligned=True)[1]["a"]
    buffers.update_priorities(info.ids, info.state == 2)
    assert set(buffers.sample(tt.Transitions(), 99, aligned=True)[1]["b"].state) == {2}


def test_a_pass_gives_each_agent_all_its_items():
    buffers, _ = collected(steps=1200, capacity=2000)
    counts = np.array(
        [
            [len(info[a].ids) for a in "ab"]
            for _, info in datasets.single_pass(buffers, tt.Windows(2), 7)
        ]
    )
    assert counts.sum(axis=0).tolist() == [1200, 600]


def test_alignment_that_is_unknown_is_refused():
    with pytest.raises(ValueError, match="which rows share"):
        datasets.sample({"a": example(), "b": example()}, tt.Transitions(), 1, aligned=True)
    buffers, _ = collected()
    buffers["a"].clear()
    with pytest.raises(ValueError, match="no valid joint item"):
        buffers.sample(tt.Transitions(), 1, aligned=True)


@pytest.mark.parametrize("aligned", [False, True])
def test_agents_can_be_chosen(aligned):
    buffers, _ = collected()
    options = {"agents": ["c"], "aligned": aligned}
    assert list(buffers.sample(tt.Windows(2), 3, **options)[0]) == ["c"]
    assert list(next(iter(datasets.sample(buffers, tt.Windows(2), 3, **options)))[1]) == ["c"]
    with pytest.raises(ValueError, match="some of the agents"):
        buffers.sample(tt.Windows(2), 3, agents=["d"])


@pytest.mark.parametrize("evicts", [False, True])
def test_joint_weights_are_largest_for_the_rarest_items(evicts):
    buffers, _ = collected(200, priorities=tt.Prioritized(alpha=1, beta=0.5))
    if evicts:  # One agent loses old rows, so the steps that need those are drawn again.
        rows = take(whole(buffers["b"], tt.Episodes())[0], 0)
        for _ in range(50):
            buffers["b"].add_episode(rows)
    view = tt.Transitions(history=2)
    every = whole(buffers, view, aligned=True)[1]["a"]
    buffers.update_priorities(every.ids, 1 + every.state[:, -1])
    info = buffers.sample(view, 500, aligned=True)[1]["b"]
    priorities = 1 + info.state[:, -1]
    assert len(set(priorities)) > 1
    np.testing.assert_allclose(info.weights, (priorities.min() / priorities) ** 0.5, rtol=1e-5)
