"""`map_episodes`."""

import copy
import os

import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.parts import numbered, numbers_in, team
from tests.their_files import their_shard
from tests.twin import all_rows, assert_same, episode, every_item, lines_of, stack, whole
from trajectory_tools import datasets
from trajectory_tools.formats import images
from trajectory_tools.schema.specs import Spec

WAYS = {
    "buffer": {},
    "loaded": {},
    "indexed": {"memory_budget": 0},
    "streamed": {"memory_budget": 9000},
}


def stored(buffer, way, folder):
    if way == "buffer":
        return buffer
    tt.export(buffer, folder, shard_bytes=3000, compression="gzip" if way == "streamed" else None)
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_changed_rewards_and_discounts_give_the_twins_items(way, tmp_path):
    def never_terminates(rows):
        rows.reward[:] *= 2
        return rows._replace(discount=np.ones_like(rows.discount))

    buffer, slow, _ = twin.filled(1, capacity=150, lanes=2, ticks=100)
    source = stored(buffer, way, tmp_path)
    mapped = datasets.map_episodes(source, never_terminates)
    assert lines_of(source) == list(slow.table())
    slow.log = [(lane, r._replace(reward=2 * r.reward, discount=1.0)) for lane, r in slow.log]
    assert lines_of(mapped) == list(slow.table())
    assert_same(tt.episode_table(mapped)["id"], tt.episode_table(source)["id"])
    for view in (tt.Transitions(2, gamma=0.5), tt.Rollouts(4)):
        assert sorted(every_item(mapped, view, **WAYS[way])) == sorted(slow.items(view))


@pytest.mark.parametrize("way", WAYS)
def test_a_random_function_is_called_once_for_each_episode(way, tmp_path):
    rewards = []

    def noisy(rows):
        rewards.append(np.random.default_rng().random(len(rows.reward)))
        return rows._replace(reward=rewards[-1])

    mapped = datasets.map_episodes(stored(numbered(30), way, tmp_path), noisy)
    expected = np.concatenate([one[:-1] for one in rewards])
    assert_same(whole(mapped, tt.Windows(1), **WAYS[way])[0].reward[:, 0], expected)
    assert_same(all_rows(mapped).reward, np.concatenate(rewards))
    assert tt.episode_table(mapped)["metadata/number"].tolist() == list(range(30))
    assert len(rewards) == 30


