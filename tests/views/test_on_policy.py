import numpy as np
import optree
import pytest

import trajectory_tools as tt
from trajectory_tools.schema.rows import LAST, MID


def rollout(rewards, discounts, ends, acts):
    rewards, zeros = np.float32(rewards), np.zeros(np.shape(rewards), np.float32)
    step = tt.TimeStep(np.where(acts, MID, LAST), zeros, zeros, zeros)
    outcome = tt.TimeStep(np.where(ends, LAST, MID), rewards, np.float32(discounts), zeros)
    return tt.Transition(step, tt.PolicyStep(zeros, (), ()), outcome)


def test_a_time_limit_bootstraps_and_a_termination_does_not():
    items = rollout([[1, 2, 3, 4]], [[1, 0, 1, 1]], [[0, 1, 1, 0]], [[1, 1, 1, 1]])
    values, next_values = np.float32([[1, 1, 1, 1]]), np.float32([[10, np.nan, 20, 30]])
    advantages, returns = tt.gae(items, values, next_values[..., None], gamma=0.5, lam=0.5)
    assert advantages.tolist() == [[5 + 0.25 * 1, 1, 12, 18]]
    assert (returns == advantages + 1).all()


@pytest.mark.parametrize("shape", [(3, 20), (2, 15, 3)])
def test_advantages_are_the_discounted_sums_of_an_agents_own_errors(shape):
    random = np.random.default_rng(0)
    rewards, values, next_values = random.normal(size=(3, *shape))
    acts, ends = random.random(shape) < 0.6, random.random(shape) < 0.25
    discounts = np.where(ends, random.integers(2, size=shape), 0.9)
    items = rollout(rewards, discounts, ends, acts)
    values[~acts] = np.nan
    advantages, returns = tt.gae(items, values, next_values, 0.9, 0.8, mask=acts)
    errors = rewards + 0.9 * discounts * next_values - values
    for copy, start, *agent in np.argwhere(acts):
        expected, weight = 0, 1
        for cell in [(copy, column, *agent) for column in range(start, shape[1])]:
            if acts[cell]:
                expected += weight * errors[cell]
                weight *= 0.9 * 0.8 * discounts[cell] * (not ends[cell])
        assert advantages[copy, start, *agent] == pytest.approx(expected, abs=1e-5)
    assert not advantages[~acts].any() and not returns[~acts].any()
    assert (tt.gae(items, values, next_values, 0.9, 0.8)[0] == advantages).all()


def test_values_of_another_shape_are_refused():
    items = rollout(*np.ones((4, 3, 3, 3)))
    assert tt.gae(items, np.ones((3, 3, 1)), np.ones((3, 3, 3, 1)))[0].shape == (3, 3, 3)
    with pytest.raises(ValueError, match=r"values of shape \(3, 3, 3\), found \(3, 3\)"):
        tt.gae(items, np.ones((3, 3)), np.ones((3, 3)))
    with pytest.raises(TypeError, match="one agent's"):
        tt.gae({"agent": items}, 0, 0)


NUMBERS = np.arange(14).reshape(2, 7)
MASK = ~np.isin(NUMBERS, [1, 3, 13])


def test_minibatches_hold_each_step_once_in_an_order_that_the_seed_decides():
    def numbers(seed):
        batches = list(tt.minibatches({"a": NUMBERS, "b": (-NUMBERS,)}, 4, mask=MASK, seed=seed))
        assert [mask.sum() for _, mask in batches] == [4, 4, 3]
        assert all((batch["a"] == -batch["b"][0]).all() for batch, _ in batches)
        return np.concatenate([batch["a"] for batch, _ in batches]).tolist()

    assert sorted(numbers(0)) == NUMBERS[MASK].tolist()
    assert numbers(0) == numbers(0) != numbers(1)


def test_sequences_are_an_agents_consecutive_steps_in_one_copy():
    ((batch, mask),) = tt.minibatches(NUMBERS, 9, mask=MASK, length=3)
    found = sorted(line[real].tolist() for line, real in zip(batch, mask))
    assert found == [[0, 2, 4], [5, 6], [7, 8, 9], [10, 11, 12]]


def test_a_stacked_step_is_kept_if_any_agent_acted():
    mask = np.stack([MASK, NUMBERS == 1], axis=2)
    ((batch, masks),) = tt.minibatches((NUMBERS, mask), 99, mask=mask)
    assert sorted(batch[0]) == [0, 1, 2, *range(4, 13)]
    assert (masks == batch[1]).all()
    with pytest.raises(ValueError, match="start with the mask's"):
        tt.minibatches(optree.tree_map(np.ravel, NUMBERS), 4, mask=mask)
