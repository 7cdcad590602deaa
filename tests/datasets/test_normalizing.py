import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

import trajectory_tools as tt
from tests.twin import assert_same, episode, stack, take, whole
from trajectory_tools import collectors, datasets

ALL = ["observation", "action", "reward"]
MODES = ["mean_std", "quantiles", "min_max"]


def filled(start=10):
    buffer = tt.ReplayBuffer(seed=0)
    for rows in (episode(start, [1, 2], True), episode(20, [3, 4, 5], False)):
        rows = stack(rows)
        buffer.add_episode(rows._replace(observation=np.float32(rows.observation)))
    return buffer


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def standard(values, found, part="observation"):
    return (values - getattr(found.mean, part)) / getattr(found.std, part)


@pytest.mark.parametrize(("mode", "width"), zip(MODES, [2**0.5, 4.96, 5]))
def test_rewards_and_their_sums_are_scaled_and_never_shifted(mode, width):
    normalize = datasets.normalizer(datasets.statistics(filled()), ["reward"], mode=mode)
    items, info = normalize(*whole(filled(), tt.Transitions(3, 1.0, returns=1.0)))
    assert_close(items.next_time_step.reward, np.array([3, 2, 12, 9, 5]) / width)
    assert_close(info.returns, items.next_time_step.reward)
    assert not normalize(whole(filled(), tt.Episodes(8))[0]).reward[:, 3:].numpy().any()


@pytest.mark.parametrize("start", [0, 10])
@pytest.mark.parametrize("pad", ["repeat", "zeros"])
def test_windows_keep_their_kind_of_padding_even_if_a_real_observation_is_zero(pad, start):
    found = datasets.statistics(filled(start))
    normalize = datasets.normalizer(found, ALL)
    raw, info = whole(filled(start), tt.Windows(3, pad))
    for items in (normalize(raw), normalize(raw, info)[0]):
        for part in ("observation", "action"):
            expected = standard(getattr(raw, part), found, part)
            assert_close(getattr(items, part), expected * (info.mask | (pad == "repeat")))


@pytest.mark.slow
@pytest.mark.parametrize(("pad", "start"), [("repeat", 0), ("repeat", 10), ("zeros", 10)])
def test_histories_are_padded_as_windows_are(pad, start):
    buffer = filled(start)
    found = datasets.statistics(buffer)
    normalize = datasets.normalizer(found, ALL)

    def normalized(view):
        return next(iter(datasets.single_pass(buffer, view, 9).map(normalize)))

    windows = normalized(tt.Windows(3, pad))[0].observation
    assert_close(normalized(tt.Transitions(history=3, pad=pad))[0].time_step.observation, windows)
    view = tt.Chunks(3, 2, pad=pad, goal=tt.Goal("final"))
    (chunks, info), (raw, raw_info) = normalized(view), whole(buffer, view)
    assert_close(chunks.observation, windows)
    assert_close(normalize(take(raw, 0)).observation, windows[0])
    assert_close(chunks.action, standard(raw.action, found, "action"))
    assert_close(chunks.reward, raw.reward / found.std.reward)
    assert_close(info.goal, standard(raw_info.goal, found))
    assert_same(info.goal_distance, raw_info.goal_distance)


def test_quantiles_a_masked_gripper_and_the_way_back():
    actions = np.float32([np.arange(201), np.arange(201) == 7, np.arange(201) % 2]).T
    observations = {"state": actions[:, 0], "depth": actions[:, :1], "task": np.arange(201)}
    buffer = tt.from_arrays(observations, actions)
    normalize = datasets.normalizer(
        datasets.statistics(buffer),
        ["action", "observation/state"],
        mode="quantiles",
        mask={"action": [True, True, False]},
    )
    items, info = normalize(*whole(buffer, tt.Chunks(goal=tt.Goal("final", fields=["state"]))))
    scaled = items.action[:, 0].numpy()
    assert_close(
        scaled, np.array([(actions[:, 0] - 100) / 98, 2 * actions[:, 1] - 1, actions[:, 2]]).T
    )
    assert_close(info.goal["state"], np.full(201, 100 / 98))

    back = normalize.unnormalize_action(scaled)
    assert isinstance(back, np.ndarray) and back.dtype == np.float32
    np.testing.assert_allclose(back, actions, atol=1e-4)
    assert_close(tf.function(normalize.unnormalize_action)(scaled[7]), back[7])
    assert_close(normalize.unnormalize_action([1, 1, 1]), [198, 1, 1])
    seen = normalize.normalize_observation({"state": 198.0, "depth": np.float32([5]), "task": 3})
    assert seen == {"state": 1, "depth": 5, "task": 3}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (tf.float16, 6e4),
        (tf.float16, 1e-6),
        (tf.bfloat16, 3e38),
        (tf.float32, 1e-30),
        (tf.float32, 3e38),
        (tf.float64, 1e-200),
        (tf.float64, 1.7e308),
    ],
)
def test_finite_values_stay_finite(dtype, scale, mode):
    signs = np.array([-1, -1, -1, -1, 1, 1])
    values = (signs * scale).astype(dtype.as_numpy_dtype)
    found = datasets.statistics(tt.from_arrays(values, values))
    normalize = datasets.normalizer(found, ALL, mode=mode)
    expected = (signs - signs.mean()) / signs.std() if mode == "mean_std" else signs
    scaled = tf.function(normalize.normalize_observation)(values)
    assert scaled.dtype == dtype
    np.testing.assert_allclose(np.float64(scaled), expected, rtol=0.01)
    back = normalize.unnormalize_action(scaled)
    np.testing.assert_allclose(np.float64(back), np.float64(values), rtol=0.06)
    extremes = np.array([dtype.min, dtype.max, np.inf], dtype.as_numpy_dtype)
    for call in (normalize.normalize_observation, normalize.unnormalize_action):
        assert np.isfinite(np.float64(call(extremes))).tolist() == [True, True, False]


