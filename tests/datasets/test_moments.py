import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.twin import LAST, episode, stack, whole
from trajectory_tools import datasets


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
