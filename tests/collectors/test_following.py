"""A policy is followed as it changes, and what cannot be honoured is refused."""

import argparse
import dataclasses

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tf_agents.networks import q_network
from tf_agents.policies import (
    boltzmann_policy,
    epsilon_greedy_policy,
    greedy_policy,
    policy_saver,
    py_epsilon_greedy_policy,
    py_tf_eager_policy,
    q_policy,
    random_py_policy,
)
from tf_agents.specs import tensor_spec

from tests import toys
from tests.collecting import constant
from tests.versions import tf_keras
from trajectory_tools import collectors
from trajectory_tools.collectors import Actor, MultiAgentDriver, make_env

LINE = spaces.Box(-99, 99, (1,), np.float32)


def driver_of(policy, space=LINE, copies=2, seed=0, **options):
    seen = spaces.Box(-1, 1, (2,), np.float32)
    env = make_env(lambda: gymnasium.wrappers.TimeLimit(toys.Spaces(seen, space), 5), copies)
    return MultiAgentDriver(env, policy, seed=seed, jit_compile=False, **options)


def actions(driver, ticks=2):
    return driver.rollout(ticks)[0]["agent"].action_step.action


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_normalization_layer_that_is_adapted_again_is_followed(library):
    layer = library.layers.Normalization()
    model = library.Sequential([library.Input((2,)), layer, library.layers.Dense(1)])
    driver = driver_of(model)
    for centre in (0, 10, -5):
        layer.adapt(np.float32([[-1, -1], [1, 1]]) + centre)
        step, chosen, _ = driver.rollout(2)[0]["agent"]
        np.testing.assert_allclose(chosen.action[0], model(step.observation[0]), atol=1e-5)


class Shifted(keras.Model):
    """Counts its traces, as the state that tracing changes must not cause another."""

    def __init__(self):
        super().__init__()
        self.shift, self.calls, self.trainings = 1, 0, 0

    def build(self, shape):
        pass

    def call(self, observation):
        self.calls += 1
        return observation[:, :1] * 0 + self.shift


def test_python_values_are_followed_wherever_they_are_held():
    model, listed, table, number = Shifted(), [1.0], np.ones(1, np.float32), 1.0

    def function(observation):
        return model(observation) + listed[0] + table + number

    driver = driver_of(Actor(function, compile=True))
    assert (actions(driver) == 4).all()
    model.shift = 2
    assert (actions(driver) == 5).all()
    listed[0] = 2.0
    assert (actions(driver) == 6).all()
    table[0] = 2
    assert (actions(driver) == 7).all()
    number = 2.0
    assert (actions(driver) == 8).all()
    model.trainings += 1  # The call never reads it.
    driver.evaluate(1)
    calls = model.calls
    actions(driver)
    driver.evaluate(1)
    assert model.calls == calls


@dataclasses.dataclass(slots=True)
class Settings:
    near: float = 0.0
    far: float = 0.0


class Defaults:
    value = 0.0


def test_settings_are_followed_in_namespaces_slots_classes_and_growing_containers():
    arguments, settings, defaults = argparse.Namespace(value=0.0), Settings(), Defaults()
    history, options = [0.0], {}

    def helper():
        return settings.far + arguments.value + defaults.value + history[-1] + options.get("a", 0)

    driver = driver_of(Actor(lambda x: x[:, :1] * 0 + settings.near + helper(), compile=True))
    changes = [
        lambda: None,
        lambda: setattr(settings, "far", 1.0),
        lambda: setattr(arguments, "value", 1.0),
        lambda: setattr(defaults, "value", 1.0),
        lambda: history.append(1.0),
        lambda: options.update(a=1.0),
    ]
    for total, change in enumerate(changes):
        change()
        assert (actions(driver) == total).all()


def test_changes_inside_large_tables_are_followed():
    table, listed, by_key = np.zeros(1 << 20), [-1.0] * 300, {key: [0.0] for key in range(300)}
    objects = [[argparse.Namespace(value=1.0)] for _ in range(300)]

    def policy(x):
        return x[:, :1] * 0 + float(table[-1]) - listed[7] + by_key[9][0] - objects[5][0].value

    driver = driver_of(Actor(policy, compile=True))
    changes = [
        lambda: None,
        lambda: table.put(-1, 1.0),
        lambda: listed.__setitem__(7, -2.0),
        lambda: by_key[9].__setitem__(0, 1.0),
        lambda: setattr(objects[5][0], "value", 0.0),
    ]
    for total, change in enumerate(changes):
        change()
        assert (actions(driver) == total).all()


def test_a_global_with_the_name_of_an_attribute_causes_no_trace(monkeypatch):
    model = Shifted()
    monkeypatch.setitem(globals(), "shift", 0)
    driver = driver_of(model)
    actions(driver)
    calls = model.calls
    monkeypatch.setitem(globals(), "shift", 1)
    actions(driver)
    assert model.calls == calls


