"""An actor or critic acts on what its model is known to return, and asks where there is doubt."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from gymnasium import spaces

from tests import toys
from tests.collecting import constant, head
from tests.versions import needs_keras_3, ops, tf_keras
from trajectory_tools import collectors
from trajectory_tools.collectors import Actor, Critic, MultiAgentDriver, make_env

SEEN = spaces.Box(-1, 1, (2,), np.float32)
THREE, LINE = spaces.Discrete(3), spaces.Box(-9, 9, (1,), np.float32)
CHANCES = np.array([0.8, 0.15, 0.05])
LOGITS = np.log(CHANCES) + 3


def acted(space, policy, **options):
    """2,000 of the policy's actions, with their info."""
    env = make_env(lambda: toys.Spaces(SEEN, space), 40)
    driver = MultiAgentDriver(env, policy, seed=0, jit_compile=False, **options)
    step = driver.rollout(50)[0]["agent"].action_step
    return tf.nest.map_structure(lambda leaf: leaf.reshape(2000, *leaf.shape[2:]), step)


def model(outputs, library=keras):
    inputs = library.Input((2,))
    return library.Model(inputs, outputs(inputs))


def assert_frequencies(actions, expected):
    found = np.bincount(actions, minlength=len(expected)) / len(actions)
    np.testing.assert_allclose(found, expected, atol=0.035)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.scores = keras.layers.Dense(
            3, None, True, "zeros", keras.initializers.Constant(LOGITS)
        )

    def call(self, observation):
        return keras.activations.softmax(self.scores(observation))


def half_softmax(inputs):
    chances = head(inputs, LOGITS, "softmax", dtype="mixed_float16")
    return keras.layers.Activation("linear", dtype="float32")(chances)


DISCRETE = {
    "float16 softmax": lambda: Actor(model(half_softmax)),
    "bfloat16 logits": lambda: Actor(model(lambda x: head(x, LOGITS, dtype="mixed_bfloat16"))),
    "tf-keras": lambda: Actor(model(lambda x: head(x, LOGITS, "softmax", tf_keras), tf_keras)),
    "subclassed": lambda: Actor(Subclassed()),
    "not compiled": lambda: Actor(model(half_softmax), compile=False),
    "value first": lambda: Actor(model(lambda x: [head(x, [7]), head(x, LOGITS)])),
    "dict": lambda: Actor(lambda x: {"probs": constant(*CHANCES)(x), "value": constant(7)(x)}),
    "told": lambda: Actor(constant(*LOGITS), outputs="logits"),
    "told by key": lambda: Actor(
        lambda x: {"a": constant(1)(x), "b": constant(*CHANCES)(x)}, outputs={"b": "probabilities"}
    ),
    "distribution": lambda: Actor(lambda x: tfp.distributions.Categorical(constant(*LOGITS)(x))),
}


@pytest.mark.parametrize("kind", DISCRETE)
def test_a_discrete_action_is_drawn_as_the_model_says(kind):
    assert_frequencies(acted(THREE, DISCRETE[kind]()).action, CHANCES)


def test_logits_that_happen_to_sum_to_one_stay_logits():
    actions = acted(THREE, Actor(model(lambda x: head(x, [1, 0, 0])))).action
    assert_frequencies(actions, np.exp([1, 0, 0]) / (np.e + 2))


CONTINUOUS = {
    "softplus": lambda: Actor(
        model(lambda x: [head(x, [2]), head(x, [np.log(np.expm1(0.5))], "softplus")])
    ),
    "names": lambda: Actor(
        model(lambda x: [head(x, [np.log(0.5)], name="log_std"), head(x, [2], name="mean")])
    ),
    "told": lambda: Actor(
        lambda x: (constant(2)(x), np.log([0.5]), constant(-30)(x)),
        outputs=("mean", "log_std", "value"),
    ),
}


@pytest.mark.parametrize("kind", CONTINUOUS)
def test_a_continuous_action_is_drawn_as_the_model_says(kind):
    actions = acted(LINE, CONTINUOUS[kind]()).action
    assert (actions.mean(), actions.std()) == pytest.approx((2, 0.5), abs=0.04)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x: head(x, [0, np.log(3), *LOGITS]),
        lambda x: [head(x, [0, np.log(3)], "softmax"), head(x, LOGITS, "softmax"), head(x, [1])],
    ],
)
def test_each_integer_of_a_multi_discrete_action_has_its_own_distribution(outputs):
    step = acted(spaces.MultiDiscrete([2, 3]), Actor(model(outputs), record=True))
    assert_frequencies(step.action[:, 0], [0.25, 0.75])
    assert_frequencies(step.action[:, 1], CHANCES)
    expected = np.log(np.array([0.25, 0.75])[step.action[:, 0]] * CHANCES[step.action[:, 1]])
    np.testing.assert_allclose(step.info["log_prob"], expected, atol=1e-5)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_multi_binary_actions_are_drawn_one_by_one(activation):
    actor = Actor(model(lambda x: head(x, np.log([9, 1 / 4]), activation)))
    assert acted(spaces.MultiBinary(2), actor).action.mean(0) == pytest.approx([0.9, 0.2], abs=0.03)
    assert (acted(spaces.MultiBinary(2), actor, deterministic=True).action == [1, 0]).all()


