"""Loading RLDS and Minari datasets."""

import os

import trajectory_tools as tt
from benchmarks import episode_data, files
from benchmarks.work import Work, whole_jobs
from trajectory_tools.formats import cache


def load(format: str, episodes: int, steps: int) -> Work:
    folder = getattr(episode_data, format)(episodes, steps)

    def load_first_time() -> tt.ReplayBuffer:
        with files.scratch() as empty:
            os.environ[cache.FOLDER_VARIABLE] = empty
            return tt.load(folder)

    delivery = episode_data.delivery(load_first_time().gather_all().observation)
    return Work(whole_jobs(load_first_time, episodes * steps), delivery)
