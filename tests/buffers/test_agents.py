"""Stock TF-Agents agents act through the driver and train from our datasets."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from tf_agents import agents, networks
from tf_agents.agents.ddpg import actor_network, critic_network
from tf_agents.agents.ppo import ppo_clip_agent
from tf_agents.specs import BoundedTensorSpec
from tf_agents.train import learner

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow

SMALL = {"fc_layer_params": (16,)}


def adam():
    return tf.keras.optimizers.Adam(1e-3)


def dqn(step, action, **options):
    network = networks.q_network.QNetwork(step.observation, action, **SMALL)
    return agents.DqnAgent(step, action, network, adam(), gamma=0.9, **options)


def recurrent_dqn(step, action):
    network = networks.q_rnn_network.QRnnNetwork(step.observation, action, lstm_size=(8,))
    return agents.DqnAgent(step, action, network, adam())


def c51(step, action):
    network = networks.categorical_q_network.CategoricalQNetwork(step.observation, action, **SMALL)
    return agents.CategoricalDqnAgent(step, action, network, adam(), n_step_update=2)


def critic(step, action):
    return critic_network.CriticNetwork((step.observation, action), joint_fc_layer_params=(16,))


def stochastic(step, action):
    return networks.actor_distribution_network.ActorDistributionNetwork(
        step.observation, action, **SMALL
    )


def sac(step, action):
    return agents.SacAgent(
        step, action, critic(step, action), stochastic(step, action), adam(), adam(), adam()
    )


def td3(step, action, kind=agents.Td3Agent):
    actor = actor_network.ActorNetwork(step.observation, action, **SMALL)
    return kind(step, action, actor, critic(step, action), adam(), adam())


def ddpg(step, action):
    return td3(step, action, agents.DdpgAgent)


def cloning(step, action, **options):
    network = networks.q_network.QNetwork(step.observation, action, **SMALL)
    return agents.BehavioralCloningAgent(step, action, network, adam(), **options)


def ppo(step, action):
    value = networks.value_network.ValueNetwork(step.observation, **SMALL)
    return ppo_clip_agent.PPOClipAgent(
        step, action, adam(), stochastic(step, action), value, num_epochs=1
    )


def reinforce(step, action):
    return agents.ReinforceAgent(step, action, stochastic(step, action), adam())


def start(name, make):
    env = collectors.make_env(name, 3, env_kwargs={"max_episode_steps": 15})
    agent, buffers = make(env.time_step_spec(), env.action_spec()), tt.AgentBuffers()
    agent.initialize()
    return (
        agent,
        buffers["agent"],
        collectors.MultiAgentDriver(env, agent.collect_policy, buffers, jit_compile=True, seed=0),
    )


def assert_trains(agent, items, weights=None):
    before = [variable.numpy() for variable in agent.policy.trainable_variables]
    assert np.isfinite(agent.train(items, weights).loss)
    after = [variable.numpy() for variable in agent.policy.trainable_variables]
    assert all(np.isfinite(values).all() for values in after)
    assert any((old != new).any() for old, new in zip(before, after))


@pytest.mark.parametrize(
    ("name", "make", "views"),
    [
        ("CartPole-v1", dqn, [2, tt.Transitions(3, 0.9)]),
        ("CartPole-v1", c51, [3]),
        ("CartPole-v1", recurrent_dqn, [6]),
        ("Pendulum-v1", sac, [2, tt.Transitions(3, 1.0)]),
        ("Pendulum-v1", td3, [2, tt.Transitions(3, 1.0)]),
        ("Pendulum-v1", ddpg, [2, tt.Transitions()]),
        ("CartPole-v1", cloning, [None]),
        ("CartPole-v1", lambda *specs: cloning(*specs, num_outer_dims=2), [tt.Windows(3)]),
    ],
)
def test_off_policy_agents(name, make, views):
    agent, buffer, driver = start(name, make)
    driver.run(120)
    for view in views:
        ours = not isinstance(view, int | None)
        dataset = datasets.sample(buffer, view, 16) if ours else buffer.as_dataset(16, view)
        assert_trains(agent, next(iter(dataset))[0])


@pytest.mark.parametrize(
    ("name", "make"), [("CartPole-v1", ppo), ("Pendulum-v1", ppo), ("CartPole-v1", reinforce)]
)
def test_the_on_policy_cycle(name, make):
    agent, buffer, driver = start(name, make)
    passes = [datasets.single_pass(buffer, view, 8) for view in (tt.Episodes(), tt.Rollouts(17))]
    for dataset in passes:
        driver.run(episodes=7)
        assert_trains(agent, buffer.gather_all())
        assert_trains(agent, next(iter(dataset))[0])
        buffer.clear()


def test_ppo_takes_the_dummy_trajectory():
    env = collectors.make_env("CartPole-v1")
    agent = ppo(env.time_step_spec(), env.action_spec())
    rows = tt.testing.dummy_trajectory(3, 6, 4, num_actions=2, policy_info=True)
    assert_trains(agent, tf.nest.map_structure(tf.constant, rows))


def test_the_stock_learner(tmp_path):
    counter = tf.Variable(0, dtype=tf.int64)
    agent, buffer, driver = start(
        "CartPole-v1", lambda *specs: dqn(*specs, train_step_counter=counter)
    )
    stock = learner.Learner(
        str(tmp_path), counter, agent, lambda: buffer.as_dataset(16, 2, 3).prefetch(3)
    )
    driver.run(60)
    assert np.isfinite(stock.run(iterations=5).loss)
    assert counter.numpy() == 5


def test_pong_stacks_with_three_steps_and_priorities_feed_dqn():
    def pong():
        import ale_py  # noqa: F401

        env = gymnasium.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=50)
        return gymnasium.wrappers.TransformObservation(
            env, lambda x: x[26:194:2, :160:2], gymnasium.spaces.Box(0, 255, (84, 80), np.uint8)
        )

    env, buffers = collectors.make_env(pong, 2), tt.AgentBuffers(200, priorities=tt.Prioritized())
    collectors.MultiAgentDriver(env, None, buffers, seed=0).run(300)
    frame = env.observation_spec()
    stacked = BoundedTensorSpec((*frame.shape, 4), frame.dtype, frame.minimum, frame.maximum)
    step = env.time_step_spec()._replace(observation=stacked)
    network = networks.q_network.QNetwork(
        step.observation,
        env.action_spec(),
        preprocessing_layers=tf.keras.layers.Rescaling(1 / 255),
        conv_layer_params=[(4, 8, 4)],
    )
    agent = agents.DqnAgent(step, env.action_spec(), network, adam(), gamma=0.99)
    view = tt.Transitions(3, 0.99, history=4, join_channels=True)
    batches = iter(datasets.sample(buffers, view, 16))

    @tf.function
    def train():
        items, info = next(batches)
        loss = agent.train(items, info.weights)
        buffers["agent"].update_priorities(info.ids, abs(loss.extra.td_error))
        return loss.loss, info.weights

    losses, weights = zip(*(train() for _ in range(10)))
    assert np.isfinite(losses).all()
    assert weights[0].numpy().min() == 1 > weights[-1].numpy().min()
