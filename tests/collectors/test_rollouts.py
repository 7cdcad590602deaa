"""Rollouts against a plain record of what the environment was told and what it answered."""

import numpy as np
import optree
import pettingzoo
import pytest
from mpe2 import simple_spread_v4

import trajectory_tools as tt
from tests import toys
from tests.twin import assert_same, whole
from trajectory_tools.collectors import MultiAgentDriver, make_env
from trajectory_tools.schema.rows import LAST


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def lines(nest):
    """Each item's numbers, as a sorted list."""
    leaves = [leaf.reshape(len(leaf), -1) for leaf in optree.tree_leaves(nest)]
    return sorted(map(tuple, np.hstack(leaves, dtype=float).tolist()))


ENVIRONMENTS = {
    "reused array": toys.Counter,
    "agents come and go": toys.Shifts,
    "turns": tictactoe,
    "turns with a state": lambda: simple_spread_v4.env(max_cycles=3),
}


@pytest.mark.parametrize("kind", ENVIRONMENTS)
@pytest.mark.parametrize("length", [1, 7])
def test_consecutive_rollouts_hold_each_stored_transition_once(kind, length):
    buffers = tt.AgentBuffers()
    driver = MultiAgentDriver(make_env(ENVIRONMENTS[kind], 3), None, buffers, seed=0)
    rollouts = [driver.rollout(length) for _ in range(21 // length)]
    assert driver.steps == 63
    driver.run(episodes=3)  # Stores the observations that the last actions led to.
    alone = MultiAgentDriver(make_env(ENVIRONMENTS[kind], 3), seed=0)
    assert_same(alone.rollout(length)[0], rollouts[0][0])
    for agent in buffers:
        found = []
        for items, info in rollouts:
            if agent in items and info[agent].mask.any():
                mask = info[agent].mask
                assert (mask == (items[agent].time_step.step_type != LAST)).all()
                found += lines(optree.tree_map(lambda leaf, mask=mask: leaf[mask], items[agent]))
        stored = lines(whole(buffers[agent], tt.Transitions())[0])
        assert len(found) >= 12
        for line in found:
            stored.remove(line)


@pytest.mark.parametrize("length", [1, 4, 30])
def test_every_move_of_a_game_comes_once_with_its_own_states(length):
    env = make_env(lambda: simple_spread_v4.env(max_cycles=5), 2)
    driver, moves = MultiAgentDriver(env, seed=0), 0
    for _ in range(60 // length):
        items, info = driver.rollout(length, stack=True)
        moves += info.mask.sum()
        pairs = (items.time_step, info.state), (items.next_time_step, info.next_state)
        for step, state in pairs:  # The state is all three observations, side by side.
            own = np.einsum("ctaao->ctao", state.reshape(2, length, 3, 3, -1))
            assert (own[info.mask] == step.observation[info.mask]).all()
    assert moves == 2 * 60  # Each copy has just ended an episode, so no move is waiting.


def test_a_rollout_has_the_true_final_observation_and_no_boundary_row():
    driver = MultiAgentDriver(make_env(toys.Counter, 2), seed=0)
    items, info = driver.rollout(9)
    step, _, outcome = items["agent"]
    assert info["agent"].mask.all()
    assert step.observation[0, :, 2].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3]
    assert (outcome.observation - step.observation == [0, 0, 1]).all()
    assert outcome.step_type[0].tolist() == [1, 2, 1, 1, 2, 1, 1, 1, 2]
    assert outcome.discount[0].tolist() == [1, 0, 1, 1, 1, 1, 1, 1, 0]
    assert sorted(driver.rollout_result.lengths) == [2, 2, 3, 3, 4, 4]


def test_stacked_agents_share_the_global_state():
    drivers = [MultiAgentDriver(make_env(simple_spread_v4, 2), seed=0) for _ in "ab"]
    (by_agent, _), (items, info) = drivers[0].rollout(30), drivers[1].rollout(30, stack=True)
    assert info.mask.shape == items.action_step.action.shape == (2, 30, 3)
    assert_same(optree.tree_map(lambda leaf: leaf[:, :, 1], items), by_agent["agent_1"])
    assert (info.state == items.time_step.observation.reshape(2, 30, -1)).all()
    assert (info.next_state == items.next_time_step.observation.reshape(2, 30, -1)).all()
    with pytest.raises(ValueError, match="equal specs.*record="):
        MultiAgentDriver("mpe2.simple_adversary_v3").rollout(2, stack=True)


def test_where_a_player_does_not_move_every_action_is_allowed():
    items, info = MultiAgentDriver(tictactoe, seed=0).rollout(4)
    assert info["player_1"].mask.tolist() == [[True, False, True, False]]
    assert info["player_2"].mask.tolist() == [[False, True, False, False]]
    assert items["player_1"].time_step.observation["action_mask"][0, 1].all()


def test_an_agent_keeps_its_place_in_a_stack_while_it_is_away():
    driver = MultiAgentDriver(toys.Shifts({"a": (0, 5), "b": (1, 2), "c": (3, 4)}), seed=0)
    driver.rollout(5)
    masks = [driver.rollout(1, stack=True)[1].mask.ravel().tolist() for _ in range(4)]
    assert masks == [[1, 0, 0], [1, 1, 0], [1, 0, 0], [1, 0, 1]]
    assert driver.rollout_result.returns["a"].size == 0


def test_an_info_that_never_came_is_nan():
    result = MultiAgentDriver(make_env(toys.Counter, info=["is_success"])).run(episodes=2)
    assert np.isnan(result.infos["agent"]["is_success"]).tolist() == [True, True]


class Succeeds(toys.Counter):
    def step(self, action):
        *outcome, over, _ = super().step(action)
        return *outcome, over, {"is_success": self.seen[2] == 3} if over else {}


def test_an_episodes_last_infos_reach_its_result_and_its_metadata(tmp_path):
    buffers = tt.AgentBuffers()
    with tt.TFRecordWriter(tmp_path) as writer:
        env = make_env(Succeeds, 2, info=["is_success"])
        driver = MultiAgentDriver(env, None, buffers, writer, seed=0)
        items, _ = driver.rollout(9)
    result = driver.rollout_result
    assert result.infos["agent"]["is_success"].tolist() == (result.lengths == 3).tolist()
    outcome, info = items["agent"].next_time_step, items["agent"].action_step.info
    is_success = (outcome.step_type == LAST) & (outcome.observation[..., 2] == 3)
    assert (info["next_info"]["is_success"] == is_success).all() and is_success.sum() == 2
    for source in (buffers["agent"], tt.load(tmp_path)):
        table = tt.episode_table(source)
        table = table.get("agent", table)
        assert table["metadata/is_success"].tolist() == (table["length"] == 3).tolist()
