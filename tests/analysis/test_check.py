import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.their_files import their_shard
from tests.twin import LAST, episode, stack, take
from trajectory_tools.schema.specs import Layout, Spec


def sound():
    return stack([r for start in (0, 10, 20) for r in episode(start, [1, 2, 3], True)])


def late(rows):
    return rows._replace(reward=np.roll(rows.reward, 1), discount=np.roll(rows.discount, 1))


def with_nan(rows):
    rows.reward[5] = np.nan
    return rows


FAULTS = [
    (lambda rows: take(rows, [0, 1, 2, 3, 5, 6, 7]), "step types", 4),
    (lambda rows: take(rows, [0, 4, 1, 5, 2, 6, 3, 7]), "interleaved", 1),
    (lambda rows: take(rows, rows.step_type != LAST), "final observation", 2),
    (late, "late rewards", 3),
    (with_nan, "not finite", 5),
]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("spoil", "kind", "row"), FAULTS)
def test_each_fault_is_found(spoil, kind, row, on_disk, tmp_path):
    rows, source = spoil(sound()), tt.ReplayBuffer()
    for i in range(len(rows.reward)):
        source.add_row(take(rows, i))
    problems = tt.check(their_shard(tmp_path / "a", rows) if on_disk else source)
    assert ("agent", kind, row) in [(p.agent, p.kind, p.row) for p in problems]
    assert len(problems) == 1 or kind == "interleaved"
    assert "Likely cause" in str(problems[0])


def test_values_out_of_bounds_are_found_but_not_filler():
    spec = Layout.of(sound()).spec._replace(action=Spec((), np.dtype("f4"), 0, 22))
    buffer = tt.ReplayBuffer(spec, agent="scout")
    buffer.add_episode(sound())
    (problem,) = tt.check(buffer)
    assert (problem.agent, problem.row, problem.count) == ("scout", 10, 1)
    assert "'action' is out of bounds" in problem.found


@pytest.mark.parametrize("seed", range(4))
def test_sound_data_has_no_problem(seed, tmp_path):
    buffer, _, _ = twin.filled(seed, capacity=77, lanes=3, ticks=100, cuts=False)
    tt.export(buffer, tmp_path, shard_bytes=1000)
    assert tt.check(buffer) == tt.check(tmp_path) == []


def test_real_files(real_data):
    assert [p.kind for p in tt.check(real_data / "tfa-ibc-door")] == ["final observation"]
    with pytest.warns(UserWarning, match="damaged"):
        assert tt.check(real_data / "tfa-ibc-push-truncated", salvage=True) == []
