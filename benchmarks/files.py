"""The TFRecord files that contestants read, and the timing and checks of their work."""

import fcntl
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks import data, venvs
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


def _use_up(batches: Iterable) -> None:
    for _ in batches:
        pass


def streaming(load: Workload, blocks: Iterable) -> Work:
    """Rows a second, over whole passes through blocks of rows."""
    delivery = data.check_pass(load, blocks)
    return Work(whole_jobs(lambda: _use_up(blocks), delivery.amount), delivery)


def shuffled_pass(load: Workload, start: Callable[[], Iterable]) -> Work:
    """Windows a second, from before `start` opens the files to the last batch of windows."""
    ends, sound = [], 1.0
    for batch in start():
        fields = (np.asarray(leaf) for leaf in (batch.observation, batch.action, batch.reward))
        sound = min(sound, data.check_windows(load, *fields).sound)
        ends += [hash(frame.tobytes()) for frame in np.asarray(batch.observation)[:, -1]]
    return Work(whole_jobs(lambda: _use_up(start()), len(ends)), Delivery(len(set(ends)), sound))
