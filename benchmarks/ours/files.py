"""Writing TFRecord files, and reading them."""

import functools
import os
from pathlib import Path

import trajectory_tools as tt
from benchmarks import data, files, reading
from benchmarks.data import Workload
from benchmarks.ours.buffers import filled, trajectory
from benchmarks.work import Delivery, Work, rate, rate_with_loading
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


def read(load: Workload, own: bool) -> Work:
    source = _source(load, own)
    buffer = tt.load(source)
    reading.check(load, buffer.sample(tt.Windows(2), load.batch_size)[0])
    count = int(buffer.num_frames())
    return Work(rate(lambda: tt.load(source), count), Delivery(count))


def rows(load: Workload, own: bool) -> Work:
    return reading.passes(load, datasets.rows(_source(load, own)).batch(reading.BLOCK_ROWS))


def blocks(load: Workload, own: bool) -> Work:
    return reading.passes(load, datasets.rows(_source(load, own), batch_size=reading.BLOCK_ROWS))


def windows(load: Workload, length: int) -> Work:
    paths = files.written_by_tf_agents(load)

    def start():
        view = tt.Windows(length)
        return iter(datasets.sample(paths, view, load.batch_size))

    return Work(rate_with_loading(start, load.batch_size), reading.check(load, next(start())[0]))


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
