"""`select`, and parts as sources."""

import itertools

import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.parts import numbered, numbers_in, team
from tests.twin import all_rows, assert_same, episode, every_item, lines_of, stack, whole
from trajectory_tools import datasets
from trajectory_tools.formats import cache

VIEWS = [tt.Transitions(2, gamma=0.5, history=2), tt.Episodes(8)]


def is_long(table):
    return table["length"] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("way", ["buffer", "loaded", "indexed", "streamed"])
def test_a_selection_has_the_twins_items_of_its_episodes(way, tmp_path):
    source, slow, _ = twin.filled(0, capacity=150, lanes=2, ticks=100)
    if way != "buffer":
        tt.export(source, tmp_path, compression="gzip" if way == "streamed" else None)
        source = tmp_path
    options = {"indexed": {"memory_budget": 0}, "streamed": {"memory_budget": 9000}}.get(way, {})
    lines = list(slow.table())
    pieces = [rows for rows, line in zip(slow.pieces(), lines) if line[0] >= 3]
    slow.pieces = lambda: pieces
    part = datasets.select(source, is_long)
    assert lines_of(part) == [line for line in lines if line[0] >= 3]
    for view in VIEWS:
        assert sorted(every_item(part, view, **options)) == sorted(slow.items(view))
    assert all_rows(part).observation.tolist() == [r.observation for p in pieces for r in p]
    assert tt.load(part).capacity == sum(map(len, pieces))


