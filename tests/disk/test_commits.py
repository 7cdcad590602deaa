"""Each way to write is failed at every file operation in turn.

Afterwards a reader must see the old data or the new, whole. A retry must leave exactly the new, the
user's own file, and nothing else.
"""

import errno
import itertools
import re

import pytest
import tensorflow as tf
from typer.testing import CliRunner

import trajectory_tools as tt
from tests.faults import LOOKS, intercepted, killed_states, numbered, observed, plant, rows_of, tree
from tests.twin import episode, stack
from trajectory_tools.cli.commands import app
from trajectory_tools.disk import filesystem
from trajectory_tools.formats.tfrecord import manifest

pytestmark = pytest.mark.slow

MINE = {"train.py": b"print()"}


def add(writer, *starts):
    for start in starts:
        writer.add_episode(stack(episode(start, [1, 2], True)))


class Job:
    old, new = rows_of(10, 20), rows_of(30, 40)
    is_globbed = True
    passed_over = ()

    def prepare(self, folder):
        """A run of two writers."""
        for name, start in (("", 10), ("other", 20)):
            with tt.TFRecordWriter(folder, name=name) as writer:
                add(writer, start)

    def read(self, folder):
        found = observed(folder)
        if filesystem.matching(pattern := f"{folder}/*/*.tfrecord") and self.is_globbed:
            assert observed(pattern) == found
        return found

    def retry(self, folder):
        """In the process that met the error."""
        self.run(folder)

    def restart(self, folder):
        """In another."""
        self.run(folder)


class Export(Job):
    def run(self, folder):
        tt.export(numbered(30, 40), folder, overwrite=True, shard_bytes=600)


class FirstExport(Export):
    old = None

    def prepare(self, folder):
        pass


class Overwrite(Job):
    def run(self, folder):
        self.writer = None
        self.writer = tt.TFRecordWriter(folder, overwrite=True, flush_seconds=1e6)
        try:
            add(self.writer, 30, 40)
        except BaseException:
            self.writer, unused = None, self.writer
            unused.close()
            raise
        self.writer.close()

    def retry(self, folder):
        self.writer.close() if self.writer else self.run(folder)


class Flush(Job):
    """A flush that extends a shard, starts others and fills a page."""

    old, new = rows_of(10, 20, 30), rows_of(10, 20, 30, 40, 50, 60, 70, 80)
    options = {"shard_bytes": 1100}  # noqa: RUF012

    def begin(self, folder):
        self.writer = tt.TFRecordWriter(folder, flush_seconds=1e6, **self.options)
        add(self.writer, 30)
        self.writer.flush()
        add(self.writer, 40, 50, 60, 70, 80)

    def run(self, folder):
        self.writer.flush()

    def retry(self, folder):
        self.writer.close()

    def restart(self, folder):
        is_missing = self.read(folder) == self.old
        with tt.TFRecordWriter(folder, name="next") as writer:
            add(writer, *(range(40, 90, 10) if is_missing else ()))


class RollingFlush(Flush):
    """It also deletes the oldest shards."""

    new = rows_of(20, 50, 60, 70, 80)
    options = {"keep_bytes": 2400}  # noqa: RUF012

    def restart(self, folder):
        is_missing = self.read(folder) == self.old
        with tt.TFRecordWriter(folder, **self.options) as writer:
            add(writer, *(range(40, 90, 10) if is_missing else ()))


class Save(Job):
    def prepare(self, folder):
        numbered(10, 20).save(f"{folder}/replay.zip")

    def run(self, folder):
        numbered(30, 40).save(f"{folder}/replay.zip")

    def read(self, folder):
        buffer = numbered()
        buffer.restore(f"{folder}/replay.zip")
        return buffer.gather_all().observation.numpy().ravel().tolist()


class Convert(Job):
    is_globbed = False
    passed_over = ("stat", "listdir")  # The other jobs fail these, in the same code.

    def __init__(self, before, after, old_agents, new_agents):
        self.before, self.after, self.agents = before, after, (old_agents, new_agents)

    def prepare(self, folder):
        def buffers(agents, first, second):
            if len(agents) == 1:
                return numbered(first, second)
            return dict(zip(agents, (numbered(first), numbered(second))))

        tt.export(buffers(self.agents[0], 10, 20), folder, format=self.before)
        self.source = f"{folder}-source"
        tt.export(buffers(self.agents[1], 30, 40), self.source)

    def run(self, folder):
        line = ["convert", self.source, folder, "--to", self.after, "--overwrite"]
        if CliRunner().invoke(app, line).exit_code:
            raise OSError("the command failed")


