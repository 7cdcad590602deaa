import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.twin import assert_same, lines_of, whole
from trajectory_tools.sources import arrays

SEEN, NEXT = np.int64([10, 11, 20, 21, 22]), np.int64([11, 12, 21, 22, 23])
ACTIONS, REWARDS = np.float32(SEEN + 0.5), np.float32([1, 2, 3, 4, 5])
TERMINALS = np.array([False, True, False, False, False])


def transitions(source):
    step, action, after = whole(source, tt.Transitions())[0]
    columns = step.observation, action.action, after.reward, after.discount, after.observation
    return list(zip(*(column.tolist() for column in columns)))


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, tf.constant])
@pytest.mark.parametrize("flags", [TERMINALS, np.float32(TERMINALS)[:, None]])
def test_the_stream_of_the_manual(convert, flags):
    buffer = tt.from_arrays(
        convert(SEEN),
        ACTIONS,
        convert(REWARDS[:, None]),
        terminals=convert(flags),
        next_observations=convert(NEXT),
    )
    expected = twin.all_rows(twin.example())
    expected = expected._replace(action=expected.action * (expected.step_type != twin.LAST))
    assert_same(twin.all_rows(buffer), expected)
    assert (buffer.capacity, tt.check(buffer)) == (7, [])


@pytest.mark.parametrize("has_next", [False, True])
def test_random_episodes_give_the_transitions_of_a_plain_loop(has_next, monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 500)
    random = np.random.default_rng(0)
    terminals, timeouts = random.random((2, 300)) < 0.2
    is_last = np.append((terminals | timeouts)[:-1], True)
    seen = np.arange(300) + 1000 * np.append(0, np.cumsum(is_last)[:-1])
    rewards = np.float32(random.integers(9, size=300))
    buffer = tt.from_arrays(
        seen,
        -seen,
        rewards,
        terminals=terminals,
        timeouts=timeouts,
        next_observations=seen + 1 if has_next else None,
    )
    expected = [
        (seen[i], -seen[i], rewards[i], 1 - terminals[i], seen[i] + 1)
        for i in range(300)
        if has_next or terminals[i] or not is_last[i]
    ]
    found = transitions(buffer)
    assert [one[:4] for one in found] == [one[:4] for one in expected]
    assert [one for one in found if has_next or one[3]] == [e for e in expected if has_next or e[3]]
    assert whole(buffer, tt.Windows(1))[0].action[:, 0].tolist() == (-seen).tolist()
    table = tt.episode_table(buffer)
    assert np.cumsum(table["length"]).tolist() == (np.flatnonzero(is_last) + 1).tolist()
    assert (table["ending"] == np.where(terminals[is_last], "terminated", "truncated")).all()
    assert len(set(table["id"])) == is_last.sum()


def test_episode_ends_and_missing_rewards():
    buffer = tt.from_arrays(SEEN, ACTIONS, episode_ends=[1, 2, 5])
    assert tt.episode_table(buffer)["length"].tolist() == [1, 1, 3]
    assert [(one[0], one[4]) for one in transitions(buffer)] == [(20, 21), (21, 22)]
    assert np.isnan(whole(buffer, tt.Windows(1))[0].reward).all()


def test_nests_keep_their_names_and_dtypes():
    def nest(seen):
        words = [f"at {one}" for one in seen]
        return {"word": words, "arm": (seen.astype(">f8"), {"is_odd": seen % 2 == 1})}

    following = dict(reversed(nest(NEXT).items()))
    actions = {"push": ACTIONS}
    buffer = tt.from_arrays(nest(SEEN), actions, terminals=TERMINALS, next_observations=following)
    rows, seen = twin.all_rows(buffer), np.int64([10, 11, 12, 20, 21, 22, 23])
    words = np.array([b"at %d" % one for one in seen], object)
    assert_same(rows.observation, {"word": words, "arm": (seen * 1.0, {"is_odd": seen % 2 == 1})})
    assert rows.action["push"].tolist() == [10.5, 11.5, 0, 20.5, 21.5, 22.5, 0]


def test_a_jump_ends_an_episode_and_keeps_its_next_observation():
    with pytest.warns(UserWarning, match="after 1 action that no flag.*index 1"):
        buffer = tt.from_arrays(SEEN, ACTIONS, REWARDS, next_observations=NEXT)
    assert lines_of(buffer) == [(2, 3, "truncated"), (3, 12, "truncated")]
    assert [one[4] for one in transitions(buffer)] == NEXT.tolist()


@pytest.mark.filterwarnings("error")
def test_nan_and_lower_precision_are_no_jump():
    seen = np.array([0.1, np.nan, 0.3, 0.4])
    buffer = tt.from_arrays(seen[:-1], [1, 2, 3], next_observations=np.float32(seen[1:]))
    assert tt.episode_table(buffer)["length"].tolist() == [3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.arange(6)}, "observations: expected 5 entries.*found 6"),
        ({"observations": {"a": SEEN, "b": SEEN[1:]}}, "observations/b: expected 5"),
        ({"observations": [{"a": 1}] * 5}, "not a list of dicts"),
        ({"observations": [[1], [1, 2], [], [], []]}, "observations: .*one shape"),
        ({"actions": (1, 2, 3, 4, 5)}, "actions/0: .*tuple"),
        ({"actions": []}, "actions: expected one entry"),
        ({"actions": None}, "actions: expected at least one"),
        ({"rewards": REWARDS[1:]}, "rewards: expected 5"),
        ({"rewards": list("abcde")}, "rewards: expected real numbers"),
        ({"terminals": [1, 4]}, r"terminals: expected the shape \(5,\)"),
        ({"timeouts": [0, 0.99, 0, 0, 0]}, "timeouts: expected 0 or 1, found 0.99 at index 1"),
        ({"terminals": [0, np.nan, 0, 0, 0]}, "terminals: expected 0 or 1"),
        ({"episode_ends": np.uint8([3, 2, 5])}, "rise.*found 2 at index 1"),
        ({"episode_ends": [0, 2, 5]}, "rise.*found 0"),
        ({"episode_ends": [1, 4]}, "the last to be 5.*found 4"),
        ({"episode_ends": [2, 6]}, "the last to be 5.*found 6"),
        ({"episode_ends": [2.5, 5]}, "whole numbers"),
        ({"episode_ends": TERMINALS}, "whole numbers"),
        ({"next_observations": NEXT[:, None]}, r"expected int64\[\].*found int64\[1\]"),
        ({"next_observations": NEXT + 0.5}, "expected int64.*found float64"),
        ({"next_observations": {"a": NEXT}}, "next_observations: expected one array"),
    ],
)
def test_what_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        tt.from_arrays(**{"observations": SEEN, "actions": ACTIONS} | change)