def test_a_dict_action_takes_an_output_for_each_part():
    actor = Actor(model(lambda x: {"move": head(x, [4]), "say": head(x, LOGITS, "softmax")}))
    action = acted(spaces.Dict(move=LINE, say=THREE), actor).action
    assert (action["move"] == 4).all()
    assert_frequencies(action["say"], CHANCES)


def test_a_part_of_a_dict_action_may_be_gaussian():
    def outputs(x):
        return {"move": {"mean": head(x, [4]), "log_std": head(x, [0])}, "say": head(x, LOGITS)}

    action = acted(spaces.Dict(move=LINE, say=THREE), Actor(model(outputs))).action
    assert (action["move"].mean(), action["move"].std()) == pytest.approx((4, 1), abs=0.07)


def test_a_squashed_distribution_has_a_deterministic_action():
    squashed = Actor(lambda x: tfp.bijectors.Tanh()(tfp.distributions.Normal(constant(1)(x), 1)))
    assert acted(LINE, squashed, deterministic=True).action == pytest.approx(np.tanh(1))


def test_independent_categoricals_obey_the_mask_and_legal_actions_of_no_chance_are_equal():
    def independent(observation):
        logits = constant(0, 0, 0, 0, 0)(observation)[:, None]
        return tfp.distributions.Independent(tfp.distributions.Categorical(logits), 1)

    for actor in (Actor(independent), Actor(constant(1, 0, 0, 0, 0), outputs="probabilities")):
        step, chosen, _ = MultiAgentDriver(toys.Masked, actor, seed=0).rollout(300)[0]["agent"]
        legal, action = step.observation["action_mask"][0], chosen.action[0]
        is_first_legal = (action == legal.argmax(axis=1))[legal[:, 0] == 0]
        assert is_first_legal.mean() == pytest.approx(0.5, abs=0.12)


def normalised_by_hand(inputs):
    weights = ops.maximum(head(inputs, CHANCES), 1e-6)
    return weights / ops.sum(weights, axis=1, keepdims=True)


def mixture_of_softmaxes(inputs):
    experts = ops.stack([head(inputs, LOGITS, "softmax") for _ in "ab"], axis=1)
    return keras.layers.Dot(axes=1)([head(inputs, [0, 0], "softmax"), experts])


def named(first, second, size=1, last=None):
    return lambda x: [head(x, [1] * size, name=first), head(x, [1] * size, last, name=second)]


@pytest.mark.parametrize(
    ("space", "policy", "message"),
    [
        (LINE, lambda: Actor(model(lambda x: [head(x, [0.5]), head(x, [-30])])), "outputs="),
        (THREE, lambda: Actor(constant(*CHANCES)), "logits or probabilities"),
        (THREE, lambda: Actor(model(lambda x: head(x, CHANCES, "relu"))), "logits or prob"),
        (THREE, lambda: Actor(model(normalised_by_hand)), "logits or probabilities"),
        (THREE, lambda: Actor(model(mixture_of_softmaxes)), "logits or probabilities"),
        (THREE, lambda: Actor(lambda x: (np.zeros(len(x), int), constant(*LOGITS)(x))), "outputs="),
        (THREE, lambda: Actor(constant(1, 2), sample=False), "one action or 3 scores"),
        (LINE, lambda: Actor(model(named("mean", "variance", last="exponential"))), "outputs="),
        (THREE, lambda: Critic(model(named("gain", "uncertainty", size=3))), "which of"),
        (THREE, lambda: Critic(lambda x: dict.fromkeys(["mean", "std"], x)), "which of"),
        (THREE, lambda: collectors.Boltzmann(constant(*CHANCES)), "cannot tell"),
        (THREE, lambda: Actor(constant(*LOGITS), outputs="probabilities"), "sum to 1"),
        (THREE, lambda: Actor(lambda x: {"odd": constant(1, 2, 3)(x)}), "'odd' has no meaning"),
        (THREE, lambda: Actor(model(lambda x: head(x, LOGITS, "softmax", name="logits"))), "named"),
        (THREE, lambda: Actor(constant(1), outputs=("logits", "value")), "one meaning for each"),
        (THREE, lambda: Actor(constant(1), outputs="logit"), "takes the meanings"),
        (THREE, lambda: Actor(constant(1, 2), outputs="logits"), r"shaped \[B, 3\]"),
        (spaces.MultiBinary(2), lambda: Actor(constant(0.3, 0.9)), "whole number"),
        (LINE, lambda: Actor(constant(1), outputs="logits"), "action is continuous"),
        (LINE, lambda: Actor(lambda x: (x[:, :1], -1.0), outputs=("mean", "std")), "log_std"),
        (THREE, lambda: Critic(model(lambda x: [head(x, LOGITS), head(x, [1])])), "which of"),
        (THREE, lambda: Critic(constant(*[0.5] * 6), value_range=(0, 1)), "logits or prob"),
        (THREE, lambda: Critic(lambda x: np.zeros((len(x), 3, 3))), "value_range or quantiles"),
    ],
)
def test_doubt_and_nonsense_are_refused(space, policy, message):
    with pytest.raises(ValueError, match=message):
        acted(space, policy())


