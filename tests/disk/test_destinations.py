"""Where a write may go, what it may remove, and who else may be writing."""

import collections
import contextlib
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import optree
import pytest

import trajectory_tools as tt
from tests.faults import intercepted, killed_states, numbered, observed, plant, rows_of, tree
from tests.twin import episode, stack, whole
from trajectory_tools.disk import claims, commit, filesystem
from trajectory_tools.formats.tfrecord import manifest

pytestmark = pytest.mark.slow

FORMATS = ["tfrecord", "rlds", "minari"]
MINE = {"train.py": b"1", "agent/notes.txt": b"2", "a/plot.png": b"3", "data/raw.csv": b"4"}
PLACES = pytest.mark.parametrize("place", ["{}/run", "ram://{}/run", "file://{}/run"])
fork = multiprocessing.get_context("fork")


def rows(start):
    return stack(episode(start, [1, 2], True))


@pytest.mark.parametrize("new", FORMATS)
@pytest.mark.parametrize("old", FORMATS)
def test_overwrite_removes_the_old_dataset_and_nothing_else(tmp_path, old, new):
    folder = plant(MINE, tmp_path / "project")
    tt.export({"a": numbered(10), "data": numbered(20)}, folder, format=old)
    with pytest.raises(FileExistsError, match=f"as {old}.*overwrite=True"):
        tt.export(numbered(30), folder, format=new)
    assert observed(folder) == rows_of(10, 20)
    tt.export(numbered(30), folder, format=new, overwrite=True)
    tt.export(numbered(30), plant(MINE, tmp_path / "fresh"), format=new)
    assert observed(folder) == rows_of(30)
    assert MINE.items() <= tree(folder).items()
    assert len(tree(folder)) == len(tree(tmp_path / "fresh"))


@pytest.mark.parametrize("new", FORMATS)
@pytest.mark.parametrize("old", FORMATS)
def test_a_dataset_further_down_is_never_hidden_or_replaced(tmp_path, old, new):
    for below in ("agent", "deep/er"):
        folder = tmp_path / below.replace("/", "_")
        tt.export(numbered(10), folder / below, format=old)
        before = tree(folder)
        for overwrite in (False, True):
            with pytest.raises(FileExistsError, match="would hide"):
                tt.export(numbered(30), folder, format=new, overwrite=overwrite)
            with pytest.raises(FileExistsError, match=below):
                tt.TFRecordWriter(folder, overwrite=overwrite)
        assert tree(folder) == before


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_within_the_replaced_one_stays(tmp_path, format):
    tt.export(numbered(10), tmp_path, format=format)
    tt.export(numbered(20), tmp_path / "eval", format=format)
    tt.export(numbered(30), tmp_path, format=format, overwrite=True)
    assert (observed(tmp_path), observed(tmp_path / "eval")) == (rows_of(30), rows_of(20))


@pytest.mark.parametrize(("format", "part"), [("tfrecord", "agent"), ("minari", "data")])
def test_a_part_of_a_dataset_is_refused(tmp_path, format, part):
    tt.export(numbered(10), tmp_path, format=format)
    with pytest.raises(FileExistsError):
        tt.export(numbered(30), tmp_path / part, format="rlds", overwrite=True)
    assert observed(tmp_path) == rows_of(10)


@pytest.mark.parametrize(
    ("format", "name"),
    [("tfrecord", "manifest.json"), ("rlds", "features.json"), ("minari", "data/metadata.json")],
)
def test_a_users_file_with_one_of_our_names_is_kept(tmp_path, format, name):
    mine = {name: b'{"mine": 1}'}
    with pytest.raises(FileExistsError, match=name):
        tt.export(numbered(10), plant(mine, tmp_path), format=format, overwrite=True)
    assert tree(tmp_path) == mine


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_can_replace_itself(tmp_path, format):
    tt.export(numbered(10, 20), tmp_path, format=format)
    tt.export(tmp_path, tmp_path, format=format, overwrite=True)
    assert observed(tmp_path) == rows_of(10, 20)


def test_nothing_is_replaced_before_the_first_row(tmp_path):
    tt.export(numbered(10), tmp_path)
    before = tree(tmp_path)
    with tt.TFRecordWriter(tmp_path, overwrite=True) as writer:
        writer.add_episode(optree.tree_map(lambda leaf: leaf[:0], rows(0)))
        writer.flush()
    with pytest.raises(ValueError, match="nothing to export"):
        tt.export(tt.ReplayBuffer(numbered(10).data_spec), tmp_path, overwrite=True)
    assert tree(tmp_path) == before


