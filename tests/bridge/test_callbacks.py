import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.twin import example
from trajectory_tools.bridge import callbacks

OPEN_AT_EXIT = """
import atexit, time
import trajectory_tools as tt

@atexit.register  # Before any dataset is made, so it runs after ours.
def afterwards():
    before = len(calls)
    time.sleep(0.5)
    print("calls since closing:", len(calls) - before)
    try:
        for _ in range(1000):
            next(resting)
    except tf.errors.InvalidArgumentError:
        print("the old iterator fails")
    print("a new one gives", len(next(iter(buffer.as_dataset(2).skip(0)))[1].ids))

import tensorflow as tf
from tests.twin import example
from trajectory_tools import datasets
from trajectory_tools.bridge import callbacks

calls, advance = [], callbacks._advance
callbacks._advance = lambda *args: calls.append(None) or advance(*args)
buffer, usual, callbacks._WAITING_MICROSECONDS = example(), callbacks._WAITING_MICROSECONDS, 1
resting = iter(buffer.as_dataset(2).skip(0))
callbacks._WAITING_MICROSECONDS = usual
busy = [
    iter(dataset.repeat().prefetch(10_000_000))
    for dataset in (
        buffer.as_dataset(2),
        example(priorities=tt.Prioritized()).as_dataset(2),
        datasets.single_pass(buffer, tt.Windows(2), 2),
        datasets.rows(buffer),
        buffer.as_dataset(2).ignore_errors(),
    )
]
for iterator in (resting, *busy):
    next(iterator)
assert calls
"""


@pytest.mark.slow
def test_iterators_leave_nothing_behind():
    before = len(callbacks._cursors)
    for _ in range(10):
        next(iter(example().as_dataset(2).skip(0)))
        gc.collect()
    assert len(callbacks._cursors) <= before + 2


def test_a_traced_function_may_outlive_its_iterator_and_dataset():
    def traced():
        iterator = iter(example(priorities=tt.Prioritized()).as_dataset(2))
        next(iterator)
        return tf.function(lambda: next(iterator)[1].ids).get_concrete_function()

    read = traced()
    gc.collect()
    assert all(len(read()) == 2 for _ in range(3))


def test_an_iterator_that_opens_during_the_closing_is_closed(monkeypatch):
    monkeypatch.setattr(callbacks, "_WAITING_MICROSECONDS", 1)
    dataset, opened = example().as_dataset(2).skip(0), []

    def open_one(_):
        opened.append(iter(dataset))
        with pytest.raises(tf.errors.InvalidArgumentError, match="exiting"):
            for _ in range(1000):
                next(opened[-1])

    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "_cursors", {})
        patch.setattr(callbacks, "time", SimpleNamespace(sleep=open_one))
        callbacks._close_all()
    assert len(opened) == 1
    assert len(next(iter(dataset))[1].ids) == 2


@pytest.mark.slow
def test_open_iterators_stop_calling_python_before_the_process_exits(pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", OPEN_AT_EXIT],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.splitlines() == [
        "calls since closing: 0",
        "the old iterator fails",
        "a new one gives 2",
    ]
    assert done.returncode == 0
    assert "Traceback" not in done.stderr


QUIET_AT_EXIT = """
import sys
import trajectory_tools as tt
from tests.twin import example
from trajectory_tools import datasets

dataset = datasets.sample(example(), tt.Windows(2), 2)
passes = datasets.single_pass(example(), tt.Windows(2), 2).repeat()
iterators = [iter(each) for each in (dataset, dataset.prefetch(10_000_000), passes.prefetch(9))]
for iterator in iterators:
    next(iterator)
print("the end", file=sys.stderr)
"""


@pytest.mark.slow
def test_open_iterators_print_nothing_at_exit(pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", QUIET_AT_EXIT],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr.partition("the end")[1:]) == (0, ("the end", "\n"))