def test_a_critics_half_precision_softmax_is_not_taken_for_logits():
    # Over [-1, 0, 1] the first has the higher mean. A second softmax would favour the other.
    logits = np.log([[0.01, 0.69, 0.30], [0.36, 0.01, 0.63]])

    def atoms(inputs):
        grid = keras.layers.Reshape((2, 3))(head(inputs, logits.ravel()))
        return keras.layers.Softmax(dtype="mixed_float16")(grid)

    step = acted(spaces.Discrete(2), Critic(model(atoms), value_range=(-1, 1), record=True))
    assert not step.action.any()
    assert step.info["value"] == pytest.approx(0.29, abs=0.005)


def test_the_record_holds_the_raw_action_with_its_log_prob():
    outputs = ("mean", "log_std", "value")
    actor = Actor(model(lambda x: [head(x, [v]) for v in (9, 0, -3)]), outputs=outputs, record=True)
    action, _, info = acted(LINE, actor)
    assert sorted(info) == ["log_prob", "raw_action", "value"]
    assert 0.45 < (info["raw_action"] > 9).mean() < 0.55
    assert (action == np.minimum(info["raw_action"], 9)).all()
    expected = tfp.distributions.Normal(9.0, 1.0).log_prob(info["raw_action"][:, 0])
    np.testing.assert_allclose(info["log_prob"], expected, atol=1e-5)
    assert (info["value"] == -3).all()


def test_a_distribution_records_the_log_prob_of_its_own_draw():
    actor = Actor(lambda x: tfp.distributions.Laplace(x[:, :1] * 0, 2.0), compile=True, record=True)
    info = acted(LINE, actor).info
    expected = -abs(info["raw_action"][:, 0]) / 2 - np.log(4)
    np.testing.assert_allclose(info["log_prob"], expected, atol=1e-5)
    with pytest.raises(ValueError, match="log_prob of another"):
        acted(LINE, collectors.EpsilonGreedy(actor))


@pytest.mark.parametrize(
    ("explore", "chances"),
    [
        (lambda actor: collectors.EpsilonGreedy(actor, 0.3), 0.7 * CHANCES + 0.1),
        (lambda actor: collectors.Boltzmann(actor, 2), CHANCES**0.5 / sum(CHANCES**0.5)),
    ],
)
def test_under_exploration_the_log_prob_is_that_of_the_action_taken(explore, chances):
    step = acted(THREE, explore(Actor(constant(*LOGITS), outputs="logits", record=True)))
    assert_frequencies(step.action, chances)
    np.testing.assert_allclose(step.info["log_prob"], np.log(chances[step.action]), atol=1e-5)


def test_the_log_prob_is_over_the_legal_actions():
    actor = Actor(constant(0, 0, 0, 0, 0), outputs="logits", record=True)
    items, _ = MultiAgentDriver(make_env(toys.Masked, 3), actor, seed=0).rollout(20)
    assert items["agent"].action_step.info["log_prob"] == pytest.approx(np.log(0.5))


@needs_keras_3
def test_a_keras_model_on_another_backend_is_a_plain_function(monkeypatch):
    softmax, given = model(lambda x: keras.ops.softmax(head(x, LOGITS))), set()

    def call(self, observation):
        given.add(type(observation))
        return constant(*CHANCES)(observation)

    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    monkeypatch.setattr(type(softmax), "__call__", call)
    assert_frequencies(acted(THREE, Actor(softmax)).action, CHANCES)
    assert given == {np.ndarray}