@PLACES
def test_a_live_writer_is_neither_replaced_nor_doubled(tmp_path, place):
    folder = place.format(tmp_path)
    with tt.TFRecordWriter(folder, name="a") as writer:
        writer.add_episode(rows(10))
        writer.flush()
        for attempt in (
            lambda: tt.TFRecordWriter(folder, name="a"),
            lambda: tt.TFRecordWriter(folder, name="b", overwrite=True),
            lambda: tt.export(numbered(30), folder, overwrite=True),
        ):
            with pytest.raises(FileExistsError, match="another writer"):
                attempt()
        writer.add_episode(rows(20))
    assert observed(folder) == rows_of(10, 20)


def test_others_may_join_once_an_overwrite_has_taken_effect(tmp_path):
    tt.export(numbered(10), tmp_path)
    with tt.TFRecordWriter(tmp_path, name="a", overwrite=True) as first:
        with pytest.raises(FileExistsError, match="flush first"):
            tt.TFRecordWriter(tmp_path, name="b")
        first.add_episode(rows(20))
        first.flush()
        with tt.TFRecordWriter(tmp_path, name="b") as second:
            second.add_episode(rows(30))
    assert observed(tmp_path) == rows_of(20, 30)


def test_two_writers_cannot_give_an_agent_two_specs(tmp_path):
    with tt.TFRecordWriter(tmp_path, name="a") as a, tt.TFRecordWriter(tmp_path, name="b") as b:
        a.add_episode(rows(10))
        with pytest.raises(ValueError, match="agent 'agent': another writer"):
            b.add_episode(rows(20)._replace(action=np.zeros(3, np.int8)))
        b.add_episode(rows(20))
    assert observed(tmp_path) == rows_of(10, 20)


@pytest.mark.parametrize("place", ["{}/run", "ram://{}/run"])
def test_writers_and_saves_that_race_are_sound_or_refused(tmp_path, place):
    folder, written, together = place.format(tmp_path), [], threading.Barrier(4)

    def work(number):
        for start in range(1000 * number, 1000 * number + 80, 10):
            together.wait(60)
            numbered(start, start + 5).save(f"{folder}/replay.zip")
            try:
                with tt.TFRecordWriter(folder, name="ab"[number % 2]) as writer:
                    writer.add_episode(rows(start))
                written.append(start)
            except FileExistsError:
                continue

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(written) >= 8 and not together.broken
    assert observed(folder) == rows_of(*written)
    (restored := numbered()).restore(f"{folder}/replay.zip")
    first, second = whole(restored, tt.Episodes())[0].observation[:, 0]
    assert second == first + 5


HOLDER = """
import os, sys, time, fcntl
if sys.argv[2] == "nfs":
    fcntl.flock = fcntl.lockf
import trajectory_tools as tt
writer = tt.TFRecordWriter(sys.argv[1])
try:
    tt.TFRecordWriter(sys.argv[1])
except FileExistsError:
    if child := os.fork():
        print(child, flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("system", ["plain", "nfs"])
def test_a_claim_holds_against_other_processes_and_ends_with_its_own(tmp_path, system):
    """NFS turns `flock` into a POSIX lock. The holder's fork outlives it."""
    command = [sys.executable, "-c", HOLDER, tmp_path, system]
    with (
        mock.patch("fcntl.flock", fcntl.lockf if system == "nfs" else fcntl.flock),
        subprocess.Popen(command, stdout=subprocess.PIPE) as holder,
    ):
        child = int(holder.stdout.readline())
        try:
            with pytest.raises(FileExistsError, match="another writer"):
                tt.TFRecordWriter(tmp_path)
            holder.kill()
            holder.wait()
            tt.export(numbered(10), tmp_path)
        finally:
            holder.kill()
            os.kill(child, signal.SIGKILL)
    assert sorted(os.listdir(tmp_path)) == ["agent", "manifest.json"]


def test_a_remote_claim_expires_and_its_owner_then_commits_nothing(tmp_path):
    folder = f"ram://{tmp_path}"
    stalled = tt.TFRecordWriter(folder)
    stalled.add_episode(rows(10))
    real = filesystem.stamp

    (claim,) = claims.claims_in(folder)

    def elsewhere(age):
        def stamp(path):
            return real(path)._replace(modified=0 if path.startswith(claim) else age)

        with (
            mock.patch.object(claims, "_IMPORT", "other"),
            mock.patch.object(filesystem, "stamp", stamp),
            tt.TFRecordWriter(folder) as writer,
        ):
            writer.add_episode(rows(20))

    with pytest.raises(FileExistsError, match="60 seconds"):
        elsewhere(age=50)
    elsewhere(age=70)
    with pytest.raises(FileExistsError, match="lost its claim"):
        stalled.close()
    assert observed(folder) == rows_of(20)
    stalled.close()
    assert observed(folder) == rows_of(10, 20)


