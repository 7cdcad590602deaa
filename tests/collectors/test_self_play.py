"""Changing policies, pools, and buffers that several policies write into."""

import gc
import weakref

import keras
import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from gymnasium import spaces
from mpe2 import simple_spread_v4

import trajectory_tools as tt
from tests import toys
from tests.collecting import assert_unbroken, constant, head
from tests.twin import assert_same, whole
from trajectory_tools import datasets
from trajectory_tools.collectors import (
    Actor,
    Critic,
    EpsilonGreedy,
    MultiAgentDriver,
    Pool,
    make_env,
)
from trajectory_tools.collectors.policies import seats


def spread(copies=4):
    return make_env(simple_spread_v4, copies, env_kwargs={"max_cycles": 3})


def always(action, traces=None):
    def model(observation):
        if traces is not None:
            traces.append(action)
        return observation[:, :1] * 0 + action

    return Actor(model, compile=traces is not None)


def actions(driver, ticks=3):
    items, _ = driver.rollout(ticks)
    return [set(one.action_step.action.ravel().tolist()) for one in items.values()]


def test_a_policy_that_was_seen_before_is_not_traced_again():
    traces = []
    learner, old, older = (always(action, traces) for action in (1, 2, 3))
    driver = MultiAgentDriver(spread(), learner, seed=0, jit_compile=False)
    assert actions(driver, 2) == [{1}, {1}, {1}]
    driver.set_policy("agent_1", old)
    assert actions(driver, 2) == [{1}, {2}, {1}]
    driver.set_policy("agent_1", Pool([older, old]))
    assert actions(driver, 12) == [{1}, {2, 3}, {1}]
    driver.set_policy("agent_1", learner)
    driver.set_policy("agent_0", Actor(old.model, compile=True))
    driver.set_policy("agent_2", Pool([older]))
    assert actions(driver) == [{2}, {1}, {3}]
    assert sorted(traces) == [1, 2, 3]


@pytest.mark.parametrize("explore", [lambda actor: actor, lambda actor: EpsilonGreedy(actor, 0)])
def test_one_trace_serves_more_agents_than_it_was_made_for_each_with_its_own_state(explore):
    traces = []

    def count(_, state):
        traces.append("count")
        return state[:, 0], state + 1

    counting = explore(Actor(count, initial_state=np.zeros(2), record=True, compile=True))
    policies = {"agent_0": always(4, traces), "agent_1": counting, "agent_2": None}
    driver = MultiAgentDriver(make_env(simple_spread_v4, 2), policies, seed=0, jit_compile=False)
    driver.rollout(2)
    before = list(traces)
    driver.set_policy("agent_2", counting)
    driver.rollout(1)
    driver.set_policy("agent_0", Pool([counting]))
    assert actions(driver, 2) == [{0, 1}, {3, 4}, {1, 2}]
    assert traces == before


def test_a_pool_draws_for_each_episode_and_stores_its_index():
    pool, buffers = Pool([always(4), always(1), None, always(2)], [3, 1, 0, 0]), tt.AgentBuffers()
    MultiAgentDriver(spread(8), pool, buffers, seed=0).run(episodes=200)
    episodes = [whole(buffer, tt.Episodes())[0] for buffer in buffers.values()]
    index = episodes[0].policy_info["pool_index"][:, :3]
    assert (index == index[:, :1]).all()
    assert index.mean() == pytest.approx(0.25, abs=0.08)
    for own in episodes:
        assert (own.action[:, :3] == np.array([4, 1])[index]).all()


def test_a_new_recurrent_policy_starts_from_its_initial_state_in_mid_episode():
    counting = Actor(lambda _, state: (state[:, 0], state + 1), initial_state=np.zeros(2, int))
    driver = MultiAgentDriver(
        make_env(simple_spread_v4), {"agent_0": counting} | dict.fromkeys(["agent_1", "agent_2"])
    )
    assert actions(driver, 2)[0] == {0, 1}
    driver.set_policy("agent_0", None)
    driver.set_policy("agent_1", counting)  # It takes the seat that has counted to 2.
    assert actions(driver, 2)[1] == {0, 1}