class Fading(tf.Module):
    ticks = 0

    def __call__(self, observation):
        self.ticks += 1
        return observation[:, :1] / self.ticks


def test_python_that_a_trace_would_run_only_once_is_refused():
    with pytest.raises(ValueError, match="changes policy/ticks.*compile=False"):
        actions(driver_of(Fading()))
    with pytest.raises(ValueError, match="random numbers in Python"):
        actions(driver_of(Actor(lambda x: x[:, :1] + np.random.normal(), compile=True)))


def q_values(env):
    specs = env.time_step_spec(), env.action_spec()
    network = q_network.QNetwork(specs[0].observation, specs[1], fc_layer_params=())
    policy = q_policy.QPolicy(*specs, network)
    network.layers[-1].set_weights([np.zeros((2, 3)), np.float32([0, 0, 1])])
    return policy


@pytest.mark.parametrize(
    "explorer", [epsilon_greedy_policy.EpsilonGreedyPolicy, boltzmann_policy.BoltzmannPolicy]
)
def test_a_stock_schedule_on_a_python_counter_is_read_at_each_tick(explorer):
    driver, counter = driver_of(None, spaces.Discrete(3), 30), [0]
    schedule = tf_keras.optimizers.schedules.PolynomialDecay(1.0, 10, 1e-6)
    driver.set_policy("agent", explorer(q_values(driver.env), lambda: schedule(counter[0])))
    assert set(actions(driver).ravel()) == {0, 1, 2}
    counter[0] = 10
    assert set(actions(driver).ravel()) == {2}


@pytest.mark.slow
def test_deterministic_is_honoured_or_refused_by_stock_policies(tmp_path):
    env = driver_of(None, spaces.Discrete(3)).env
    inner = q_values(env)
    greedy, specs = greedy_policy.GreedyPolicy(inner), (env.time_step_spec(), env.action_spec())
    python = py_epsilon_greedy_policy.EpsilonGreedyPolicy(
        py_tf_eager_policy.PyTFEagerPolicy(inner),
        0.9,
        random_py_policy.RandomPyPolicy(*map(tensor_spec.to_nest_array_spec, specs)),
    )

    def saved(policy, name):
        policy_saver.PolicySaver(policy).save(str(tmp_path / name))
        return tf.saved_model.load(str(tmp_path / name))

    for policy in (python, saved(greedy, "greedy")):
        assert (actions(driver_of(policy, spaces.Discrete(3), deterministic=True), 10) == 2).all()
    exploring = saved(epsilon_greedy_policy.EpsilonGreedyPolicy(inner, 0.01), "exploring")
    with pytest.raises(ValueError, match="agent 'agent': deterministic=True cannot"):
        actions(driver_of(exploring, spaces.Discrete(3), deterministic=True))


GENERATOR = np.random.default_rng(0)


def in_numpy(x):
    return tf.reshape(tf.numpy_function(lambda: GENERATOR.normal(size=2), [], tf.float64), [2, 1])


def test_a_model_that_is_built_by_its_first_call_can_be_deterministic():
    model = keras.Sequential([keras.layers.Dense(1)])
    assert driver_of(lambda x: model(x).numpy()).evaluate(1).episodes == 1


def in_a_branch(x):
    return tf.cond(x[0, 0] > 5, lambda: tf.random.normal([2, 1]), lambda: x[:, :1])


@pytest.mark.parametrize(
    "policy",
    [
        lambda x: np.random.normal(size=(len(x), 1)),
        lambda x: GENERATOR.normal(size=(len(x), 1)),
        Actor(lambda x: tf.random.normal([2, 1]), compile=True),
        lambda x: tf.random.normal([len(x), 1]).numpy(),
        lambda x: [LINE.sample().tolist() for _ in x],
        Actor(in_numpy, compile=True),
        Actor(in_a_branch, compile=True),
    ],
)
def test_a_function_that_draws_its_own_numbers_cannot_be_deterministic(policy):
    driver = driver_of(policy)
    driver.run(4)
    with pytest.raises(ValueError, match="deterministic=True cannot"):
        driver.run(4, deterministic=True)
    assert driver.evaluate(1, deterministic=False).episodes == 1


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_stateful_rnn_is_refused(library):
    rnn = library.layers.GRU(1, stateful=True)
    model = library.Sequential([library.Input((1, 2), 2), library.Sequential([rnn])])
    for policy in (model, lambda observation: model(observation[:, None])):
        with pytest.raises(ValueError, match="stateful.*initial_state"):
            driver_of(policy)


def test_policies_are_changed_only_by_set_policy():
    exploring = collectors.EpsilonGreedy(constant(1), 0)
    driver = driver_of(exploring)
    with pytest.raises(AttributeError, match="set_policy"):
        driver.policies = None
    with pytest.raises(TypeError):
        driver.policies["agent"] = None
    with pytest.raises(AttributeError, match="set_policy"):
        exploring.policy = None
    assert driver.policies == {"agent": exploring}