@pytest.mark.parametrize(
    "format",
    ["tfrecord", *(pytest.param(one, marks=pytest.mark.slow) for one in ("rlds", "minari"))],
)
def test_exports_and_loads_never_join_across_a_gap(format, tmp_path):
    part = datasets.select(numbered(8), lambda t: np.isin(t["metadata/number"], [1, 2, 4, 7]))
    with pytest.raises(ValueError, match=r"Rollouts.*tt\.load"):
        datasets.sample(part, tt.Rollouts(2), 2)
    tt.export(part, tmp_path, format=format)
    for copy in (tmp_path, tt.load(part)):
        assert tt.episode_table(copy)["metadata/number"].tolist() == [1, 2, 4, 7]
        assert lines_of(copy) == lines_of(part) and tt.check(copy) == tt.check(part) == []
        pairs = (whole(copy, tt.Rollouts(2))[0].observation // 100).tolist()
        assert [pair for pair in pairs if pair[0] != pair[1]] == [[1, 2]]


@pytest.mark.slow
def test_gaps_cost_an_rlds_export_no_shards(tmp_path):
    part = datasets.select(numbered(200), lambda table: table["metadata/number"] % 2 == 0)
    tt.export(part, tmp_path, format="rlds")
    assert len(list(tmp_path.glob("*.tfrecord*"))) <= 16
    pairs = whole(tmp_path, tt.Rollouts(2))[0].observation // 100
    assert (pairs[:, 0] == pairs[:, 1]).all() and len(np.unique(pairs)) == 100


def test_a_selection_of_a_buffer_keeps_its_ids_and_priorities_and_gets_no_new_episode():
    buffer = numbered(6, capacity=20, priorities=tt.Prioritized(alpha=1))
    part = datasets.select(buffer, lambda table: table["total_reward"] >= 6)
    items, info = whole(part, tt.Windows(1))
    assert items.observation[:, 0].tolist() == [200, 201, 202, 400, 401, 500, 501, 502]
    buffer.update_priorities(info.ids, [0, 0, 0, 3, 0, 0, 1, 0])
    items, info = next(datasets.sample(part, tt.Windows(1), 100, 0).as_numpy_iterator())
    found = set(zip(items.observation[:, 0].tolist(), info.probabilities.tolist()))
    assert found == {(400, 0.75), (501, 0.25)}
    for number in range(6, 9):  # They evict the episodes up to 2.
        buffer.add_episode(stack(episode(100 * number, [9, 9, 9], True)))
    assert numbers_in(part) == [4, 5] and len(tt.load(part)) == 7


def test_a_selection_of_files_uses_their_cached_index_and_table(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_KEEPING_BYTES", 0)
    tt.export(numbered(6), tmp_path)
    numbers_in(tmp_path, memory_budget=0)
    monkeypatch.setattr(cache, "Draft", None)
    assert numbers_in(datasets.select(tmp_path, is_long), memory_budget=0) == [2, 5]


def test_parts_nest_in_any_order(tmp_path):
    tt.export(numbered(24), tmp_path)
    steps = [
        lambda source: datasets.select(source, lambda table: table["metadata/number"] >= 6),
        lambda source: datasets.map_episodes(source, lambda e: e._replace(reward=-e.reward)),
        lambda source: datasets.split(source, 0.25)[0],
    ]
    expected = [number for number in numbers_in(steps[2](tmp_path)) if number >= 6]
    for source in (tmp_path, tt.load(tmp_path)):
        for first, second, third in itertools.permutations(steps):
            part = third(second(first(source)))
            rewards = tt.episode_table(part)["total_reward"].tolist()
            assert rewards == [-number * (1 + number % 3) for number in expected]
        assert numbers_in(part) == expected
        assert datasets.statistics(part).min.reward == -max(expected)
        again = datasets.split(steps[1](steps[2](source)), 0.25)[1]
        assert 2 <= len(numbers_in(again)) <= 7


@pytest.mark.slow
def test_the_plots_find_a_parts_own_rows():
    part = datasets.select(numbered(9), is_long)
    assert tt.plots.returns(part).axes[0].lines[0].get_ydata().tolist() == [6, 15, 24]
    titles = [axes.get_title() for axes in tt.plots.window(part, 2, episode=1, step=0).axes]
    assert titles == ["row 3\nLAST", "row 4\nFIRST", "row 4\nFIRST", "row 4\nFIRST"]


@pytest.mark.slow
def test_several_agents_have_one_table_and_stay_together(tmp_path):
    buffers, tables = team(), []

    def every_other(table):
        tables.append(table)
        return (np.arange(6) % 2 == 0) & (table["b"]["length"] == 2)

    part = datasets.select(buffers, every_other)
    (table,) = tables
    assert table["total_reward"].tolist() == [22] * 6 and table["length"].tolist() == [4] * 6
    assert table["b"]["total_reward"].tolist() == [12] * 6
    assert set(table["ending"]) == {"terminated"}
    tt.export(part, tmp_path)
    every = whole(buffers, tt.Transitions(), aligned=True)[0]
    for source in (part, tmp_path, tt.load(part)):
        items, info = whole(source, tt.Transitions(), aligned=True)
        assert_same(items, twin.take(every, np.arange(24) // 4 % 2 == 0))
        assert info["b"].present.tolist() == [False, True, True, False] * 3


@pytest.mark.slow
def test_an_agent_without_rows_in_an_episode_is_absent_from_its_line():
    tables = []
    datasets.select(team(capacity=10), lambda t: tables.append(t) or t["length"] > 0)
    order = tables[0]["id"].argsort()
    assert tables[0]["ending"][order].tolist() == ["cut", "cut", "terminated", "terminated"]
    assert tables[0]["a"]["ending"][order].tolist() == ["absent"] * 2 + ["terminated"] * 2
    np.testing.assert_array_equal(tables[0]["a"]["total_reward"][order], [np.nan, np.nan, 10, 10])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda table: [True], r"bool\[3\].*found bool\[1\]"),
        (lambda table: True, r"found bool\[\]"),
        (lambda table: np.argsort(table["length"]), r"found int64\[3\].*indices"),
        (lambda table: None, "found NoneType"),
        (lambda table: table["length"] > 9, "empty.*3 episodes"),
    ],
)
def test_what_is_no_mask_or_keeps_nothing_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        datasets.select(numbered(3), function)


def test_a_part_never_replaces_its_own_files(tmp_path):
    tt.export(numbered(6), tmp_path / "run")
    for path in (tmp_path, tmp_path / "run"):
        for part in (datasets.select(path, is_long), datasets.map_episodes(path, lambda e: e)):
            with pytest.raises(FileExistsError, match="would lose what was left out"):
                tt.export(part, tmp_path / "run", overwrite=True)
    assert numbers_in(tmp_path / "run") == list(range(6))
