import gzip
import shutil
import struct

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.their_files import their_shard
from tests.twin import (
    FIRST,
    LAST,
    MID,
    all_rows,
    assert_same,
    episode,
    every_item,
    example,
    stack,
    whole,
)
from trajectory_tools import datasets
from trajectory_tools.bridge.internals import StructuredValue
from trajectory_tools.formats.tfrecord import records, sidecar
from trajectory_tools.schema.specs import Layout

pytestmark = pytest.mark.slow

ROWS = stack(episode(10, [1, 2], True) + episode(20, [3, 4, 5], False))


def transitions(source, view=tt.Transitions(), **options):  # noqa: B008
    step, _, after = whole(source, view, **options)[0]
    assert (step.step_type != LAST).all()
    return list(zip(step.observation, after.observation, after.reward, after.discount))


@pytest.mark.parametrize(
    ("name", "rows", "episodes", "rewards", "actions", "steps"),
    [
        ("tfa-ibc-door", 1700, 11, 2634.834, -3501.391, 1694),
        ("tfa-ibc-pen", 5000, 50, 158157.640, -6044.775, 4950),
        ("tfa-antmaze", 18, 11, 11, None, 18),
    ],
)
def test_real_files_with_real_last_rows(real_data, name, rows, episodes, rewards, actions, steps):
    path = real_data / name
    assert len(tt.load(path)) == rows
    for items in (all_rows(path), whole(path, tt.Windows(1))[0]):
        assert items.reward.size == rows
        assert items.reward.sum(dtype=float) == pytest.approx(rewards, abs=1e-3)
        assert actions is None or items.action.sum(dtype=float) == pytest.approx(actions, abs=1e-3)
    assert whole(path, tt.Episodes())[1].mask.sum(axis=1).size == episodes
    assert len(whole(path, tt.Transitions())[1].ids) == steps
    view = tt.Transitions(3, 0.5, 2)
    assert sorted(every_item(path, view, 500, memory_budget=200_000)) == sorted(
        every_item(path, view, 500)
    )


def test_the_real_cut_file(real_data):
    path = real_data / "tfa-ibc-push-truncated"
    for read in (tt.load, datasets.rows, tt.check):
        with pytest.raises(
            ValueError, match=r"oracle_push_0.tfrecord.*2,?467 good rows.*salvage=True"
        ):
            read(path)
    with pytest.warns(UserWarning, match="damaged"):
        files = tt.Files(path, salvage=True)
    assert len(tt.load(files)) == 2467
    assert all_rows(files).reward.sum(dtype=float) == pytest.approx(1144.537, abs=1e-3)
    assert len(whole(files, tt.Episodes())[1].ids) == 46
    assert len(whole(files, tt.Windows(2))[1].ids) == 2467 - 46


def test_real_last_rows_keep_their_reward_and_invent_nothing(tmp_path):
    rows = stack(episode(10, [1, 2, 0], False) + episode(20, [3, 4, 0], False))
    rows.reward[[3, 7]], rows.discount[3] = [8, 9], 0
    path = their_shard(tmp_path / "a", rows)
    assert transitions(path, tt.Transitions(2, 0.5)) == [
        (10, 12, 2, 0.5), (11, 13, 2, 0.5), (12, 13, 4, 0), (13, 13, 8, 0),
        (20, 22, 5, 0.5), (21, 23, 4, 0.5), (22, 23, 0, 1),
    ]  # fmt: skip
    pairs = whole(path, tt.Steps(2))[0]
    assert pairs.step_type[2:4].tolist() == [[MID, MID], [MID, LAST]]
    assert pairs.reward[:, 0].tolist() == [1, 2, 0, 8, 3, 4, 0]
    tt.export(path, tmp_path / "again")
    assert transitions(tmp_path / "again") == transitions(path)
    assert len(whole(path, tt.Windows(1), last_rows="filler")[1].ids) == 6


def test_shards_are_read_in_natural_order_and_joined(tmp_path):
    their_shard(tmp_path / "é 2.tfrecord", ROWS, slice(5))
    their_shard(tmp_path / "é 10.tfrecord", ROWS, slice(5, None))
    expected = every_item(example(), tt.Windows(3))
    for source in (tmp_path, tmp_path / "é *", [tmp_path / f"é {i}.tfrecord" for i in (2, 10)]):
        assert every_item(source, tt.Windows(3)) == expected
    assert_same(all_rows(tmp_path), ROWS)


def test_gzip_needs_no_option(tmp_path):
    path = their_shard(tmp_path / "a.tfrecord", ROWS)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert_same(all_rows(path), ROWS)
    assert transitions(path) == transitions(example())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="gzip stream is cut"):
        tt.load(path)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 1, 3, 0, 2]])
def test_transition_records_keep_every_next_observation(order, tmp_path):
    items = whole(example(), tt.Transitions())[0]
    for shard, which in enumerate((order[:3], order[3:])):
        their_shard(tmp_path / f"{shard}.tfrecord", items, which)
    assert sorted(transitions(tmp_path)) == transitions(example())


@pytest.mark.parametrize("form", ["absent", "zeros", "dict"])
def test_episodes_are_found_without_step_types(form, tmp_path):
    rows = stack(episode(10, [1, 2], True)[:-1] + episode(20, [3], True)[:-1])
    blank = np.zeros(3, np.int32) if form == "zeros" else ()
    rows = rows._replace(step_type=blank, next_step_type=blank)
    if form == "dict":
        rows = {
            name: getattr(rows, name) for name in ("observation", "action", "reward", "discount")
        }
    path = their_shard(tmp_path / "a", rows)
    assert transitions(path) == [(10, 11, 1, 1), (11, 11, 2, 0), (20, 20, 3, 0)]
    assert whole(path, tt.Windows(2))[0].step_type.tolist() == [
        [FIRST] * 2,
        [FIRST, MID],
        [FIRST] * 2,
    ]