LOCAL, REMOTE = "{}", "ram://{}"
JOBS = {
    "export": (Export(), LOCAL),
    "first export": (FirstExport(), LOCAL),
    "remote export": (Export(), REMOTE),
    "overwriting writer": (Overwrite(), LOCAL),
    "flush": (Flush(), LOCAL),
    "rolling flush": (RollingFlush(), LOCAL),
    "remote flush": (Flush(), REMOTE),
    "save": (Save(), LOCAL),
    "remote save": (Save(), REMOTE),
    "rlds over rlds": (Convert("rlds", "rlds", "a", "a"), LOCAL),
    "minari over tfrecord": (Convert("tfrecord", "minari", "a", "a"), LOCAL),
    "minari over minari, by agent": (Convert("minari", "minari", "ab", "bc"), LOCAL),
    "tfrecord over minari": (Convert("minari", "tfrecord", "a", "a"), LOCAL),
}


@pytest.fixture
def job(request, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "PAGE_ENTRIES", 2)
    job, place = JOBS[request.param]
    root, numbers = place.format(tmp_path), itertools.count()
    job.prepare(plant(MINE, f"{root}/start"))
    start = tree(f"{root}/start")

    def fresh(files=start):
        folder = plant(files, f"{root}/{next(numbers)}")
        if files is start and hasattr(job, "begin"):
            job.begin(folder)
        return folder

    job.fresh = fresh
    return job


def seen(job, folder):
    """Which version a reader finds."""
    try:
        found = job.read(folder)
    except FileNotFoundError as error:
        if job.old is not None or "holds no experience" not in str(error):
            raise
        found = None
    assert found in (job.old, job.new)
    return "old" if found == job.old else "new"


def assert_finished(job, folder):
    assert job.read(folder) == job.new
    files = tree(folder)
    assert files["train.py"] == MINE["train.py"]
    assert not [name for name in filesystem.names(folder) if "trajectory-tools" in name]
    if shards := [f"{folder}/{name}" for name in files if re.search(r"\.tfrecord$", name)]:
        records = [list(tf.compat.v1.io.tf_record_iterator(shard)) for shard in shards]
        assert sum(map(len, records)) == len(job.new)  # As others see them.
        assert sum(name.endswith(".spec") for name in files) == len(shards)


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_a_kill(job):
    folder = job.fresh()
    states = killed_states(folder, lambda: job.run(folder))
    job.retry(folder)
    versions = []
    for state in states:
        copy = job.fresh(state)
        versions.append(seen(job, copy))
        assert tree(copy) == state  # Reading changes nothing.
        job.restart(copy)
        assert_finished(job, copy)
    assert [version for version, _ in itertools.groupby(versions)] == ["old", "new"]


def interrupt(number, at, perform):
    """Ctrl-C, which Python raises once the operation is done."""
    result = perform()
    if number == at:
        raise KeyboardInterrupt
    return result


def error(number, at, perform):
    if number == at:
        raise OSError(errno.EIO, "injected")
    return perform()


def outage(number, at, perform):
    """All that comes later fails too, so nothing can be tidied."""
    return error(min(number, at), at, perform)


# These commit as "rlds over rlds" does, so one kind of failure each will do.
SLOW = {
    "minari over tfrecord": outage,
    "minari over minari, by agent": interrupt,
    "tfrecord over minari": error,
}


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (name, fault)
        for name in JOBS
        for fault in (interrupt, error, outage)
        if name not in SLOW or fault is SLOW[name]
    ],
    indirect=["job"],
)
def test_a_failure(job, fault):
    versions = set()
    for at in itertools.count():
        folder, counted = job.fresh(), []

        def handle(name, path, perform, *_, at=at, counted=counted):
            # An outage that began at a look would leave the files of one that began just after it.
            looks_fail = fault is error or (fault is outage and len(counted) > at)
            if name in job.passed_over or (name in LOOKS and not looks_fail):
                return perform()
            counted.append(name)
            return fault(len(counted) - 1, at, perform)

        try:
            with intercepted(folder, handle):
                job.run(folder)
        except (KeyboardInterrupt, OSError):
            versions.add(seen(job, folder))
        else:
            assert seen(job, folder) == "new"
        job.retry(folder)
        if isinstance(job, Flush | Overwrite):  # The next writer clears what `close` could not.
            tt.TFRecordWriter(folder).close()
        assert_finished(job, folder)
        if len(counted) <= at:
            break
    assert "old" in versions and at > 5
