from pathlib import Path

import numpy as np
import pytest

import trajectory_tools as tt
from tests import toys, twin
from tests.their_files import their_shard
from tests.twin import episode, example, lines_of, stack, whole
from trajectory_tools import collectors, datasets
from trajectory_tools.cli import inspecting
from trajectory_tools.formats.tfrecord import records


@pytest.mark.parametrize("seed", range(6))
def test_buffers_and_files_give_the_twins_table(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_BYTES", [300, 1 << 20][seed % 2])
    buffer, slow, _ = twin.filled(seed, capacity=30 + 17 * seed, lanes=1 + seed % 3, ticks=90)
    tt.export(buffer, tmp_path, shard_bytes=1500)
    table = tt.episode_table(buffer)
    assert lines_of(buffer) == list(slow.table())
    assert len(set(table["id"])) == len(table["id"])
    for source in (tmp_path, tt.load(tmp_path)):
        twin.assert_same(tt.episode_table(source), table)
    returns = table["total_reward"][np.isin(table["ending"], ["terminated", "truncated"])]
    assert returns.tolist() == whole(buffer, tt.Episodes())[0].reward.sum(axis=1).tolist()
    assert len(returns) == inspecting.report(tt.Files(tmp_path))["episodes"]


def test_the_table_agrees_with_the_driver():
    buffers = tt.AgentBuffers()
    env = collectors.make_env(toys.Shifts, 3)
    result = collectors.MultiAgentDriver(env, None, buffers, seed=0).run(steps=42)
    tables = tt.episode_table(buffers)
    assert list(tables) == ["a", "b", ("late", 1)]
    assert tables["a"]["ending"].tolist() == (["terminated"] * 3 + ["open"]) * 3
    for agent, table in tables.items():
        found = sorted(zip(table["id"], table["total_reward"]))[:9]
        assert found == sorted((one.id, one.returns[agent]) for one in result.finished)


@pytest.mark.parametrize("by_driver", [False, True])
def test_appended_runs_have_their_own_ids_and_keep_their_order(by_driver, tmp_path):
    ids = []
    for length in range(1, 6):
        with tt.TFRecordWriter(tmp_path) as writer:
            if by_driver:
                env = toys.Counter(lambda *_, length=length: length)
                collectors.MultiAgentDriver(env, observers=[writer], seed=0).run(episodes=1)
            else:
                writer.add_episode(stack(episode(0, [1] * length, True)))
        table = tt.episode_table(tmp_path)
        assert table["id"].tolist()[:-1] == ids
        ids = table["id"].tolist()
    assert (table["length"].tolist(), len(set(ids))) == ([1, 2, 3, 4, 5], 5)


def test_exports_that_are_read_together_have_their_own_ids(tmp_path):
    old = Path(__file__).parent.parent / "fixtures/version1/gzip"
    for name in "ab":
        tt.export(example(), tmp_path / name)
    assert len(set(tt.episode_table(tmp_path)["id"])) == 4
    ids = tt.episode_table(old)["id"]
    assert len(set(ids)) == len(ids) > 1


def test_an_empty_buffer_has_an_empty_table():
    table = tt.episode_table(tt.ReplayBuffer(example().data_spec))
    assert {name: len(column) for name, column in table.items()} == dict.fromkeys(
        ["id", "length", "total_reward", "ending"], 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "endings", "actions", "reward"),
    [
        ("tfa-ibc-door", {"terminated": 5, "truncated": 6}, 1700, 2634.834),
        ("tfa-ibc-pen", {"truncated": 50}, 5000, 158157.640),
        ("tfa-antmaze", {"terminated": 11}, 18, 11),
        ("minari-door-human", {"truncated": 25}, 6729, 20070.331),
    ],
)
def test_real_data(real_data, name, endings, actions, reward):
    table = tt.episode_table(real_data / name)
    assert dict(zip(*np.unique(table["ending"], return_counts=True))) == endings
    assert table["length"].sum() == actions
    assert table["total_reward"].sum() == pytest.approx(reward, abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*Minari export")
@pytest.mark.parametrize("format", ["rlds", "minari"])
def test_cut_and_open_episodes_stay_so_in_exports_and_parts(format, tmp_path):
    rows = episode(0, [1] * 4, True)
    buffer = twin.row_by_row(stack([*rows[:2], *rows, *rows[:3], *rows[:2]]))
    assert [ending for *_, ending in lines_of(buffer)] == ["cut", "terminated", "cut", "open"]
    tt.export(buffer, tmp_path, format=format)
    assert lines_of(tmp_path) == lines_of(buffer)
    train, validation = datasets.split(buffer, 0.5)
    assert sorted(lines_of(train) + lines_of(validation)) == sorted(lines_of(buffer))


def test_a_shard_that_completes_an_episode_moves_no_later_id(tmp_path):
    rows = stack([one for start in (0, 10, 20) for one in episode(start, [1, 1], True)])
    their_shard(tmp_path / "a2.tfrecord", rows, slice(1, None))
    before = tt.episode_table(tmp_path)["id"].tolist()
    their_shard(tmp_path / "a1.tfrecord", rows, slice(1))
    assert tt.episode_table(tmp_path)["id"].tolist()[1:] == before[1:]