def test_a_missing_first_never_joins_episodes(tmp_path):
    rows = stack(episode(10, [1, 2], True) + episode(20, [3, 4, 5], False))
    rows.step_type[3] = MID
    path = their_shard(tmp_path / "a", rows)
    assert every_item(path, tt.Windows(3)) == every_item(example(), tt.Windows(3))
    assert [(p.row, p.kind) for p in tt.check(path)] == [(3, "step types")]


def test_faults_name_the_file_and_the_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder matches.*nothing"):
        tt.load(tmp_path / "nothing*")
    with pytest.raises(FileNotFoundError, match="holds no experience"):
        tt.load(tmp_path)
    their_shard(tmp_path / "a.tfrecord", ROWS)
    other = their_shard(tmp_path / "b.tfrecord", ROWS._replace(action=ROWS.observation))
    with pytest.raises(ValueError, match=r"b.tfrecord has another spec.*'action'"):
        tt.load(tmp_path)
    shutil.copy(tmp_path / "a.tfrecord.spec", f"{other}.spec")
    with pytest.raises(ValueError, match="b.tfrecord: its records do not match"):
        tt.load(tmp_path)
    (tmp_path / "b.tfrecord.spec").unlink()
    with pytest.raises(FileNotFoundError, match="b.tfrecord.spec is missing"):
        tt.load(tmp_path)


def test_a_bad_checksum_is_found_on_every_route(tmp_path):
    tt.export(example(), tmp_path)
    (shard,) = tmp_path.glob("*/*.tfrecord")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    for read, good in ((tt.load, 3), (all_rows, "at least 0")):
        with pytest.raises(Exception, match=f"{shard.name}.*checksum.*{good} good rows"):
            read(tmp_path)
    with pytest.warns(UserWarning, match="damaged"):
        assert len(tt.load(tmp_path, salvage=True)) == 3


def test_absurd_claims_are_refused(tmp_path):
    path = their_shard(tmp_path / "a", ROWS)
    good = path.read_bytes()
    path.write_bytes(records._header(1 << 50) + b"data")
    with pytest.raises(ValueError, match="over the limit"):
        tt.load(path)
    path.write_bytes(good)
    deep = node = StructuredValue()
    for _ in range(40):
        node = node.tuple_value.values.add()
    huge, large = (
        sidecar.encode(Layout.of(ROWS).spec._replace(observation=tf.TensorSpec([size])))
        for size in (1 << 40, 1 << 27)
    )
    for spec, message in (
        (deep.SerializeToString(), "limit"),
        (huge, "limit"),
        (large, "too short"),
    ):
        (tmp_path / "a.spec").write_bytes(records.frame([spec]))
        with pytest.raises(ValueError, match=message):
            tt.load(path)


def test_fuzzed_records_give_a_clean_prefix_or_a_clear_error(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "a"
    payloads = [random.bytes(random.integers(40)) for _ in range(20)]
    for trial in range(1500):
        data = bytearray(records.frame(payloads))
        data = bytearray(gzip.compress(data)) if trial % 3 == 0 else data
        at = random.integers(len(data))
        data[at : at + random.integers(12)] = [random.bytes(3), b"", struct.pack("<q", -16)][
            trial % 4 % 3
        ]
        path.write_bytes(data)
        found = []
        try:
            for chunk in records.read(str(path)):
                found += chunk
        except records.DamagedFile as damage:
            assert damage.good == len(found)
        assert found == payloads[: len(found)]


def test_fuzzed_specs_give_a_layout_or_a_value_error():
    random, refused = np.random.default_rng(0), 0
    spec = example().data_spec._replace(
        action={"a": (sidecar.Spec((2,), np.dtype("f4"), [0, 1], 2),)}
    )
    good = sidecar.encode(spec)
    for _ in range(3000):
        data = bytearray(good)
        for at in random.integers(len(data), size=2):
            data[at] = random.integers(256)
        try:
            assert sidecar.decode(bytes(data)).specs
        except ValueError:
            refused += 1
    assert 0 < refused < 3000


def test_shards_are_never_joined_across_a_gap(tmp_path):
    rows = stack(episode(0, [1] * 11, True))
    paths = [
        their_shard(tmp_path / f"{i}.tfrecord", rows, slice(4 * i, 4 * i + 4)) for i in range(3)
    ]
    assert len(transitions(paths)) == 11
    assert [pair[0] for pair in transitions(paths[::2])] == [0, 1, 2, 8, 9, 10]
    paths[0].write_bytes(paths[0].read_bytes()[:-9])
    with pytest.warns(UserWarning, match="damaged"):
        assert all(b == a + 1 for a, b, *_ in transitions(tmp_path, salvage=True))
    skipped = their_shard(tmp_path / "skipped", ROWS, [0, 1, 4, 5, 6])
    assert [pair[0] for pair in transitions(skipped)] == [10, 21, 22]


def test_a_termination_on_the_filler_row_moves_to_its_action(tmp_path):
    rows = stack(episode(10, [1, 2], False) + episode(20, [3, 4, 5], False))
    rows.action[rows.step_type == LAST], rows.discount[2] = 0, 0
    assert transitions(their_shard(tmp_path / "a", rows)) == transitions(example())
