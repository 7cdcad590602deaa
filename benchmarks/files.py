"""The TFRecord files that contestants read, and the timing and checks of their work."""

import fcntl
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from benchmarks import data, reading, venvs
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, whole_jobs

SHARDS = 8
READ_BYTES = 1 << 20


def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(dir=venvs.OUTPUT, prefix="scratch-")


def written_by_tf_agents(load: Workload) -> list[str]:
    """Shards of one stream from TF-Agents' own writer. It is slow, so they are kept."""
    folder = venvs.OUTPUT / "files" / f"{load.name}-{load.capacity}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.done").open("a") as done:
        # Several contestants ask for the same files at once.
        fcntl.flock(done, fcntl.LOCK_EX)
        if not done.seek(0, os.SEEK_END):
            writer = [venvs.python("reference"), "-m", "benchmarks.peers.tf_agents_files"]
            request = pickle.dumps((load, folder))
            subprocess.run(writer, input=request, env=venvs.variables("reference"), check=True)
            done.write("done\n")
    return shards_in(folder)


def shards_in(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.rglob("*.tfrecord*") if path.suffix != ".spec")


def _count_rows(load: Workload, folder: Path) -> int:
    """Counts the records that are large enough to hold an observation."""
    least, count = data.example(load)["observation"].nbytes, 0
    for shard in shards_in(folder):
        with open(shard, "rb") as file:
            while header := file.read(12):
                length = int.from_bytes(header[:8], "little")
                count += length >= least
                file.seek(length + 4, os.SEEK_CUR)
    return count


def writing(load: Workload, write: Callable[[Path], object], rows: int) -> Work:
    """Rows a second, when `write` puts `rows` rows into an empty folder and closes its files."""

    def measure(seconds: float) -> float:
        elapsed, written = 0.0, 0
        while elapsed < seconds:
            with scratch() as folder:
                start = time.perf_counter()
                write(Path(folder))
                elapsed += time.perf_counter() - start
            written += rows
        return written / elapsed

    with scratch() as folder:
        write(Path(folder))
        return Work(measure, Delivery(_count_rows(load, Path(folder)) / rows))


def block_rows(load: Workload) -> int:
    """The size of block at which the hand-written reader is fastest."""
    return min(4096, 8 * READ_BYTES // data.row_bytes(load))


@tf.function
def _use_up(batches: tf.data.Iterator) -> tf.Tensor:
    """In a graph, as a training loop would. Python's `next` costs more than a small batch does."""
    total = 0
    for batch in batches:
        total += reading.touch(batch)
    return total


def streaming(load: Workload, blocks: tf.data.Dataset) -> Work:
    """Rows a second, over whole passes through blocks of rows."""
    delivery = data.check_pass(load, blocks)
    _use_up(iter(blocks))  # Traces the loop.
    return Work(whole_jobs(lambda: _use_up(iter(blocks)), delivery.amount), delivery)


def shuffled_pass(load: Workload, start: Callable[[], tf.data.Dataset]) -> Work:
    """Windows a second, from before `start` opens the files to the last batch of windows."""
    ends, sound = [], 1.0
    for batch in start().as_numpy_iterator():
        windows = batch if hasattr(batch, "observation") else batch[0]  # Ours come with their info.
        sound = min(sound, reading.check(load, windows).sound)
        ends += [hash(frame.tobytes()) for frame in windows.observation[:, -1]]
    measure = whole_jobs(lambda: _use_up(iter(start())), len(ends))
    measure(0)  # Traces the loop.
    return Work(measure, Delivery(len(set(ends)), sound))
