"""`mix`, and the probabilities of what is drawn."""

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.parts import numbered, team
from tests.toys import Shifts
from tests.twin import assert_same, example
from trajectory_tools import collectors, datasets

VIEW = tt.Windows(1)


def first_batch(source, view=VIEW, size=400, **options):
    return next(datasets.sample(source, view, size, 0, **options).as_numpy_iterator())


def by_observation(items, values):
    pairs = set(zip(items.observation[:, -1].tolist(), values.tolist()))
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def changed(source, **parts):
    def change(rows):
        return rows._replace(**{name: part(rows) for name, part in parts.items()})

    return datasets.map_episodes(source, change)


@pytest.mark.parametrize("view", [tt.Windows(2), tt.Transitions(2, gamma=0.5)], ids=repr)
def test_float64_becomes_float32_and_unshared_policy_info_goes(view):
    plain = example()
    wide = changed(
        plain, reward=lambda e: np.float64(e.reward), policy_info=lambda e: {"x": e.action}
    )
    expected = datasets.sample(plain, view, 4).element_spec
    for sources in ([plain, wide], [wide, plain]):
        assert datasets.sample(datasets.mix(sources, [1, 1]), view, 4).element_spec == expected


def test_whole_rewards_and_the_infos_of_goals_mix():
    def floats(dtype, reward):
        return changed(example(), observation=lambda e: dtype(e.observation), reward=reward)

    wide = floats(np.float64, lambda rows: np.int64(rows.reward))
    mixture = datasets.mix([wide, floats(np.float32, lambda rows: rows.reward)], [1, 1])
    items, info = first_batch(mixture, tt.Windows(1, goal=tt.Goal("final"), returns=1))
    assert items.reward.dtype == info.goal.dtype == info.returns.dtype == np.float32
    assert by_observation(items, items.reward[:, 0]) == {10: 1, 11: 2, 20: 3, 21: 4, 22: 5}
    assert by_observation(items, info.goal) == {10: 12, 11: 12, 20: 23, 21: 23, 22: 23}
    assert by_observation(items, info.returns[:, 0]) == {10: 3, 11: 2, 20: 12, 21: 9, 22: 5}


def test_policy_info_keeps_what_all_sources_have():
    first = changed(example(), policy_info=lambda e: {"a": {"b": e.action}, "both": e.reward})
    second = changed(example(), policy_info=lambda e: {"both": e.reward, "z": e.action})
    items, _ = first_batch(datasets.mix([first, second], [1, 1]))
    assert_same(items.policy_info, {"both": items.reward})


def test_an_overflow_and_other_differences_are_errors():
    huge = changed(example(), reward=lambda rows: np.float64(rows.reward > 0) * 1e300)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'reward': source 1 .* 1e\+300"):
        first_batch(datasets.mix([example(), huge], [1, 1]))
    other = changed(example(), observation=lambda rows: np.int32(rows.observation))
    with pytest.raises(
        ValueError, match=r"'observation'.*int64\[1\] in source 0, int32.* source 2"
    ):
        first_batch(datasets.mix([example(), huge, other], [1, 0, 1]))


@pytest.mark.slow
def test_real_minari_data_mixes_with_a_live_float32_buffer(real_data):
    path = real_data / "minari-door-human"
    some = datasets.select(path, lambda table: table["id"] == table["id"][0])
    parts = {
        name: lambda e, n=name: np.float32(getattr(e, n)) for name in ("observation", "reward")
    }
    live = tt.load(changed(some, **parts, policy_info=lambda e: {"log_prob": -e.discount}))
    items, _ = first_batch(datasets.mix([path, live], [1, 1]), tt.Transitions())
    assert items.action_step.info == ()
    assert items.time_step.observation.dtype == items.next_time_step.reward.dtype == np.float32


@pytest.mark.slow
def test_joint_samples_mix():
    live = team(2, priorities=tt.Prioritized())
    wide = changed(team(1), reward=lambda e: -np.float64(e.reward), policy_info=lambda e: e.action)
    mixture = datasets.mix([wide, live], [1, 1], exact=True)
    items, info = first_batch(mixture, aligned=True)
    is_live = items["a"].reward[:, 0] > 0
    assert is_live.sum() == 200 and items["a"].policy_info == ()
    stacked, one_info = first_batch(mixture, aligned=True, stack=True)
    assert_same(stacked.reward[:, :, 0], items["a"].reward)
    assert_same(one_info.probabilities, info["a"].probabilities)
    for agent in ("a", "b"):
        assert_same(info[agent].ids[:, 0] >= 0, is_live)
        assert info[agent].probabilities == pytest.approx(np.where(is_live, 1 / 16, 1 / 8))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[1, 1, 2], [1, 2.2, 0.05]], ids=str)
