import dataclasses
import json

import numpy as np
import optree
import pytest

import trajectory_tools as tt
from tests import twin
from tests.twin import LAST, assert_same, episode, stack, whole
from trajectory_tools import datasets
from trajectory_tools.datasets import quantiles


def test_statistics_match_numpy_and_normalise(tmp_path):
    buffer, slow, _ = twin.filled(0, 1000, 3, 100)
    tt.export(buffer, tmp_path, shard_bytes=3000)
    rows = stack([row for _, row in slow.log])
    actions = rows.action[rows.step_type != LAST].astype(float)
    for source in (buffer, tmp_path):
        found = datasets.statistics(source)
        for name in ("mean", "std", "min", "max"):
            assert getattr(found, name).action == pytest.approx(getattr(actions, name)())
            assert getattr(found, name).observation == pytest.approx(
                getattr(rows.observation, name)()
            )
    normalize = datasets.normalizer(found, ["action"])
    ((items, _),) = datasets.single_pass(buffer, tt.Transitions(), 1000).map(normalize)
    raw = whole(buffer, tt.Transitions())[0].action_step.action
    np.testing.assert_allclose(
        items.action_step.action, (raw - actions.mean()) / actions.std(), atol=1e-5
    )
    train = datasets.split(buffer, 0.5)[0]
    assert datasets.statistics(train).count.action == tt.episode_table(train)["length"].sum()


def test_both_observations_of_a_transition_are_normalised():
    rows = stack(episode(10, [1, 2, 3], True))
    seen = rows.observation.astype(np.float32)
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows._replace(observation={"arm": (seen,), "count": rows.observation}))
    normalize = datasets.normalizer(datasets.statistics(buffer))
    (((step, _, after), _),) = datasets.single_pass(buffer, tt.Transitions(), 9).map(normalize)
    expected = (seen - seen.mean()) / seen.std()
    np.testing.assert_allclose(step.observation["arm"][0], expected[:-1], rtol=1e-6)
    np.testing.assert_allclose(after.observation["arm"][0], expected[1:], rtol=1e-6)
    assert after.observation["count"].numpy().tolist() == [11, 12, 13]


def statistics_of(observations, **options):
    count = len(optree.tree_leaves(observations)[0])
    return datasets.statistics(tt.from_arrays(observations, np.zeros(count)), **options)


def test_quantiles_of_small_data_are_exact_and_images_have_none():
    values = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)
    values[::7, 0], values[::9, 1] = np.nan, np.inf
    found = statistics_of(
        {"state": values, "image": np.ones((500, 84, 84), np.uint8)}, quantiles=[0.5, 1]
    )
    finite = np.where(np.isfinite(values), values, np.nan).astype(float)
    assert list(found.quantiles) == [0.01, 0.5, 0.99, 1]
    for level, row in found.quantiles.items():
        assert row.observation["state"] == pytest.approx(np.nanquantile(finite, level, axis=0))
    assert found.q01 is found.quantiles[0.01] and found.q99.observation["image"] == ()
    assert found.mean.observation["state"] == pytest.approx(np.nanmean(finite, axis=0))
    with pytest.raises(ValueError, match="from 0 to 1"):
        statistics_of(values, quantiles=[99])


def test_quantiles_of_large_data_are_within_the_stated_error(monkeypatch):
    monkeypatch.setattr(quantiles, "MOST_ROWS", 4096)
    found = statistics_of(np.linspace(0, 1, 300_000), quantiles=[0.5])
    for level, row in found.quantiles.items():
        assert 0 < abs(row.observation - level) < 3 * np.sqrt(level * (1 - level) / 4096)


@pytest.mark.parametrize("scale", [1e-300, 1e-200, 1e200, 4e307])
def test_moments_are_right_at_any_scale(scale):
    values = np.array([0, 1e-9, 1, -4, 4, 2])
    buffer = tt.ReplayBuffer()
    for part in np.split(values, 3):
        buffer.add_episode(stack(episode(0, [1], True))._replace(observation=part * scale))
    buffer.add_batch(stack(episode(0, [1], True)[:1])._replace(observation=np.array([4 * scale])))
    found, values = datasets.statistics(buffer), np.append(values, 4)
    assert found.mean.observation / scale == pytest.approx(values.mean())
    assert found.std.observation / scale == pytest.approx(values.std())
    assert found.q01.observation / scale == pytest.approx(np.quantile(values, 0.01))


def test_statistics_come_back_from_json_exactly(tmp_path):
    values = np.random.default_rng(0).normal(size=(9, 2))
    one = statistics_of(
        {
            "arm": (values, np.zeros((9, 0, 2))),
            "task": np.array(["a"] * 9),
            "wide": np.ones((9, 5000)),
        }
    )
    for saved in (one, {"b": one, ("team", 0): one, 3: statistics_of(values)}):
        datasets.save_statistics(saved, tmp_path / "found.json")
        json.loads((tmp_path / "found.json").read_text(), parse_constant=pytest.fail)
        loaded = datasets.load_statistics(tmp_path / "found.json")
        if saved is one:
            saved, loaded = {0: saved}, {0: loaded}
        assert list(loaded) == list(saved)
        for agent in saved:
            np.testing.assert_equal(*(dataclasses.asdict(x[agent]) for x in (loaded, saved)))
            assert_same(loaded[agent].min, saved[agent].min)
    (tmp_path / "found.json").write_text('{"action": {"mean": [0]}}')
    with pytest.raises(ValueError, match="found.json: expected version 1"):
        datasets.load_statistics(tmp_path / "found.json")