def test_two_functions_over_the_same_files_share_no_index(tmp_path, cache_folder):
    tt.export(numbered(2), tmp_path)
    before = os.listdir(cache_folder)
    for shift in (100, 300):
        mapped = datasets.map_episodes(
            tmp_path, lambda rows, shift=shift: rows._replace(observation=rows.observation + shift)
        )
        assert numbers_in(mapped, memory_budget=0) == [shift // 100, shift // 100 + 1]
    assert os.listdir(cache_folder) == before


def test_a_mapped_buffer_is_a_copy():
    buffer = numbered(2, capacity=5)
    mapped = datasets.map_episodes(buffer, lambda rows: rows)
    buffer.add_episode(stack(episode(900, [1, 1, 1], True)))
    assert numbers_in(mapped) == [0, 1]


def test_a_real_last_action_survives_and_is_shown_as_the_views_show_it(tmp_path):
    rows = stack(episode(10, [1, 2], False) + episode(20, [3], False))
    rows = rows._replace(reward=np.float32([1, 2, 4, 3, 5]))
    path, seen = their_shard(tmp_path / "theirs", rows), []

    def stops(rows):
        seen.append((rows.step_type.tolist(), rows.next_step_type.tolist()))
        return rows._replace(reward=0 * rows.reward, discount=np.float32(rows.next_step_type != 2))

    mapped = datasets.map_episodes(tt.Files(path, last_rows="real"), stops)
    assert seen == [([0, 1, 1], [1, 1, 2]), ([0, 1], [1, 2])]
    tt.export(mapped, tmp_path / "ours")
    for source in (mapped, tmp_path / "ours", tt.load(mapped)):
        assert lines_of(source) == [(3, 0, "terminated"), (2, 0, "terminated")]
        steps = whole(source, tt.Transitions())[0].time_step
        assert steps.observation.tolist() == [10, 11, 12, 20, 21]


def with_large_fields():
    def enlarged(rows):
        ramp = rows.observation[:, None] + np.arange(1200)
        frames = ramp.astype(np.uint8).reshape(-1, 20, 20, 3)
        return rows._replace(observation={"camera": frames, "state": np.float32(ramp[:, :300])})

    return datasets.map_episodes(numbered(4), enlarged)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tfrecord", "rlds", "minari"])
def test_one_function_serves_every_format(format, tmp_path):
    def rearranged(rows):
        seen = copy.deepcopy(rows.observation)
        if rows.reward[0] == 2:  # A large field that changes in one episode only.
            seen["state"] += 1
        return rows._replace(
            observation={"images": {"top": seen["camera"]}, "state": seen["state"]},
            policy_info={"first": seen["state"][:, 0], "task": np.full(len(rows.reward), "lift")},
        )

    source = with_large_fields()
    tt.export(source, tmp_path, format=format)
    expected = whole(datasets.map_episodes(source, rearranged), tt.Windows(2))[0]
    assert expected.policy_info["first"][:, 1].tolist() == [0, 100, 101, 201, 202, 203, 300]
    mapped = datasets.map_episodes(tmp_path, rearranged)
    assert_same(whole(mapped, tt.Windows(2))[0], expected)
    assert_same(whole(mapped, tt.Windows(2), memory_budget=50_000)[0], expected)


@pytest.mark.slow
def test_encoded_images_are_moved_and_decoded_only_when_drawn(real_data, monkeypatch):
    files = tt.Files(real_data / "rlds-octo-bridge", fields=["image_0"], split="train[:3]")
    expected = whole(files, tt.Windows(1))[0].observation["image_0"]
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(1) or decode(*given))
    mapped = datasets.map_episodes(
        files, lambda e: e._replace(observation=e.observation["image_0"])
    )
    batches = datasets.single_pass(mapped, tt.Windows(1), 2, memory_budget=0)
    assert not decoded
    assert_same(next(iter(batches))[0].observation, expected[:2])
    assert len(decoded) < len(expected)
    for compute in (lambda x: x / 255, np.mean, lambda x: x[:, ::2], lambda x: x.astype(float)):
        with pytest.raises((TypeError, AttributeError), match="image_0' is a placeholder"):
            datasets.map_episodes(files, lambda e, f=compute: f(e.observation["image_0"]))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["buffer", "indexed"])
def test_joint_samples_survive(way, tmp_path):
    source = stored(team(), way, tmp_path)
    mapped = datasets.map_episodes(source, lambda rows: rows._replace(reward=-rows.reward))
    items, info = whole(mapped, tt.Windows(1), aligned=True, **WAYS[way])
    assert items["b"].reward[:, 0].tolist() == [0, -6, -6, 0] * 6
    assert info["b"].state[:, 0].tolist() == [0, 1, 2, 3] * 6


def test_only_a_field_that_is_unchanged_keeps_its_bounds():
    action = Spec((), np.dtype(np.float32), minimum=0, maximum=1)
    buffer = tt.ReplayBuffer(numbered(1).data_spec._replace(action=action))
    buffer.add_episode(stack(episode(5, [1], True)))
    kept = datasets.map_episodes(buffer, lambda rows: rows._replace(action=rows.action.copy()))
    assert [problem.kind for problem in tt.check(kept)] == ["out of bounds"]
    assert tt.check(datasets.map_episodes(buffer, lambda e: e._replace(action=-e.action))) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: None, "expected a Trajectory, found NoneType"),
        (lambda rows: rows._replace(reward=rows.reward[:-1]), "'reward': expected 2 rows"),
        (lambda rows: rows._replace(step_type=rows.next_step_type), "'step_type' has changed"),
        (lambda rows: rows._replace(discount=()), "numeric discount"),
        (
            lambda rows: rows._replace(policy_info={"x": rows.reward} if rows.reward[0] else ()),
            "'policy_info/x': expected no such field.*same fields",
        ),
    ],
)
def test_a_wrong_result_is_refused_at_once(function, message):
    with pytest.raises(ValueError, match=f"result for episode.*{message}"):
        datasets.map_episodes(numbered(3), function)