@pytest.mark.parametrize("mode", MODES)
def test_constants_become_zero_and_dimensions_without_values_stay(mode):
    values = np.float32([[1e30, 7, np.nan], [np.nextafter(np.float32(1e30), np.inf), 7, np.nan]])
    normalize = datasets.normalizer(datasets.statistics(tt.from_arrays(values, values)), mode=mode)
    assert_close(normalize.normalize_observation(np.float32([1e30, 7, 3])), [0, 0, 3])


class Leaving(ParallelEnv):
    """Agent "b" sees hundreds and leaves after 2 steps, and "a" sees units for 4."""

    metadata, possible_agents = {}, ["b", "a"]

    def observation_space(self, agent):
        return Box(0, 999, (2,))

    def action_space(self, agent):
        return Box(1, 2, (1,))

    def seen(self):
        sizes = {"a": 1, "b": 100}
        return {
            agent: np.float32([self.time + 1, 9 - self.time]) * sizes[agent]
            for agent in self.agents
        }

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["b", "a"]
        return self.seen(), {}

    def step(self, actions):
        self.time += 1
        seen, ends = self.seen(), {a: self.time == (2 if a == "b" else 4) for a in self.agents}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return seen, {a: float(x[0]) for a, x in seen.items()}, ends, dict.fromkeys(ends, False), {}


@pytest.fixture(scope="module")
def team():
    buffers = tt.AgentBuffers()
    collectors.MultiAgentDriver(Leaving, None, buffers, seed=0).run(episodes=2)
    return buffers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "axis"),
    [
        (tt.Transitions(history=2, pad="zeros"), 1),
        (tt.Sequences(2, goal=tt.Goal("final"), returns=1.0), 2),
        (tt.Chunks(2, 2), 2),
    ],
)
def test_absent_agents_stay_zero_and_stacked_ones_get_their_own_statistics(team, view, axis):
    found = datasets.statistics(team)
    normalize = datasets.normalizer(found, ALL)

    def parts(items):
        if isinstance(items, tt.Transition):
            return items.time_step.observation, items.action_step.action
        return items.observation, items.action

    raw, raw_info = whole(team, view, aligned=True)
    items, info = normalize(raw, raw_info)
    batches = datasets.single_pass(team, view, 99, aligned=True, stack=True)
    stacked, stacked_info = next(iter(batches.map(normalize)))
    assert not raw_info["b"].present.all()
    for number, agent in enumerate(team):
        for i, part in enumerate(["observation", "action"]):
            before, after = parts(raw[agent])[i], parts(items[agent])[i]
            assert_close(after, standard(before, found[agent], part) * (before != 0))
            assert_close(np.take(parts(stacked)[i], number, axis), after)
        if view.goal is not None:
            goal = raw_info[agent].goal
            assert_close(info[agent].goal, standard(goal, found[agent]) * (goal != 0))
            assert_close(stacked_info.goal[:, number], info[agent].goal)
            expected = raw_info[agent].returns / found[agent].std.reward
            assert_close(stacked_info.returns[:, :, number], expected)


def test_mistakes_are_named(team):
    found = datasets.statistics(team)
    seen = np.float32([200, 800])
    assert_close(datasets.normalizer(found).normalize_observation({"b": seen})["b"], [0, 0])
    with pytest.raises(ValueError, match=r"expected one of the agents \['b', 'a'\], found 'c'"):
        datasets.normalizer(found).normalize_observation(seen, "c")
    with pytest.raises(ValueError, match="expected a dict by agent"):
        datasets.normalizer(found)(*team["a"].sample(tt.Windows(2), 2))
    with pytest.raises(ValueError, match=r"fields must name some of .*'observation/arm'"):
        datasets.normalizer(found, ["observation/arm"])
    with pytest.raises(
        ValueError, match=r"mask must name some of \['observation'\], found 'action'"
    ):
        datasets.normalizer(found, mask={"action": [False]})
    with pytest.raises(
        ValueError, match=r"agent 'a': field 'observation': expected a mask of bool\[2\]"
    ):
        datasets.normalizer(found, mask={"observation": [0]}).normalize_observation(seen, "a")
    wide = np.ones((2, 5000))
    normalize = datasets.normalizer(
        datasets.statistics(tt.from_arrays(wide, wide)), mode="quantiles"
    )
    with pytest.raises(ValueError, match="'observation' has no quantiles"):
        normalize.normalize_observation(wide)


def test_whole_rewards_are_scaled_as_their_returns_are():
    buffer, rows = tt.ReplayBuffer(), stack(episode(0, [10, 30, 40], True))
    buffer.add_episode(rows._replace(reward=np.int64(rows.reward)))
    normalize = datasets.normalizer(datasets.statistics(buffer), ["reward"], mode="min_max")
    batches = datasets.single_pass(buffer, tt.Windows(1, returns=1.0), 9).map(normalize)
    items, info = next(batches.as_numpy_iterator())
    assert items.reward.ravel().tolist() == [0.25, 0.75, 1]
    assert info.returns.ravel().tolist() == [2, 1.75, 1]
