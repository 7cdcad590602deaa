"""Writing TFRecord files, and reading them."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import trajectory_tools as tt
from benchmarks import data, files, reading
from benchmarks.data import Workload
from benchmarks.ours.buffers import filled, trajectory
from benchmarks.work import Work, rate, whole_jobs
from trajectory_tools import datasets

EPISODES_PER_SHARD = 5


def _ticks(load: Workload) -> list[tt.Trajectory]:
    blocks = (data.rows(load, ids) for ids in data.episode_ids(load, load.capacity))
    return [trajectory(tick) for block in blocks for tick in data.split(block)]


def _write(ticks: list[tt.Trajectory], folder: Path | str) -> None:
    with tt.TFRecordWriter(folder) as observer:
        for tick in ticks:
            observer(tick)


def export(load: Workload) -> Work:
    buffer = filled(load)
    return files.writing(load, lambda folder: tt.export(buffer, folder), int(buffer.num_frames()))


def writer(load: Workload) -> Work:
    ticks = _ticks(load)
    return files.writing(load, lambda folder: _write(ticks, folder), len(ticks) * load.lanes)


@functools.cache
def _own_files(load: Workload):
    """A folder that lasts as long as the process."""
    folder = files.scratch()
    _write(_ticks(load), folder.name)
    return folder


def _source(load: Workload, own: bool) -> str:
    return _own_files(load).name if own else os.path.dirname(files.written_by_tf_agents(load)[0])


def _without_cache(read: Callable[[], object]):
    """Reads as if for the first time: nothing that we learnt about the files before is kept."""
    with files.scratch() as empty, mock.patch.dict(os.environ, TRAJECTORY_TOOLS_CACHE=empty):
        return read()


def read(load: Workload, own: bool) -> Work:
    source = _source(load, own)

    def load_all() -> tt.ReplayBuffer:
        return _without_cache(lambda: tt.load(source))

    delivery = data.check_pass(load, datasets.rows(load_all(), files.block_rows(load)))
    return Work(whole_jobs(load_all, delivery.amount), delivery)


def blocks(load: Workload) -> Work:
    return files.streaming(load, datasets.rows(_source(load, False), files.block_rows(load)))


def windows(load: Workload, length: int, own: bool) -> Work:
    source = _source(load, own)

    def start():
        return datasets.single_pass(source, tt.Windows(length), load.batch_size, shuffle=True)

    return files.shuffled_pass(load, lambda: _without_cache(start))


def shards(load: Workload, count: int) -> Work:
    """Shards a second from opening the files to the first batch."""
    folder = files.scratch()
    ticks = _ticks(load.resized(EPISODES_PER_SHARD * data.EPISODE_ROWS))
    for index in range(count):
        _write(ticks, Path(folder.name, str(index)))
    paths = files.shards_in(Path(folder.name))

    def first_batch():
        return next(iter(datasets.sample(paths, tt.Windows(8), load.batch_size)))

    return Work(rate(first_batch, count), reading.check(load, first_batch()[0]), folder.cleanup)
