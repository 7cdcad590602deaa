import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from mpe2 import simple_spread_v4
from tf_agents.networks import actor_distribution_network, q_network, q_rnn_network
from tf_agents.policies import (
    actor_policy,
    epsilon_greedy_policy,
    greedy_policy,
    policy_saver,
    q_policy,
    random_py_policy,
    tf_policy,
)

import trajectory_tools as tt
from tests import toys
from tests.collecting import collect, constant, steps_of
from tests.twin import assert_same, whole
from tests.versions import tf_keras
from trajectory_tools import collectors
from trajectory_tools.collectors import Actor, Critic, MultiAgentDriver, make_env

BOX = spaces.Box(-1, 1, (2,), np.float32)


def q_policy_for(env, agent=None, network=q_network.QNetwork, **options):
    specs = env.time_step_spec(agent), env.action_spec(agent)
    return q_policy.QPolicy(*specs, network(specs[0].observation, specs[1], **options))


@pytest.mark.slow
def test_one_compiled_call_serves_all_agents_and_sees_new_weights():
    env, traces = make_env(simple_spread_v4, 2), []

    class Counting(greedy_policy.GreedyPolicy):
        def _action(self, *args, **kwargs):
            traces.append(tf.compat.v1.get_default_graph())
            return super()._action(*args, **kwargs)

    inner = {agent: q_policy_for(env, agent) for agent in env.agents}
    buffers = tt.AgentBuffers()
    driver = MultiAgentDriver(
        env, {a: Counting(policy) for a, policy in inner.items()}, buffers, seed=0
    )
    for shift in range(3):
        for i, policy in enumerate(inner.values()):
            policy.variables()[-1].assign(1000 * np.eye(5, dtype="f4")[i + shift])
        buffers.clear()
        driver.run(10)
        assert [set(whole(b, tt.Steps())[0].action) for b in buffers.values()] == [
            {i + shift} for i in range(3)
        ]
    assert len(traces) == 3
    assert len(set(traces)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("jit", [True, False])
def test_stock_policies_follow_the_seed(jit):
    env = make_env("CartPole-v1", 4)
    policy = epsilon_greedy_policy.EpsilonGreedyPolicy(q_policy_for(env), 0.8)
    first, again, other = (steps_of(env, policy, 200, seed=s, jit_compile=jit) for s in (1, 1, 2))
    assert_same(first, again)
    assert (first.action != other.action).any()
    assert 0.3 < first.action.mean() < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("jit", [True, False])
def test_seeded_random_ops_keep_their_distributions(jit):
    @tf.function
    def noise(_):
        whole = tf.cast(tf.random.uniform([50], -2, 3, tf.int64), tf.float32)
        return tf.stack(
            [*(tf.random.uniform([50]) for _ in "ab"), whole, tf.random.normal([50])], 1
        )

    env = make_env(lambda: toys.Spaces(BOX, spaces.Box(-9, 9, (4,))), 50)
    drawn = steps_of(env, noise, 10_000, jit_compile=jit).action
    np.testing.assert_allclose(drawn.mean(axis=0), [0.5, 0.5, 0, 0], atol=0.05)
    np.testing.assert_allclose(drawn.var(axis=0), [1 / 12, 1 / 12, 2, 1], rtol=0.06)
    neighbours = np.hstack([drawn, np.roll(drawn, 1, 0), np.roll(drawn, 200, 0)])
    assert abs(np.corrcoef(neighbours.T) - np.eye(12)).max() < 0.05


@pytest.mark.slow
def test_deterministic_turns_stock_exploration_off():
    env = make_env("CartPole-v1", 2)
    inner = q_policy_for(env)
    exploring = epsilon_greedy_policy.EpsilonGreedyPolicy(inner, 1.0)
    assert_same(
        steps_of(env, exploring, deterministic=True),
        steps_of(env, greedy_policy.GreedyPolicy(inner)),
    )


class Clock(tf_policy.TFPolicy):
    """Reports how many actions it has taken, and leaves the reset of its state to the driver."""

    def __init__(self, env, agent):
        count = tf.TensorSpec([], tf.int32)
        specs = env.time_step_spec(agent), env.action_spec(agent)
        super().__init__(*specs, count, count, automatic_state_reset=False)

    def _action(self, time_step, policy_state, seed):
        return tt.PolicyStep(tf.zeros_like(policy_state, tf.int64), policy_state + 1, policy_state)


def test_state_is_carried_for_each_agent_and_reset_for_each_episode():
    env = make_env(lambda: simple_spread_v4.env(max_cycles=4), 2)
    buffers, _ = collect(env, Clock(env, "agent_0"), episodes=5)
    assert len(buffers) == 3
    for buffer in buffers.values():
        assert whole(buffer, tt.Steps())[0].policy_info.tolist() == [0, 1, 2, 3] * 5


@pytest.mark.slow
def test_a_recurrent_policy_acts_as_it_would_alone(tmp_path):
    env = make_env("CartPole-v1", 2)
    options = {"lstm_size": (8,), "input_fc_layer_params": (8,)}
    policy = greedy_policy.GreedyPolicy(
        q_policy_for(env, None, q_rnn_network.QRnnNetwork, **options)
    )
    rows = steps_of(env, policy)
    state = policy.get_initial_state(1)
    for step_type, observation, action in zip(rows.step_type, rows.observation, rows.action):
        step = tt.TimeStep(*map(tf.constant, ([step_type], [0.0], [1.0], [observation])))
        expected, state, _ = policy.action(step, state)
        assert action == expected[0]
    policy_saver.PolicySaver(policy).save(str(tmp_path))
    assert_same(steps_of(env, tf.saved_model.load(str(tmp_path))), rows)


def test_python_policies_and_policies_that_xla_cannot_compile():
    env = make_env("CartPole-v1", 2)
    policy = random_py_policy.RandomPyPolicy(env.time_step_spec(), env.action_spec())
    assert set(steps_of(env, policy).action) == {0, 1}

    @tf.function
    def stringy(observation):
        return tf.strings.length(tf.strings.as_string(observation[:, 0] > 0)) - 4

    rows = steps_of(env, stringy)
    assert (rows.action == (rows.observation[:, 0] <= 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_keras_actors_sample_or_take_the_mode(library):
    env = make_env("CartPole-v1", 10)
    for activation in (None, "softmax"):
        model = library.Sequential([library.Input((4,)), library.layers.Dense(2, activation)])
        model.set_weights([np.zeros((4, 2)), np.log([1, 3])])
        assert steps_of(env, Actor(model), 3000).action.mean() == pytest.approx(0.75, abs=0.04)
    assert steps_of(env, Actor(model), deterministic=True).action.all()
    assert steps_of(env, model).action.all()


def test_a_tf_function_keeps_its_python_control_flow():
    @tf.function
    def lean(observation):
        if observation[0, 2] > 0:
            return tf.constant([1])
        return tf.constant([0])

    rows = steps_of("CartPole-v1", lean)
    assert (rows.action == (rows.observation[:, 2] > 0)).all()


@pytest.mark.slow
def test_continuous_actors():
    env = make_env("Pendulum-v1", 10)
    actions = steps_of(
        env, Actor(lambda x: (x[:, :1] * 0 + 0.5, 0.1), outputs=("mean", "std")), 1000
    ).action
    assert (actions.mean(), actions.std()) == pytest.approx((0.5, 0.1), abs=0.02)
    assert (steps_of(env, Actor(constant(9))).action == 2).all()
    network = actor_distribution_network.ActorDistributionNetwork(
        env.observation_spec(), env.action_spec()
    )
    stock = actor_policy.ActorPolicy(env.time_step_spec(), env.action_spec(), network)
    expected = steps_of(env, stock, deterministic=True).action
    np.testing.assert_allclose(
        steps_of(env, Actor(network, sample=False)).action, expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("values", "options", "action"),
    [
        ([1, 3, 2], {}, 1),
        ([[9, 0, 0], [0, 0, 1]], {}, 2),
        ([[0, 9, 0], [0, 0, 3], [9, 0, 8]], {"value_range": (-1, 1), "outputs": "logits"}, 1),
        (
            [[0, 1, 0], [0.6, 0, 0.4], [0.3, 0, 0.7]],
            {"value_range": (-1, 1), "outputs": "probabilities"},
            2,
        ),
        ([[4, 4], [-9, 9], [1, 2]], {"quantiles": True}, 0),
        ([[[9, 9], [0, 0], [0, 0]], [[0, 0], [1, 1], [0, 0]]], {"quantiles": True}, 1),
    ],
)
def test_critics_act_greedily(values, options, action):
    critic = Critic(lambda x: np.float32([values] * len(x)), **options)
    assert set(steps_of(make_env(toys.Counter, 2), critic).action) == {action}


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        None,
        Critic(constant(1, 2, 3, 4, 5)),
        Actor(constant(1, 2, 3, 4, 50), outputs="logits"),
        collectors.EpsilonGreedy(Critic(constant(1, 2, 3, 4, 5)), 0.5),
        collectors.Boltzmann(Critic(constant(1, 2, 3, 4, 5)), 10),
    ],
)
def test_masks_are_stored_and_obeyed(policy):
    rows = steps_of(make_env(toys.Masked, 3), policy, 300)
    assert rows.observation["action_mask"][np.arange(300), rows.action].all()


@pytest.mark.parametrize("pad", ["repeat", "zeros"])
def test_a_policy_sees_what_windows_give_the_learner(pad):
    seen = []

    def remember(history):
        seen.extend(history.tolist())
        return np.zeros(len(history), int)

    buffers, _ = collect(
        make_env(toys.Counter, 3), Actor(remember, history=3, pad=pad), episodes=10
    )
    assert len(seen) >= 20
    assert sorted(seen) == sorted(whole(buffers, tt.Windows(3, pad))[0].observation.tolist())


@pytest.mark.slow
def test_epsilon_and_temperature_give_the_right_frequencies():
    env, critic = make_env(toys.Counter, 20), Critic(constant(0, 0, 2 * np.log(2)))
    for policy, best in (
        (collectors.EpsilonGreedy(critic, 0.3), 0.8),
        (collectors.Boltzmann(critic, 2), 0.5),
    ):
        assert (steps_of(env, policy, 4000).action == 2).mean() == pytest.approx(best, abs=0.03)
        assert (steps_of(env, policy, deterministic=True).action == 2).all()
    fading = collectors.EpsilonGreedy(critic, collectors.Linear(1, 0, steps=100))
    actions = steps_of(make_env(toys.Counter), fading, 200).action
    assert (actions[:50] != 2).any()
    assert (actions[100:] == 2).all()


def test_noisy_actions_are_clipped_and_stored_as_taken():
    inner = toys.Spaces(BOX, BOX)
    actions = steps_of(inner, collectors.GaussianNoise(constant(0, 1), 0.2), 1000).action
    assert actions[:, 0].std() == pytest.approx(0.2, abs=0.02)
    assert actions.max() == 1
    assert_same(actions[-1], inner.action)


def test_ornstein_uhlenbeck_noise_is_each_streams_own_and_restarts():
    env = make_env("Pendulum-v1", 50, env_kwargs={"max_episode_steps": 20})
    policy = collectors.OrnsteinUhlenbeck(constant(0), scale=0.1, damping=0.1)
    noise = steps_of(env, policy, 6000).action.reshape(-1, 20)
    assert noise[:, 0].std() == pytest.approx(0.1, rel=0.15)
    assert (noise[:, 1:] - 0.9 * noise[:, :-1]).std() == pytest.approx(0.1, rel=0.05)
    assert len(np.unique(noise[:, 5])) == 300


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_parameter_noise_lasts_an_episode_adapts_and_spares_the_weights(library):
    model = library.Sequential([library.Input((3,)), library.layers.Dense(1)])
    model.set_weights([np.zeros((3, 1)), np.zeros(1)])
    policy = collectors.ParameterNoise(Actor(model), distance=0.05, scale=0.3, adaptation=1.2)
    rows = steps_of(make_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 8}), policy, 1600)
    inputs = np.c_[rows.observation, np.ones(1600)].reshape(200, 8, 4).astype(float)
    weights = np.linalg.pinv(inputs) @ rows.action.reshape(200, 8, 1)
    np.testing.assert_allclose(
        (inputs @ weights)[80:100].ravel(), rows.action[640:800, 0], atol=1e-5
    )
    assert len(np.unique(weights[:, 2].round(7))) > 190
    assert 0.02 < rows.action[400:800].std() < 0.12
    assert not any(weight.any() for weight in model.get_weights())
    assert not steps_of(make_env("Pendulum-v1"), policy, deterministic=True).action.any()