def in_a_fork(function):
    """What a function raises there, or else what it returns."""
    ours, theirs = fork.Pipe()

    def report():
        try:
            theirs.send(function())
        except RuntimeError as error:
            theirs.send(str(error))

    child = fork.Process(target=report)
    child.start()
    return lambda: (ours.recv() if ours.poll(60) else None, child.join())[0]


def test_a_fork_cannot_write_its_parents_rows(tmp_path):
    with tt.TFRecordWriter(tmp_path) as writer:
        writer.add_episode(rows(10))
        assert "forked" in in_a_fork(lambda: writer.add_episode(rows(20)))()
        in_a_fork(writer.close)()
        with pytest.raises(FileExistsError):
            tt.TFRecordWriter(tmp_path)
    assert observed(tmp_path) == rows_of(10)


def test_a_fork_reads_a_disk_buffer_only_while_it_is_intact(tmp_path):
    buffer, changed = numbered(10, 20, capacity=6, directory=tmp_path), fork.Event()

    def sample():
        return set(buffer.sample(tt.Windows(1), 100)[0].observation.ravel().tolist())

    assert "forked" in in_a_fork(lambda: buffer.add_episode(rows(30)))()
    assert sample() == in_a_fork(sample)() == {10, 11, 20, 21}
    late = in_a_fork(lambda: changed.wait() and sample())
    buffer.add_episode(rows(30))
    changed.set()
    assert "overwritten" in late()


def test_a_killed_buffer_leaves_no_file(tmp_path):
    child = fork.Process(
        target=lambda: (numbered(20, directory=tmp_path), os.kill(os.getpid(), signal.SIGKILL))
    )
    child.start()
    child.join()
    assert (child.exitcode, os.listdir(tmp_path)) == (-signal.SIGKILL, [])


@pytest.mark.parametrize("name", ["", "actor"])
def test_shards_that_a_user_copied_are_neither_removed_nor_mixed_in(tmp_path, name):
    run = tmp_path / "run"
    with tt.TFRecordWriter(run, name=name) as writer:
        writer.add_episode(rows(10))
        writer.flush()
        (shard,) = run.glob("agent/*.tfrecord")
        stranger = shard.with_name(shard.name.replace("00000-", "00007-"))
        for suffix in ("", ".spec"):
            shutil.copy(f"{shard}{suffix}", f"{stranger}{suffix}")
        shutil.copytree(run / "agent", run / "backup")
        killed = shutil.copytree(run, tmp_path / "killed")
    stranger = killed / "agent" / stranger.name
    for start in (10, 20):
        with pytest.warns(UserWarning, match="not in its run's manifest"):
            assert observed(killed) == observed(f"{killed}/*/*.tfrecord") == rows_of(start)
        assert observed(stranger) == rows_of(10)
        assert observed(killed / "backup") == rows_of(10, 10)
        tt.export(numbered(20), killed, overwrite=True)


@pytest.mark.parametrize("format", ["tfrecord", "minari"])
def test_what_a_user_puts_there_after_a_kill_is_what_counts(tmp_path, format):
    run = tmp_path / "run"
    tt.export(numbered(50, 60), tmp_path / "other", format=format)
    tt.export(numbered(10), run, format=format)
    backups = {(10,): tree(run), (50, 60): tree(tmp_path / "other"), (): {}}
    states = killed_states(run, lambda: tt.export(numbered(20), run, format=format, overwrite=True))
    states = [state for state in states if commit.RECORD in state]
    assert len(states) > 3
    for number, state in enumerate(states):
        hidden = {name: contents for name, contents in state.items() if name.startswith(".")}
        for starts, backup in backups.items():  # rm -r run/*; cp -r backup/* run
            folder = plant(hidden | backup, tmp_path / f"{number}-{len(starts)}")
            with contextlib.suppress(FileExistsError):
                tt.export(numbered(30), folder, format=format)
            assert observed(folder) == rows_of(*starts or [30])
    copied_over = plant(states[-1] | backups[50, 60], tmp_path / "over")
    with pytest.raises(FileExistsError):
        tt.export(numbered(30), copied_over, format=format)
    assert observed(copied_over) == rows_of(50, 60)


