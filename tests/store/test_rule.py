"""Where episodes start and end, by every route that rows can take."""

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.their_files import their_shard
from tests.twin import (
    FIRST,
    LAST,
    MID,
    episode,
    every_item,
    example,
    lines_of,
    row,
    row_by_row,
    stack,
    whole,
)

WITHOUT_BOUNDARIES = [episode(10 * n, [1, 1, 1], n != 2)[:-1] for n in range(5)]


@pytest.mark.parametrize("flushes", [False, True])
def test_episodes_without_boundary_rows_count_the_same_everywhere(flushes, tmp_path):
    with tt.TFRecordWriter(tmp_path, shard_bytes=700) as writer:
        for rows in WITHOUT_BOUNDARIES:
            for one in rows:
                writer(one)
            if flushes:
                writer.flush()
    buffer = row_by_row(stack([one for rows in WITHOUT_BOUNDARIES for one in rows]))
    expected = [(3, 3, "truncated" if n == 2 else "terminated") for n in range(5)]
    for source in (buffer, tmp_path, tt.load(tmp_path)):
        assert lines_of(source) == expected
        assert len(every_item(source, tt.Episodes(3))) == 5
        assert [(p.kind, p.count) for p in tt.check(source)] == [("final observation", 5)]
    assert len(every_item(tmp_path, tt.Episodes(3), batch_size=1, memory_budget=1000)) == 5


def test_a_boundary_row_that_comes_after_all_joins_its_episode(tmp_path):
    buffer = tt.ReplayBuffer()
    with tt.TFRecordWriter(tmp_path) as writer:
        for one in [*WITHOUT_BOUNDARIES[0], *episode(50, [1, 2], False), *episode(60, [4], True)]:
            buffer.add_row(one)
            writer(one)
            writer.flush()
            if len(buffer) > 3:
                buffer.sample(tt.Transitions(), 1), buffer.sample(tt.Episodes(), 1)
    for source in (buffer, tmp_path):
        assert lines_of(source) == [(3, 3, "terminated"), (2, 3, "truncated"), (1, 4, "terminated")]
        after = whole(source, tt.Transitions())[0].next_time_step
        assert after.observation.tolist() == [1, 2, 2, 51, 52, 61]


@pytest.mark.parametrize("route", ["buffer", "writer", "their shard"])
@pytest.mark.parametrize(("promised", "found"), [(LAST, MID), (MID, LAST), (FIRST, LAST)])
def test_a_row_that_contradicts_the_one_before_is_not_joined_to_it(
    promised, found, route, tmp_path
):
    rest = [row(MID, 50, LAST), row(LAST, 51, FIRST)][found == LAST :]
    rows = [*episode(90, [1], False), row(FIRST, 0, MID), row(MID, 1, promised), *rest]
    source = row_by_row(stack(rows))
    if route == "their shard":
        source = their_shard(tmp_path / "a", stack(rows))
    elif route == "writer":
        with tt.TFRecordWriter(source := tmp_path) as writer:
            for one in rows:
                writer(one)
    step, _, after = whole(source, tt.Transitions())[0]
    assert (after.observation == step.observation + 1).all() and 0 in step.observation
    assert len(set(tt.episode_table(source)["id"])) == 3
    assert "step types" in [problem.kind for problem in tt.check(source)]


def test_an_episode_that_contradicts_itself_is_refused():
    rows, buffer = stack(episode(0, [1, 1, 1], True)), tt.ReplayBuffer()
    rows.next_step_type[1] = LAST
    with pytest.raises(ValueError, match="row 1 has LAST, but the step type of row 2 is MID"):
        buffer.add_episode(rows)
    assert len(buffer) == 0


@pytest.mark.parametrize("value", [3, -1, 256, 257])
@pytest.mark.parametrize("field", ["step_type", "next_step_type"])
def test_illegal_step_types_are_refused(field, value, tmp_path):
    rows, buffer = stack(episode(0, [1], True)), tt.ReplayBuffer(agent="scout")
    getattr(rows, field)[1] = value
    with tt.TFRecordWriter(tmp_path / "run") as writer:
        for add in (buffer.add_batch, buffer.add_episode, writer.add_batch, writer.add_episode):
            with pytest.raises(ValueError, match=f"agent .*'{field}': expected 0.*found {value}"):
                add(rows)
    assert len(buffer) == 0
    path = their_shard(tmp_path / "a", rows)
    with pytest.raises(ValueError, match=f"/a: field '{field}'"):
        tt.load(path)
    assert "not FIRST, MID or LAST" in str(tt.check(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "discount_of",
    [
        *(np.dtype(dtype).type for dtype in ("f2", "f4", "f8")),
        lambda values: np.stack([values, values], axis=1),
        lambda values: {"a": values, "b": np.float64(values)},
        lambda values: np.asarray(tf.cast(values, tf.bfloat16)),
    ],
)
def test_a_discount_of_minus_zero_terminates(discount_of, tmp_path):
    rows, buffer = stack(episode(0, [1, 1], True)), tt.ReplayBuffer()
    rows.discount[1] = -0.0
    buffer.add_episode(rows._replace(discount=discount_of(rows.discount)))
    tt.export(buffer, tmp_path)
    for source in (buffer, tmp_path):
        assert lines_of(source) == [(2, 2, "terminated")]
        assert len(whole(source, tt.Steps(4))[1].ids) == 2


def test_next_step_types_that_were_never_filled_in_cut_nothing(tmp_path):
    rows = stack(episode(10, [1, 2], True) + episode(20, [3, 4, 5], False))
    path = their_shard(tmp_path / "a", rows._replace(next_step_type=0 * rows.next_step_type))
    assert every_item(path, tt.Episodes(4)) == every_item(example(), tt.Episodes(4))


@pytest.mark.parametrize("promised", [MID, FIRST])
def test_another_programs_file_has_the_episodes_of_a_buffer(promised, tmp_path):
    rows = stack(episode(0, [1] * 4, True)[:-1] + episode(10, [1, 1], True)[:-1])
    rows.next_step_type[1], rows.discount[1] = promised, promised == FIRST
    assert lines_of(their_shard(tmp_path / "a", rows))[0] == lines_of(row_by_row(rows))[0]