def test_exact_shares_hold_in_every_batch_and_over_time(weights):
    sources = [numbered(1, first=number) for number in range(3)]
    mixture, shares = datasets.mix(sources, weights, exact=True), np.divide(weights, sum(weights))
    batches = datasets.sample(mixture, VIEW, 8, seed=3).take(300).as_numpy_iterator()
    drawn = np.array([items.observation[:, 0] for items, _ in batches])
    counts = (drawn[..., None] // 100 == np.arange(3)).sum(axis=1)
    assert (counts >= np.floor(8 * shares)).all() and (counts <= np.ceil(8 * shares)).all()
    assert np.abs(counts.sum(axis=0) - 2400 * shares).max() < 6
    assert (drawn[:, 0] < 100).mean() == pytest.approx(shares[0], abs=0.1)
    resumed, _ = next(iter(datasets.sample(mixture, VIEW, 8, seed=3, start=257)))
    assert_same(resumed.observation[:, 0], drawn[257])


def test_an_exact_mixture_with_a_stream_resumes(tmp_path):
    tt.export(numbered(40), tmp_path, compression="gzip")
    mixture = datasets.mix([tmp_path, numbered(2, first=50)], [2, 1], exact=True)
    batches = datasets.sample(mixture, VIEW, 8, 0, memory_budget=4000)
    expected = next(batches.skip(33).as_numpy_iterator())[0]
    assert_same(first_batch(mixture, size=8, memory_budget=4000, start=33)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_probabilities_over_files_count_items(compression, tmp_path):
    tt.export(numbered(30), tmp_path, compression=compression)
    few = datasets.select(tmp_path, lambda table: table["length"] == 1)
    twice = datasets.mix([tmp_path, str(tmp_path)], [1, 3])
    for source, count in ((tmp_path, 60), (few, 10), (twice, 60)):
        _, info = first_batch(source, memory_budget=4000)
        assert info.probabilities == pytest.approx(1 / count) and (info.weights == 1).all()


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_an_item_of_two_sources_has_both_their_chances(is_on_disk, tmp_path):
    source = example()
    if is_on_disk:
        tt.export(source, source := tmp_path)
    short = datasets.select(source, lambda table: table["length"] == 2)
    items, info = first_batch(datasets.mix([source, short], [1, 1]))
    expected = {10: 0.35, 11: 0.35, 20: 0.1, 21: 0.1, 22: 0.1}
    assert by_observation(items, info.probabilities) == pytest.approx(expected)


def test_weights_undo_the_priorities_and_keep_the_shares():
    live = numbered(1, first=1, priorities=tt.Prioritized(alpha=1, beta=1))
    live.update_priorities([0, 1], [1, 3])
    for sources, weights in (([example(), live], [1, 1]), ([live, example(), live], [1, 2, 1])):
        items, info = first_batch(datasets.mix(sources, weights))
        chances = dict.fromkeys([10, 11, 20, 21, 22], 0.1) | {100: 0.125, 101: 0.375}
        assert by_observation(items, info.probabilities) == pytest.approx(chances)
        expected = dict.fromkeys([10, 11, 20, 21, 22], 0.5) | {100: 1, 101: 1 / 3}
        assert by_observation(items, info.weights) == pytest.approx(expected)


def test_a_prioritised_buffer_mixes_with_a_selection_of_itself():
    live = example(priorities=tt.Prioritized(alpha=1, beta=1))
    live.update_priorities([0, 1, 3, 4, 5], [1, 3, 2, 2, 2])
    short = datasets.select(live, lambda table: table["length"] == 2)
    items, info = first_batch(datasets.mix([live, short], [1, 1]))
    chances = {10: 0.175, 11: 0.525, 20: 0.1, 21: 0.1, 22: 0.1}
    assert by_observation(items, info.probabilities) == pytest.approx(chances)
    weights = {10: 1, 11: 1 / 3, 20: 0.5, 21: 0.5, 22: 0.5}
    assert by_observation(items, info.weights) == pytest.approx(weights)
    assert by_observation(items, info.ids[:, 0]) == {10: 0, 11: 1, 20: 3, 21: 4, 22: 5}


def test_a_stack_of_a_mixture_has_one_order_of_agents():
    def played(shifts):
        buffers = tt.AgentBuffers()
        env = collectors.make_env(lambda: Shifts(shifts))
        collectors.MultiAgentDriver(env, buffers=buffers, seed=0).run(episodes=1)
        return buffers

    def drawn(other):
        mixture = datasets.mix([played({"a": (0, 4), "b": (0, 2)}), played(other)], [1, 1])
        return first_batch(mixture, tt.Transitions(), aligned=True, stack=True)[1]

    assert drawn({"b": (0, 2), "a": (0, 4)}).present.all(axis=0).tolist() == [True, False]
    with pytest.raises(ValueError, match="different agents"):
        drawn({"x": (0, 4), "y": (0, 2)})