def test_a_dead_claim_that_another_is_looking_at_is_still_tidied_first(tmp_path):
    with tt.TFRecordWriter(tmp_path / "run"):
        killed = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    answers = iter([False, True])  # Dead as a rival, and then seemingly live to the recovery.
    with (
        mock.patch.object(claims.OtherClaim, "is_live", lambda _: next(answers, False)),
        tt.TFRecordWriter(killed),
    ):
        assert len(claims.claims_in(str(killed))) == 1


def test_a_writer_notices_that_its_folder_was_emptied(tmp_path):
    writer = tt.TFRecordWriter(tmp_path)
    writer.add_episode(rows(10))
    writer.flush()
    subprocess.run("rm -r *", shell=True, cwd=tmp_path, check=True)
    writer.add_episode(rows(20))
    with pytest.raises(FileNotFoundError, match="manifest.json was deleted"):
        writer.close()
    writer.close()
    assert observed(tmp_path) == rows_of(20)


def test_replacing_a_dataset_with_itself_loses_nothing(tmp_path):
    tt.export(numbered(10), tmp_path)
    files = tt.Files(tmp_path)
    with tt.TFRecordWriter(tmp_path) as writer:
        writer.add_episode(rows(20))
    tt.export(files, tmp_path, format="rlds", overwrite=True)
    assert observed(tmp_path) == rows_of(10, 20)
    info = json.loads((tmp_path / "dataset_info.json").read_text())
    info["splits"].append({"name": "val"})
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(FileExistsError, match="splits.*val"):
        tt.export(tmp_path, tmp_path, overwrite=True)


def test_shards_that_a_link_shares_with_another_run_are_kept(tmp_path):
    tt.export(numbered(10), tmp_path / "big")
    plant({"manifest.json": (tmp_path / "big/manifest.json").read_bytes()}, tmp_path / "view")
    (tmp_path / "view/agent").symlink_to("../big/agent")
    with pytest.raises(FileExistsError, match="link"):
        tt.export(numbered(20), tmp_path / "view", overwrite=True)
    assert observed(tmp_path / "big") == rows_of(10)


@pytest.mark.parametrize("failing", ["replace", "remove"])  # Before the commit, and after it.
def test_an_episode_larger_than_the_queue_is_written_whole_or_not_at_all(tmp_path, failing):
    large, failures = {"observation": np.arange(70_000)}, []

    def fail_once(name, path, perform, *_):
        if name == failing and not failures:
            failures.append(path)
            raise OSError("injected")
        return perform()

    with tt.TFRecordWriter(tmp_path) as writer:
        try:
            with intercepted(tmp_path, fail_once):
                writer.add_episode(large)
        except OSError:
            writer.add_episode(large)
    assert failures
    assert tt.load(tmp_path).gather_all()["observation"].numpy().tolist() == [[*range(70_000)]]


def traffic(folder, work):
    """How often each object is opened for writing, and the bytes that a store would move."""
    opened, moved = collections.Counter(), []

    def count(name, path, perform, *args):
        if name == "open" and args[1] != "rb":
            assert args[1] == "wb"
            opened[path] += 1
        if name == "write":
            moved.append(len(args[0]))
        if name in ("rename", "copy"):
            moved.append(filesystem.size(path))
        return perform()

    with intercepted(folder, count):
        work()
    return opened, sum(moved)


def test_a_remote_export_moves_its_bytes_once(tmp_path):
    folder, buffer = f"ram://{tmp_path}", tt.ReplayBuffer(capacity=400)
    buffer.add_episode({"x": np.zeros((400, 84, 84, 4), np.uint8)})
    opened, moved = traffic(folder, lambda: tt.export(buffer, folder, shard_bytes=5_000_000))
    assert [times for path, times in opened.items() if path.endswith(".tfrecord")] == [1, 1, 1]
    assert moved < 1.02 * 400 * 84 * 84 * 4
    assert len(tt.load(folder)) == 400


def test_a_remote_flush_costs_no_more_as_the_run_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "PAGE_ENTRIES", 8)
    folder, costs = f"ram://{tmp_path}", []
    with tt.TFRecordWriter(folder) as writer:

        def flushes(first):
            for one in episode(first, [1] * 39, True):
                writer(one)
                writer.flush()

        for first in (0, 40, 80):
            opened, moved = traffic(folder, lambda first=first: flushes(first))
            assert {times for path, times in opened.items() if ".tfrecord" in path} == {1}
            costs.append(moved)
    assert costs[2] < 1.05 * costs[1]
    assert len(filesystem.matching(f"{folder}/page-*")) > 10
    assert whole(folder, tt.Episodes())[0].observation.ravel().tolist() == [*range(120)]