def test_a_refused_policy_leaves_the_old_one():
    driver = MultiAgentDriver("Pendulum-v1", always(1))
    for policy, message in ((Critic(constant(1)), "discrete"), (Pool([Critic(len)]), "discrete")):
        with pytest.raises(ValueError, match=message):
            driver.set_policy("agent", policy)
    with pytest.raises(ValueError, match="found 'other'"):
        driver.set_policy("other", None)
    with pytest.raises(ValueError, match="2 weights"):
        Pool([None, None], [1, -1])
    assert actions(driver) == [{1}]


def test_a_refused_policy_leaves_the_old_ones_state():
    counting = Actor(lambda _, state: (state[:, :1] / 4, state + 1), initial_state=np.zeros(2))
    driver = MultiAgentDriver("Pendulum-v1", counting)
    driver.run(3)
    with pytest.raises(ValueError, match="discrete"):
        driver.set_policy("agent", Critic(len))
    assert actions(driver, 1) == [{3 / 4}]


def test_joint_samples_and_earlier_checkpoints_gain_new_fields(tmp_path):
    buffers = tt.AgentBuffers()
    driver = MultiAgentDriver(spread(), None, buffers, seed=0)
    driver.run(24)
    buffers.save(tmp_path / "before")
    buffers.sample(tt.Transitions(), 4, aligned=True)
    driver.set_policy("agent_0", Pool([None]))
    for _ in range(2):
        items, _ = buffers.sample(tt.Transitions(), 4, aligned=True)
        assert (items["agent_0"].action_step.info["pool_index"] == -1).all()
        buffers.restore(tmp_path / "before")


def test_a_writer_that_cannot_gain_fields_says_what_to_do(tmp_path):
    with tt.TFRecordWriter(tmp_path) as writer:
        driver = MultiAgentDriver("CartPole-v1", None, observers=writer, seed=0)
        with pytest.raises(ValueError, match="this policy first"):
            driver.set_policy("agent", Pool([None]))
        driver.run(episodes=2)
    assert tt.check(tmp_path) == []


def test_a_policy_that_was_replaced_does_not_hold_up_those_compiled_with_it():
    noisy = Actor(lambda _: tf.random.uniform([4], 0, 5, tf.int64), compile=True)
    policies = {
        "agent_0": always(1, []),
        "agent_1": noisy,
        "agent_2": Actor(tf.identity, compile=True, outputs=("logits", "value")),
    }
    driver = MultiAgentDriver(spread(), policies, jit_compile=False)
    with pytest.raises(ValueError, match="agent 'agent_2'"):
        driver.run(1)
    driver.set_policy("agent_2", always(2))
    assert actions(driver)[::2] == [{1}, {2}]
    with pytest.raises(ValueError, match="agent 'agent_1': deterministic"):
        driver.evaluate(1)
    assert driver.evaluate(1, policies={"agent_1": None}).episodes == 1


def test_old_opponents_are_let_go(monkeypatch):
    monkeypatch.setattr(seats, "MOST_UNUSED", 2)
    driver, references = MultiAgentDriver("CartPole-v1"), []
    for _ in range(6):
        references.append(weakref.ref(policy := always(1)))
        driver.set_policy("agent", policy)
    gc.collect()
    assert [reference() is not None for reference in references] == [False] * 3 + [True] * 3


def test_only_the_recorded_agents_are_stored_and_they_can_be_sampled_jointly():
    buffers, team = tt.AgentBuffers(), ["agent_0", "agent_2"]
    driver = MultiAgentDriver(spread(), None, buffers, record=team, seed=0)
    result = driver.run(episodes=8)
    assert list(buffers) == list(driver.rollout(3)[0]) == team
    assert len(result.returns["agent_1"]) == 8
    assert (
        len(whole(buffers, tt.Transitions(), aligned=True)[0]["agent_0"].next_time_step.reward)
        == 36
    )
    with pytest.raises(TypeError, match="list of agents"):
        MultiAgentDriver(spread(), record=True)


