import numpy as np
import optree
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import toys
from tests.twin import LAST, assert_same, example, take, whole
from trajectory_tools import collectors, datasets

SHIFTS = {"a": (0, 4), "b": (0, 2), "c": (1, 3)}


def collected(capacity=1000, steps=120, **options):
    buffers = tt.AgentBuffers(capacity, seed=0, **options)
    driver = collectors.MultiAgentDriver(
        collectors.make_env(lambda: toys.Shifts(SHIFTS), 3), None, buffers, seed=0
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


@pytest.mark.slow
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
    result = collectors.MultiAgentDriver("classic/tictactoe-v3", None, buffers, seed=0).run(
        episodes=5
    )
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


@pytest.mark.slow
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


@pytest.mark.parametrize("capacity", [17, 1000])
def test_sequences_and_windows_at_a_time_limit_line_up_by_step(capacity):
    class Limited(toys.Shifts):
        def step(self, actions):
            seen, rewards, over, _, infos = super().step(actions)
            truncated = dict.fromkeys(seen, self.time == 4)
            return seen, rewards, {a: over[a] and not truncated[a] for a in seen}, truncated, infos

    buffers = tt.AgentBuffers(capacity, seed=0)
    collectors.MultiAgentDriver(lambda: Limited(SHIFTS), None, buffers, seed=0).run(40)
    for view, starts in ((tt.Sequences(3, 1, stride=2), {0, 1}), (tt.Steps(6), {0})):
        items, info = buffers.sample(view, 200, aligned=True)
        time, is_real = info["a"].state, info["a"].mask
        assert set(time[:, 0]) >= starts  # The oldest episode may have lost its start.
        for agent, (start, end) in SHIFTS.items():
            assert (info[agent].mask == is_real & (start <= time) & (time <= end)).all()
            assert (items[agent].observation == items["a"].observation)[info[agent].mask].all()
            assert (items[agent].step_type[~info[agent].mask] == LAST).all()
    items, info = buffers.sample(tt.Steps(3), 200, aligned=True)
    assert set(info["a"].state[:, 0]) >= {0, 1, 2}
    assert (items["c"].observation[..., 1] == info["c"].state)[info["c"].mask].all()


def test_each_agent_has_its_own_goal_and_return():
    buffers, _ = collected(steps=125)
    _, info = buffers.sample(tt.Chunks(goal=tt.Goal("final"), returns=1), 200, aligned=True)
    time = info["a"].state[:, 0]
    for pay, (agent, (_, end)) in enumerate(SHIFTS.items(), 1):
        present = info[agent].present
        assert (info[agent].goal[:, 1] == end * present).all()
        assert (info[agent].goal_distance == (end - time) * present).all()
        if agent != "c":  # It is also paid as it joins.
            returns = [pay * sum(range(now + 1, end + 1)) for now in time]
            assert (info[agent].returns == returns * present).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "axis"),
    [
        (tt.Transitions(2, 0.5, history=2), 1),
        (tt.Transitions(goal=tt.Goal(), returns=0.5), 1),
        (tt.Steps(), 1),
        (tt.Windows(3), 2),
        (tt.Chunks(2, 3), 2),
        (tt.Sequences(3, 1, returns=0.5), 2),
        (tt.Episodes(), 2),
    ],
    ids=str,
)
def test_stacked_samples_are_the_agents_side_by_side(view, axis):
    buffers, _ = collected(capacity=40)
    options = {"agents": ["c", "a", "b"], "aligned": True, "seed": 0}
    items, infos = whole(buffers, view, **options)
    stacked, info = whole(buffers, view, stack=True, **options)

    def side_by_side(by_agent, axis):
        parts = [by_agent[agent] for agent in options["agents"]]
        return optree.tree_map(lambda *leaves: np.stack(leaves, axis), *parts)

    assert_same(stacked, side_by_side(items, axis))
    for name in set(info._fields) & {"present", "goal", "goal_distance", "mask", "returns"}:
        own = {agent: getattr(one, name) for agent, one in infos.items()}
        expected = side_by_side(own, info.ids.ndim if name in ("mask", "returns") else 1)
        np.testing.assert_array_equal(getattr(info, name), expected, strict=True)
    assert_same((info.ids, info.state), (infos["a"].ids, infos["a"].state))


@pytest.mark.slow
def test_agents_are_stacked_in_their_sources_order_over_files_too(tmp_path):
    buffers = tt.AgentBuffers()
    collectors.MultiAgentDriver(
        lambda: toys.Shifts({"z": (0, 3), "a": (0, 2)}), None, buffers, seed=0
    ).run(9)
    tt.export(buffers, tmp_path)
    expected, info = whole(buffers, tt.Transitions(), aligned=True, stack=True)
    assert info.present[2].tolist() == [True, False]
    for source, budget in ((tmp_path, 1e9), (tmp_path, 0), (tt.load(tmp_path), 1e9)):
        options = {"aligned": True, "stack": True, "memory_budget": budget}
        assert_same(whole(source, tt.Transitions(), **options)[0], expected)


def test_stacking_needs_alignment_and_equal_specs():
    buffers = tt.AgentBuffers()
    collectors.MultiAgentDriver("mpe2.simple_adversary_v3", None, buffers, seed=0).run(30)
    with pytest.raises(ValueError, match="Pass aligned=True"):
        buffers.sample(tt.Transitions(), 2, stack=True)
    with pytest.raises(ValueError, match=r"'agent_0' differs from 'adversary_0'.*agents=\["):
        buffers.sample(tt.Transitions(), 2, aligned=True, stack=True)
    team = {"agents": ["agent_0", "agent_1"], "aligned": True, "stack": True}
    assert buffers.sample(tt.Transitions(), 5, **team)[0].action_step.action.shape == (5, 2)


@pytest.mark.slow
def test_a_live_dataset_includes_agents_that_join_later():
    buffers = tt.AgentBuffers()
    driver = collectors.MultiAgentDriver(lambda: toys.Shifts(SHIFTS), None, buffers, seed=0)
    dataset = datasets.sample(buffers, tt.Transitions(), 200, aligned=True)
    zipped = tf.data.Dataset.zip(dataset, dataset)
    assert list(buffers) == ["a", "b"]
    driver.run(40)
    for (items, info), agents in ((next(iter(dataset)), "abc"), (next(iter(zipped))[0], "ab")):
        assert sorted(items) == list(agents) and set(info["a"].state.numpy()) == {0, 1, 2, 3}
    assert next(iter(dataset.map(lambda items, _: len(items)))) == 3
