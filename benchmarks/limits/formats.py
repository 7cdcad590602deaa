"""Reading an RLDS dataset's bytes, with their checksums, on every core."""

import os
from concurrent.futures import ThreadPoolExecutor

from benchmarks import episode_data, files
from benchmarks.work import Work, whole_jobs
from trajectory_tools.formats.tfrecord import records


def read_rlds(episodes: int, steps: int) -> Work:
    shards = files.shards_in(episode_data.rlds(episodes, steps))
    threads = ThreadPoolExecutor(os.cpu_count())

    def count(shard: str) -> int:
        return sum(payloads.size for payloads in records.checked(shard))

    measure = whole_jobs(lambda: sum(threads.map(count, shards)), episodes * steps)
    return Work(measure, close=threads.shutdown)
