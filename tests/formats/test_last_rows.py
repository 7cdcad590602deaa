"""Whether a last row holds a real action: how it is decided, and that it is then carried."""

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.their_files import their_rlds, their_shard
from tests.twin import (
    FIRST,
    LAST,
    MID,
    episode,
    every_item,
    example,
    lines_of,
    row_by_row,
    stack,
    take,
    whole,
)
from trajectory_tools import datasets
from trajectory_tools.formats.tfrecord import records


def steps(action, reward=0, discount=1, is_last=1, is_terminal=0, discount_before=1):
    """Two actions, and then a last step with these values."""
    return {
        "observation": [1, 2, 3],
        "action": [1, 1, action],
        "reward": [1, 1, reward],
        "discount": [1, discount_before, discount],
        "is_last": [0, 0, is_last],
        "is_terminal": [0, 0, is_terminal],
    }


RESET = steps(0, discount=0, is_last=0)
ENDED = steps(0, discount=0, is_terminal=1, discount_before=0)


@pytest.mark.parametrize(
    ("episodes", "action_type", "lengths"),
    [
        ([RESET, RESET], np.float32, [2, 2]),
        ([RESET, RESET], np.int64, [2, 2]),
        ([RESET, ENDED, steps(1, is_last=0)], np.float32, [2, 2, 3]),
        ([steps(1, is_last=0), steps(0, is_last=0)], np.float32, [3, 3]),
        ([steps(1), steps(0)], np.int64, [3, 3]),
        ([steps(1), steps(1, discount_before=0)], np.float32, [2, 2]),
        ([steps(0, reward=1), steps(1)], np.float32, [3, 3]),
    ],
)
def test_rlds_last_steps(episodes, action_type, lengths, tmp_path):
    their_rlds(tmp_path, *episodes, action=action_type)
    assert tt.episode_table(tmp_path)["length"].tolist() == lengths
    assert len(whole(tmp_path, tt.Windows(1))[1].ids) == sum(lengths)


def test_a_reset_is_no_termination(tmp_path):
    assert lines_of(their_rlds(tmp_path, RESET, ENDED)) == [
        (2, 2, "truncated"),
        (2, 2, "terminated"),
    ]


@pytest.mark.parametrize(
    ("episodes", "action_type", "evidence"),
    [
        ([ENDED, steps(1, reward=1)], np.float32, "1 last row after a discount of 0.*1 with a rew"),
        ([steps(0), steps(0), steps(1)], np.float32, "2 last rows with an action and a reward of"),
        ([steps(0)] * 10 + [steps(0, reward=1)], np.int64, "10 last rows.*1 with a reward"),
    ],
)
def test_rlds_that_points_both_ways_is_refused(episodes, action_type, evidence, tmp_path):
    their_rlds(tmp_path, *episodes, action=action_type)
    with pytest.raises(ValueError, match=f"{evidence}.*last_rows="):
        tt.load(tmp_path)
    for told, length in (("filler", 2), ("real", 3)):
        assert set(tt.episode_table(tmp_path, last_rows=told)["length"]) == {length}


def test_a_shard_that_points_both_ways_is_refused_however_late_that_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_BYTES", 500)
    rows = stack([one for n in range(9) for one in episode(10 * n, [1, 2], n < 8)])
    rows.reward[-1] = 5
    path = their_shard(tmp_path / "a", rows)
    with pytest.raises(ValueError, match="8 last rows after a discount of 0.*last_rows="):
        tt.load(path)
    assert lines_of(path, last_rows="filler")[-1] == (2, 3, "truncated")
    assert [problem.kind for problem in tt.check(path)] == ["late rewards"]


def test_a_shard_without_a_sign_is_like_the_others_only_if_they_agree(tmp_path):
    unclear, real = stack(episode(0, [1], False)), stack(episode(10, [1], False))
    real.reward[-1] = 5
    their_shard(tmp_path / "a", unclear), their_shard(tmp_path / "b", real)
    assert tt.episode_table(tmp_path)["length"].tolist() == [2, 2]
    their_shard(tmp_path / "c", stack(episode(20, [1], True)))
    with pytest.raises(ValueError, match="/a: cannot tell.*filler in .*/c and real in .*/b"):
        tt.load(tmp_path)


