"""Goals, hindsight and returns."""

import collections

import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.parts import team
from tests.twin import assert_same, episode, example, stack, take, whole
from trajectory_tools import datasets

OPTIONS = {"goal": tt.Goal("future"), "returns": 0.5}
VIEWS = [
    (tt.Windows(3, **OPTIONS), lambda items: (items.observation[:, -1], items.observation)),
    (tt.Chunks(2, 3, **OPTIONS), lambda items: (items.observation[:, -1],) * 2),
    (tt.Sequences(3, 1, 2, **OPTIONS), lambda items: (items.observation[:, 1], items.observation)),
    (tt.Transitions(2, 0.5, **OPTIONS), lambda items: (items.time_step.observation,) * 2),
]


def assert_like_twin(batch, view, observations_of, slow):
    """The items are the plain view's, of ended episodes. Their goals and returns are right."""
    (items, info), rests = batch, slow.rests()
    anchors, timed = observations_of(items)
    plain_items = {
        twin.plain(item): item for item in getattr(slow, type(view).__name__.lower())(view)
    }
    expected = {
        flat
        for flat, (item, _) in plain_items.items()
        if int(observations_of(stack([item]))[0][0]) in rests
    }
    assert set(twin.unbatch(items, info)) == expected
    for anchor, goal, distance in zip(anchors.tolist(), info.goal, info.goal_distance):
        assert distance > 0 and rests[anchor][distance].observation == goal
    returns = np.vectorize(lambda seen: twin.discounted(rests[seen], 0.5))(timed) * info.mask
    np.testing.assert_allclose(info.returns, returns, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_goals_and_returns_are_the_twins_while_the_ring_turns(seed):
    priorities = tt.Prioritized() if seed % 2 else None
    buffer, slow, advance = twin.filled(
        seed, [9, 16, 25, 40][seed], 1 + seed, 0, priorities=priorities
    )
    random, checked = np.random.default_rng(seed), 0
    for _ in range(25):
        advance(random.choice([1, 1, 2, 5, 30]))
        for view, observations_of in VIEWS:
            try:
                batch = buffer.sample(view, 400)
            except ValueError as error:
                assert "in an episode that has ended" in str(error)
                continue
            assert_like_twin(batch, view, observations_of, slow)
            checked += 1
    assert checked > 50


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"], ids=["indexed", "streamed"])
def test_goals_and_returns_over_files_are_the_twins_and_resume(compression, tmp_path):
    buffer, slow, _ = twin.filled(1, capacity=400, lanes=3, ticks=500)
    tt.export(buffer, tmp_path, shard_bytes=2500, compression=compression)
    for view, observations_of in VIEWS:
        options = {"shuffle": True, "seed": 0, "memory_budget": 4000}
        batch = whole(tmp_path, view, **options)
        assert_like_twin(batch, view, observations_of, slow)
        later = datasets.single_pass(tmp_path, view, 10, start=7, **options)
        assert next(iter(later))[1].goal.numpy().tolist() == batch[1].goal[70:80].tolist()


def test_goals_and_returns_of_the_example():
    _, info = whole(example(), tt.Windows(2, goal=tt.Goal("final"), returns=1))
    assert info.goal.tolist() == [12, 12, 23, 23, 23]
    assert info.goal_distance.tolist() == [2, 1, 3, 2, 1]
    assert info.returns.tolist() == [[0, 3], [3, 2], [0, 12], [12, 9], [9, 5]]


def test_future_goals_are_drawn_evenly_and_apart_from_their_anchors():
    items, info = example(seed=0).sample(tt.Windows(1, goal=tt.Goal()), 30_000)
    counts = collections.Counter(zip(items.observation[:, 0].tolist(), info.goal.tolist()))
    finals = {10: 12, 11: 12, 20: 23, 21: 23, 22: 23}
    expected = {
        (a, g): 6000 / (end - a) for a, end in finals.items() for g in range(a + 1, end + 1)
    }
    assert counts == pytest.approx(expected, rel=0.08)


def test_an_episode_whose_boundary_row_comes_after_all():
    """The stream has left out boundary rows so far, so its last action seems to end the episode."""
    rows = episode(10, [1], True)[:-1] + episode(20, [3, 4], False)
    buffer, view = (
        twin.row_by_row(stack(rows[:-1])),
        tt.Windows(1, goal=tt.Goal("final"), returns=1),
    )
    assert whole(buffer, view)[1].goal.tolist() == [10, 21, 21]
    buffer.add_row(rows[-1])
    _, info = whole(buffer, view)
    assert (info.goal.tolist(), info.returns[:, 0].tolist()) == ([10, 22, 22], [1, 7, 4])


def test_returns_have_the_shape_and_precision_of_rewards():
    rows = stack(episode(0, [1, 2], True))
    reward = {"parts": np.float64([[1, 1e-12], [2, 1], [0, 0]]), "whole": rows.reward}
    _, info = whole(twin.row_by_row(rows._replace(reward=reward)), tt.Chunks(returns=0.5))
    expected = {"parts": np.float64([[2, 0.5 + 1e-12], [2, 1]]), "whole": np.float64([2, 2])}
    assert_same(info.returns, expected)


def goal_episodes(**options):
    """The achieved goal is twice the row's number, and the desired one is never reached."""
    buffer = tt.ReplayBuffer(**{"seed": 0} | options)
    for start in (100, 200):
        rows = stack(episode(start, [-1] * 6, False))
        achieved = np.float32(rows.observation)[:, None].repeat(2, axis=1) * 2
        seen = {
            "number": rows.observation,
            "achieved_goal": achieved,
            "desired_goal": -achieved[:1].repeat(7, 0),
        }
        buffer.add_episode(rows._replace(observation=seen))
    return buffer


def sparse(achieved, desired):
    return -(abs(achieved - desired).max(axis=-1) > 0).astype(np.float32)


def test_a_goal_has_fields_of_its_own(tmp_path):
    tt.export(goal_episodes(), tmp_path)
    view = tt.Chunks(fields=["number"], goal=tt.Goal("final", fields=["achieved_goal"]))
    items, info = whole(tmp_path, view)
    assert list(items.observation) == ["number"]
    assert_same(take(info.goal, 0), {"achieved_goal": np.float32([212, 212])})
    assert list(whole(tmp_path, tt.Chunks(fields=["number"], goal=tt.Goal()))[1].goal) == ["number"]


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("history", [None, 2])
def test_hindsight_relabels_its_share_and_computes_the_rewards_again(n_step, history):
    buffer, goal = goal_episodes(seed=0), tt.Hindsight(lambda a, d, info: sparse(a, d), share=0.7)
    view = tt.Transitions(n_step, 0.5, history, pad="zeros", goal=goal)
    (before, _, after), info = buffer.sample(view, 4000)
    assert np.mean(info.goal_distance > 0) == pytest.approx(0.7, abs=0.03)
    for i, distance in enumerate(info.goal_distance[:300]):
        number = before.observation["number"][i].flat[-1]
        wanted = 2 * (number + distance) if distance else -2 * (number - number % 100)
        for step in (before, after):
            is_real = step.observation["number"][i] > 0
            assert (wanted * is_real == step.observation["desired_goal"][i].T).all()
        steps = range(min(n_step, 6 - number % 100))
        assert after.reward[i] == sum(-(0.5**k) for k in steps if k + 1 != distance)
    assert (whole(buffer, tt.Transitions())[0].time_step.observation["desired_goal"] < 0).all()


def test_hindsight_takes_other_keys_and_leaves_an_action_whose_outcome_is_unknown():
    seen = {"at": np.float32([1, 2, 3]), "wish": np.float32([9, 9, 9])}
    buffer = tt.from_arrays(seen, [0, 0, 0], [7, 7, 7.0], terminals=[0, 0, 1])
    goal = tt.Hindsight(np.subtract, share=1, achieved="at", desired="wish")
    (before, _, after), _ = whole(buffer, tt.Transitions(goal=goal), seed=0)
    assert before.observation["wish"][1:].tolist() == [3, 9] and after.reward[1:].tolist() == [0, 7]
    assert whole(buffer, tt.Transitions(2, 1, goal=goal))[0].next_time_step.reward[1] == 14


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tt.Windows(2, goal="future"), "must be a tt.Goal"),
        (lambda: tt.Windows(2, goal=tt.Goal("later")), '"future" or "final"'),
        (lambda: tt.Chunks(goal=tt.Hindsight(sparse)), "relabels Transitions"),
        (lambda: tt.Chunks(returns=True), "gamma from 0 to 1"),
        (lambda: tt.Transitions(goal=tt.Hindsight(sparse), returns=1), "Use one"),
        (lambda: tt.Transitions(goal=tt.Hindsight(sparse, achieved="x")), "no field 'x'"),
        (lambda: tt.Transitions(goal=tt.Hindsight(sparse, achieved="number")), "one spec"),
        (lambda: tt.Transitions(goal=tt.Hindsight(sparse), fields=["number"]), "'desired_goal'"),
        (lambda: tt.Transitions(goal=tt.Hindsight(lambda a, d: (a - d).sum())), "for each of 4"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        goal_episodes().sample(make(), 4)


@pytest.mark.parametrize("burn_in", [0, 3])
def test_an_agent_that_is_away_at_a_sequences_anchor_still_has_its_goal(burn_in):
    buffers, goal = team(episodes=1), tt.Goal("final")
    final = whole(buffers["b"], tt.Windows(1, goal=goal))[1].goal[0]
    info = whole(buffers, tt.Sequences(2, burn_in, 1, goal=goal), aligned=True)[1]["b"]
    assert info.present.any() and (info.goal[info.present] == final).all()
    assert not info.goal[~info.present].any()


@pytest.mark.parametrize("view", [tt.Windows, tt.Chunks])
def test_an_absent_agent_has_no_goal(view):
    info = whole(team(episodes=1), view(3, goal=tt.Goal("final")), aligned=True)[1]["b"]
    assert not info.present.all() and not info.goal[~info.present].any()