def test_agents_with_new_names_take_the_seats_of_those_that_have_gone():
    class Fresh(toys.Shifts):
        def reset(self, seed=None, options=None):
            self.number = getattr(self, "number", 0) + 1
            self.shifts = {(self.number, name): (0, 2) for name in "ab"}
            return super().reset(0)

    traces = []
    driver = MultiAgentDriver(Fresh, always(1, traces), jit_compile=False)
    result = driver.run(episodes=50)
    assert [list(episode.returns.values()) for episode in result.finished] == [[3, 6]] * 50
    assert len(traces) <= 3
    assert len(driver._loop.recorder.makers) <= 5


def recording():
    observation, state = keras.Input((3,)), keras.Input((2,))
    outputs = [head(observation, [0, 0, 9]), head(observation, [7]), state + 1]
    return Actor(keras.Model([observation, state], outputs), initial_state=np.ones(2), record=True)


@pytest.mark.parametrize("way", ["random first", "actor first", "both made first", "set_policy"])
def test_a_random_warm_up_shares_a_buffer_with_a_recording_actor(way, tmp_path):
    buffers, actor = tt.AgentBuffers(100, priorities=tt.Prioritized()), recording()

    def driver(policy, seed):
        return MultiAgentDriver(
            make_env(toys.Counter, 2), policy, buffers, seed=seed, jit_compile=False
        )

    if way == "actor first":
        driver(actor, 0)
    warm_up = driver(None, 0)
    learning = driver(actor, 10) if way == "both made first" else None
    warm_up.run(150)  # The ring wraps.
    earlier = datasets.sample(buffers["agent"], tt.Transitions(), 500)
    if way == "set_policy":
        (learning := warm_up).set_policy("agent", actor)
    (learning or driver(actor, 10)).run(30)
    assert_unbroken(buffers["agent"])
    rows = whole(buffers["agent"], tt.Windows(1))[0]
    info = rows.policy_info
    is_actors = info["value"] == 7
    assert is_actors.sum() == 30 and len(is_actors) > 60
    assert info["log_prob"][~is_actors] == pytest.approx(-np.log(3))
    assert not info["state"][~is_actors].any() and info["state"][is_actors].all()
    step, _, outcome = next(iter(earlier))[0]
    assert (outcome.observation - step.observation == [0, 0, 1]).numpy().all()
    buffers.save(tmp_path / "save")
    buffers = tt.AgentBuffers(100, priorities=tt.Prioritized())
    resumed = driver(None, 0)  # As the same program does when it starts again.
    buffers.restore(tmp_path / "save")
    assert_same(whole(buffers["agent"], tt.Windows(1))[0], rows)
    resumed.run(200)
    assert not whole(buffers["agent"], tt.Windows(1))[0].policy_info["value"].any()


def test_rows_of_unknown_chance_get_nan_and_random_ones_count_the_legal_actions():
    def tictactoe():
        return pettingzoo.make("aec", "classic/tictactoe-v3")

    buffers, first_legal = tt.AgentBuffers(), Critic(constant(*range(9)))
    driver = MultiAgentDriver(
        tictactoe, {"player_1": None, "player_2": first_legal}, buffers, seed=0
    )
    driver.run(episodes=3)
    for agent in buffers:
        driver.set_policy(agent, Actor(constant(*range(9)), outputs="logits", record=True))
    random, other = (whole(buffer, tt.Windows(1))[0] for buffer in buffers.values())
    legal = random.observation["action_mask"].sum(axis=2)
    np.testing.assert_allclose(random.policy_info["log_prob"], -np.log(legal), rtol=1e-6)
    assert np.isnan(other.policy_info["log_prob"]).all()


def test_compressed_frames_survive_new_fields():
    frames = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    buffers = tt.AgentBuffers(20, compress=True)
    driver = MultiAgentDriver(toys.Spaces(frames, spaces.Discrete(2)), None, buffers, seed=0)
    driver.run(30)
    before = whole(buffers["agent"], tt.Windows(1))[0]
    driver.set_policy("agent", Pool([None]))
    after = whole(buffers["agent"], tt.Windows(1))[0]
    assert_same(after._replace(policy_info=()), before)
    assert (after.policy_info["pool_index"] == -1).all()