@pytest.mark.parametrize("flag", ["is_first", "is_last"])
def test_flags_inside_a_record_part_its_episodes(flag, tmp_path):
    flags = {"is_first": [1, 0, 0, 1, 0, 0], "is_last": [0, 0, 1, 0, 0, 1]}
    record = {"observation": [1, 2, 3, 11, 12, 13], "action": [1, 1, 0] * 2, flag: flags[flag]}
    their_rlds(tmp_path, record)
    windows = whole(tmp_path, tt.Windows(2))[0].observation.tolist()
    assert windows == [[1, 1], [1, 2], [11, 11], [11, 12]]
    assert len(set(tt.episode_table(tmp_path)["id"])) == 2


REAL_ENDS = [(3, 7, "terminated"), (3, 2, "truncated"), (1, 5, "terminated")]


@pytest.fixture
def real_ends(tmp_path):
    lone = {name: column[-1:] for name, column in steps(1, 5, is_terminal=1).items()}
    return their_rlds(tmp_path / "theirs", steps(1, 5, is_terminal=1), steps(1), lone)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_real_last_actions_survive_episodes_and_add_episode(real_ends, compiled, tmp_path):
    buffer = tt.ReplayBuffer()
    add = tf.function(buffer.add_episode) if compiled else buffer.add_episode
    with tt.TFRecordWriter(tmp_path / "run") as writer:
        for items, info in datasets.single_pass(real_ends, tt.Episodes(), 2).unbatch():
            add(rows := take(items, info.mask))
            writer.add_episode(rows)
    tt.export(buffer, tmp_path / "rlds", format="rlds")
    for source in (real_ends, buffer, tmp_path / "run", tmp_path / "rlds"):
        assert lines_of(source) == REAL_ENDS
        assert len(whole(source, tt.Transitions())[1].ids) == 6


def test_every_view_shows_a_real_last_action_as_an_action(real_ends):
    windows = whole(real_ends, tt.Windows(2))[0]
    assert windows.step_type[:, -1].tolist() == [FIRST, MID, MID, FIRST, MID, MID, FIRST]
    assert windows.next_step_type[:, -1].tolist() == [MID, MID, LAST, MID, MID, LAST, LAST]
    for rows in (whole(real_ends, tt.Rollouts(7))[0], tt.load(real_ends).gather_all()):
        assert lines_of(row_by_row(take(rows, 0))) == REAL_ENDS


def test_from_transitions_invents_no_action():
    states, buffer = np.float32([0, 10, 20]), tt.ReplayBuffer()
    pairs = tt.from_transitions(states, states + 5, states + 1, [1, 2, 3], terminated=[0, 1, 0])
    for i in range(3):
        buffer.add_episode(take(pairs, i))
    assert lines_of(buffer) == [(1, 1, "truncated"), (1, 2, "terminated"), (1, 3, "truncated")]
    assert whole(buffer, tt.Transitions())[0].next_time_step.observation.tolist() == [1, 11, 21]
    assert tt.check(buffer) == []


def test_add_episode_drops_the_padding_of_episodes(real_ends):
    for source in (real_ends, example()):
        buffer, padded = tt.ReplayBuffer(), whole(source, tt.Episodes(6))[0]
        for i in range(len(padded.reward)):
            buffer.add_episode(take(padded, i))
        assert lines_of(buffer) == lines_of(source)
        assert every_item(buffer, tt.Transitions()) == every_item(source, tt.Transitions())


def test_discounts_that_are_all_zero_are_no_sign(tmp_path):
    long = steps(1, discount=0) | {"discount": [0, 0, 0]}
    their_rlds(tmp_path, long, {name: column[1:] for name, column in long.items()})
    assert tt.episode_table(tmp_path)["length"].tolist() == [3, 2]