def summing(observation, state):
    """Its action and its next state are the number of actions before it, plus one."""
    return state[:, :1] + 1, state + 1


def functional(inputs):
    observation, state = keras.Input((2,)), keras.Input((3,))
    return keras.Model(inputs(observation, state), summing(observation, state))


class TakesAPair(keras.Model):
    def call(self, inputs, training=False):
        return summing(*inputs)


class TakesTwo(keras.Model):
    def call(self, observation, state):
        return dict(zip(["action", "state"], summing(observation, state)))


RECURRENT = {
    "function": lambda: summing,
    "list": lambda: functional(lambda observation, state: [observation, state]),
    "dict": lambda: functional(lambda observation, state: {"x": observation, "state": state}),
    "pair": TakesAPair,
    "two": TakesTwo,
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_state_is_carried_for_each_copy_and_starts_again_with_each_episode(kind):
    class Episodic(toys.Counter):
        observation_space, action_space = spaces.Box(0, 1000, (2,), np.float32), LINE

        def observe(self):
            return self.seen[1:]

        def step(self, action):
            observation, _, *rest = super().step(np.float32([0]))
            return observation, 0.0, *rest

    actor = Actor(RECURRENT[kind](), initial_state=np.zeros(3), record=True)
    driver = MultiAgentDriver(make_env(Episodic, 3), actor, seed=0, jit_compile=False)
    step, chosen, _ = driver.rollout(12)[0]["agent"]
    before = step.observation[..., 1:]
    assert before.max() == 3
    assert (chosen.action == before + 1).all()
    assert (chosen.info["state"] == before).all()


@pytest.mark.slow
def test_an_lstm_acts_as_it_does_over_the_stored_sequence():
    lstm = keras.layers.LSTM(4, return_sequences=True, return_state=True)
    logits, value = keras.layers.Dense(2), keras.layers.Dense(1)
    observation, memory = keras.Input((4,)), [keras.Input((4,)), keras.Input((4,))]
    features, *after = lstm(observation[:, None], initial_state=memory)
    model = keras.Model(
        [observation, *memory], [logits(features[:, 0]), value(features[:, 0]), *after]
    )
    actor = Actor(model, initial_state=[np.zeros(4), np.zeros(4)], record=True)
    for episode in MultiAgentDriver(make_env("CartPole-v1", 2), actor, seed=0).episodes(4):
        rows = episode.rows["agent"]
        features, _, _ = lstm(rows.observation[None, :-1])
        expected = tf.gather(tf.nn.log_softmax(logits(features[0])), rows.action[:-1], batch_dims=1)
        np.testing.assert_allclose(rows.policy_info["log_prob"][:-1], expected, atol=1e-5)
        np.testing.assert_allclose(
            rows.policy_info["value"][:-1], value(features[0])[:, 0], atol=1e-5
        )
        np.testing.assert_allclose(rows.policy_info["state"][0][1:-1], features[0, :-1], atol=1e-5)


def test_an_output_that_could_also_be_the_state_is_a_doubt():
    def same_shapes(observation, state):
        return state + 2, state + 1

    with pytest.raises(ValueError, match="which of the outputs"):
        actions(driver_of(Actor(same_shapes, initial_state=np.zeros(1))))
    told = Actor(same_shapes, outputs=("state", "actions"), initial_state=np.zeros(1))
    assert actions(driver_of(told))[0, 0] == 1


def test_a_learnt_initial_state_is_followed_and_an_integer_one_is_not_rounded():
    initial = tf.Variable([0.0, 0.0])
    driver = driver_of(Actor(summing, initial_state=initial))
    assert actions(driver, 5)[0, 0] == 1
    initial.assign([7, 7])
    assert actions(driver, 5)[0, 0] == 8
    with pytest.raises(ValueError, match="initial_state is int64"):
        actions(driver_of(Actor(lambda x, state: (x[:, :1], state + 0.5), initial_state=[0, 0])))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_recurrent_model_gets_each_field_at_the_input_of_its_name(library):
    def rollout(*names):
        position, goal, state = (
            library.Input((size,), name=name) for size, name in zip([1, 1, 2], names)
        )
        _, after = library.layers.GRU(2, return_state=True)(goal[:, None], initial_state=state)
        actor = Actor(
            library.Model([position, goal, state], [position * 1, after]), initial_state=np.zeros(2)
        )
        env = toys.Spaces(spaces.Dict(position=LINE, goal=spaces.Box(0, 1, (1,))), LINE)
        return MultiAgentDriver(env, actor, seed=0, jit_compile=False).rollout(3)[0]["agent"]

    step, chosen, _ = rollout("position", "goal", "memory")
    assert (chosen.action == step.observation["position"]).all()
    with pytest.raises(ValueError, match="Name each input"):
        rollout("first", "second", "memory")
