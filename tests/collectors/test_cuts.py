"""What TF-Agents' metrics and buffers, and plain functions, see of an episode that is cut."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import SyncVectorEnv
from tf_agents.metrics import batched_py_metric, py_metrics, tf_metrics, tf_py_metric
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import value_ops

from tests import toys
from tests.collecting import collect
from tests.twin import FIRST, LAST, MID
from trajectory_tools.collectors import MultiAgentDriver, make_env

LENGTH, COPIES = 5, 2
CAUSES = ["request", "iterator", "environment", "policy", "earlier observer", "new driver"]


def rewarded(observations):
    """The action for which a `Counter` gives a reward of 1."""
    return np.full(len(observations), 2)


def counter(**options):
    return toys.Counter(lambda *_: LENGTH, reuse=False, **options)


def uniform_buffer():
    buffers, _ = collect(counter, steps=1)
    return TFUniformReplayBuffer(buffers["agent"].data_spec, COPIES)


def cut_after_three_steps(cause, observers):
    """Each copy plays three steps, is cut, and then plays one whole episode."""
    failing = set()

    def fail_in(place):
        if place in failing:
            raise ZeroDivisionError

    def policy(observations):
        fail_in("policy")
        return rewarded(observations)

    env = make_env(lambda: counter(fail=lambda _: fail_in("environment")), COPIES)
    observers = [lambda _: fail_in("earlier observer"), *observers]
    driver = MultiAgentDriver(env, policy, observers=observers, seed=0)
    driver.run(steps=3 * COPIES)
    if cause == "request":
        env.request_reset()
    elif cause == "new driver":
        driver = MultiAgentDriver(env, policy, observers=observers, seed=0)
    elif cause != "iterator":
        failing.add(cause)
        with pytest.raises(ZeroDivisionError):
            driver.run(steps=COPIES)
        failing.clear()
    if cause == "iterator":
        assert len(list(driver.episodes(COPIES))) == COPIES
    else:
        assert driver.run(episodes=COPIES).episodes == COPIES


@pytest.mark.slow
@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("library", [py_metrics, tf_metrics])
def test_metrics_count_only_the_steps_of_a_cut_episode(library, cause):
    metrics = [
        library.AverageEpisodeLengthMetric(batch_size=COPIES),
        library.AverageReturnMetric(batch_size=COPIES),
        library.NumberOfEpisodes(),
        library.EnvironmentSteps(),
    ]
    cut_after_three_steps(cause, metrics)
    found = [float(metric.result()) for metric in metrics]
    assert found == [LENGTH, LENGTH, COPIES, (3 + LENGTH) * COPIES]


def test_length_metrics_are_cleared_inside_their_wrappers():
    length = py_metrics.AverageEpisodeLengthMetric
    metrics = [
        length(),
        tf_py_metric.TFPyMetric(length()),
        batched_py_metric.BatchedPyMetric(length),
    ]
    cut_after_three_steps("request", metrics)
    assert [float(metric.result()) for metric in metrics] == [LENGTH] * 3


@pytest.mark.parametrize("library", [py_metrics, tf_metrics])
def test_a_start_in_one_copy_leaves_the_count_of_another(library):
    metric = library.AverageEpisodeLengthMetric(batch_size=2)
    env = make_env(lambda: toys.Counter(lambda seed, _: 7 if seed else 2), 2)
    MultiAgentDriver(env, observers=metric, seed=0).run(steps=14)
    assert float(metric.result()) == np.mean([2, 2, 2, 7])


@pytest.mark.parametrize("cause", CAUSES)
def test_a_uniform_buffer_gets_a_closing_row_at_which_returns_stop(cause):
    buffer = uniform_buffer()
    cut_after_three_steps(cause, [buffer.add_batch])
    rows = tf.nest.map_structure(np.array, buffer.gather_all())
    assert rows.step_type.tolist() == [[FIRST, MID, MID, LAST, FIRST, *[MID] * 4, LAST]] * COPIES
    assert rows.next_step_type.tolist() == [[MID] * 3 + [LAST] + [MID] * 4 + [LAST, FIRST]] * COPIES
    closing_step = 2 if cause in ("earlier observer", "new driver") else 3
    assert rows.observation[:, :4, 2].tolist() == [[0, 1, 2, closing_step]] * COPIES
    discounts = rows.discount * (rows.next_step_type != LAST)  # As REINFORCE and PPO do.
    returns = value_ops.discounted_return(rows.reward, discounts, time_major=False)
    assert returns.numpy().tolist() == [[3, 2, 1, 0, 5, 4, 3, 2, 1, 0]] * COPIES


def test_an_observer_that_failed_gets_no_rows_from_beyond_the_gap():
    seen, failures = [], [ZeroDivisionError()]

    def observer(rows):
        if len(seen) == 2 and failures:
            raise failures.pop()
        seen.append((rows.step_type[0], rows.next_step_type[0], rows.observation[0, 2]))

    driver = MultiAgentDriver(counter, observers=observer, seed=0)
    with pytest.raises(ZeroDivisionError):
        driver.run(steps=4)
    driver.run(steps=1)
    assert seen == [(FIRST, MID, 0), (MID, MID, 1), (LAST, LAST, 1), (FIRST, MID, 0)]


def assert_episodes_are_apart(rows):
    """Within each lane of a buffer, an episode starts after every boundary row, and only then."""
    step_types, observations = rows.step_type.numpy(), rows.observation.numpy()
    boundaries = step_types[:, :-1] == LAST
    assert boundaries.any(axis=1).all()
    assert (boundaries == (step_types[:, 1:] == FIRST)).all()
    same_episode = (observations[:, 1:, :2] == observations[:, :-1, :2]).all(axis=2)
    assert same_episode[~boundaries].all()


def test_drivers_that_take_turns_on_one_buffer_close_each_others_episodes():
    buffer, env = uniform_buffer(), make_env(toys.Counter, COPIES)
    drivers = [MultiAgentDriver(env, None, buffer, seed=seed) for seed in (0, 10)]
    for steps, driver in enumerate(drivers * 4, start=1):
        driver.run(steps=steps * COPIES)
    assert_episodes_are_apart(buffer.gather_all())


def test_the_copies_of_a_vector_environment_that_a_run_leaves_out_are_cut():
    buffer, length = uniform_buffer(), py_metrics.AverageEpisodeLengthMetric()
    driver = MultiAgentDriver(SyncVectorEnv([counter] * COPIES), None, buffer, length, seed=0)
    driver.run(steps=3 * COPIES)
    driver.run(episodes=1)
    driver.run(episodes=COPIES)
    assert length.result() == LENGTH
    assert_episodes_are_apart(buffer.gather_all())
