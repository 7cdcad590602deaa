"""Which episodes are played: seeds, evaluation and resuming."""

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.collecting import constant
from tests.twin import assert_same, whole
from trajectory_tools import collectors
from trajectory_tools.collectors import MultiAgentDriver, make_env
from trajectory_tools.schema.rows import FIRST


def cartpole(seed=None, policy=None, copies=4, **options):
    return MultiAgentDriver(make_env("CartPole-v1", copies), policy, seed=seed, **options)


def starts(driver, ticks=60):
    """The first observations of the episodes in a rollout."""
    step = driver.rollout(ticks)[0]["agent"].time_step
    found = {line.tobytes() for line in step.observation[step.step_type == FIRST]}
    assert found
    return found


def balance(observation):
    lean = observation[:, 2] + observation[:, 3]
    return np.stack([-lean, lean], axis=1)


def test_different_seeds_share_no_episode_and_no_seed_is_a_fresh_one():
    unseeded = cartpole()
    played = [starts(driver) for driver in (cartpole(1), cartpole(2), unseeded, cartpole())]
    assert len(set.union(*played)) == sum(map(len, played))
    assert starts(cartpole(unseeded.seed)) == played[2]


def test_a_run_that_is_resumed_by_hand_or_disturbed_plays_new_episodes():
    first = cartpole(0)
    played, resumed = starts(first), cartpole(0)
    resumed.steps = first.steps
    assert not played & starts(resumed)
    MultiAgentDriver(first.env, seed=0)  # It seeds the copies as they were at first.
    assert not played & starts(first)


def test_a_checkpoint_restores_steps_schedules_and_random_state(tmp_path):
    def driver():
        fading = collectors.Linear(1, 0, steps=200)
        return cartpole(policy=collectors.EpsilonGreedy(constant(1), fading))

    first = driver()
    played = starts(first)
    path = tf.train.Checkpoint(driver=first).save(str(tmp_path / "run"))
    with pytest.raises(ValueError, match="outside tf.function"):
        tf.function(tf.train.Checkpoint(driver=first).write)(str(tmp_path / "traced"))
    second, third = driver(), driver()
    third.run(50)
    for one in (second, third):
        tf.train.Checkpoint(driver=one).restore(path).assert_consumed()
        assert (one.steps, one.seed) == (240, first.seed)
    items, _ = second.rollout(60)
    assert_same(third.rollout(60)[0], items)
    step, chosen, _ = items["agent"]
    assert chosen.action.all()
    assert not played & {line.tobytes() for line in step.observation.reshape(-1, 4)}


def test_a_checkpoint_keeps_the_adapted_scale_of_parameter_noise(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    saved, fresh = collectors.ParameterNoise(model, scale=0.7), collectors.ParameterNoise(model)
    path = tf.train.Checkpoint(driver=cartpole(policy=saved)).save(str(tmp_path / "run"))
    tf.train.Checkpoint(driver=cartpole(policy=fresh)).restore(path)
    assert fresh.scale == 0.7
    later, driver = collectors.ParameterNoise(model), cartpole(jit_compile=False)
    tf.train.Checkpoint(driver=driver).restore(path)
    driver.set_policy("agent", later)
    driver.evaluate(8, deterministic=False)
    assert later.scale == 0.7


def test_another_environment_is_evaluated_with_the_training_statistics():
    def normalised():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))

    training, other = gymnasium.wrappers.NormalizeReward(normalised()), normalised()
    driver = MultiAgentDriver(training, seed=0)
    driver.run(50)
    driver.evaluate(1, env=other, policies=constant(0))
    assert (other.obs_rms.mean == training.env.obs_rms.mean).all()
    with pytest.raises(ValueError, match="another observation"):
        driver.evaluate(1, env="Acrobot-v1")


def test_evaluation_is_greedy_and_leaves_training_as_it_was():
    def train(between):
        buffers, seen = tt.AgentBuffers(), []
        policy = collectors.EpsilonGreedy(collectors.Critic(balance), 1.0)
        driver = cartpole(3, policy, buffers=buffers, observers=seen.append)
        driver.run(100)
        between(driver)
        driver.run(100)
        return whole(buffers["agent"], tt.Windows(1))[0], driver.steps, len(seen)

    results = []
    assert_same(train(lambda driver: results.append(driver.evaluate(5))), train(lambda _: None))
    assert results[0].episodes == 5
    assert results[0].lengths.min() > 150


def test_each_evaluation_has_new_episodes_unless_it_is_given_a_seed():
    seen = []

    def push(observation):
        seen.append(observation.tobytes())
        return np.zeros(len(observation), int)

    driver, firsts = cartpole(0, push, copies=1), []
    for call in (
        driver.collect_step,
        *[lambda s=s: driver.evaluate(1, seed=s) for s in (None, None, 0, 0)],
    ):
        seen.clear()
        call()
        firsts.append(seen[0])
    assert len(set(firsts)) == 4 and firsts[3] == firsts[4]


def test_evaluation_follows_set_policy_and_takes_other_policies_for_one_call():
    driver = MultiAgentDriver(
        gymnasium.make("CartPole-v1", max_episode_steps=60), constant(0), seed=0
    )
    assert driver.evaluate(2).lengths.max() < 15
    assert driver.evaluate(2, policies={"agent": balance}).lengths.min() == 60
    assert driver.evaluate(2).lengths.max() < 15
    driver.set_policy("agent", balance)
    assert driver.evaluate(2).lengths.min() == 60
    assert driver.evaluate(1, env=make_env("CartPole-v1")).lengths.min() > 60
    with pytest.raises(ValueError, match="own env"):
        driver.evaluate(env=driver.env)
