"""A Minari dataset into arrays, with h5py's low-level calls. It trusts the file's types."""

import functools
import multiprocessing
import os

import h5py
import numpy as np

from benchmarks import episode_data
from benchmarks.work import Work, whole_jobs

DTYPES = {b"observations": "f4", b"actions": "f4", b"rewards": "f4", b"terminations": bool}
TASKS = 16


def _read(path: str, numbers: range) -> list[np.ndarray]:
    columns = [
        (key, dtype, h5py.h5t.py_create(np.dtype(dtype)), []) for key, dtype in DTYPES.items()
    ]
    with h5py.File(path) as file:
        for number in numbers:
            episode = h5py.h5g.open(file.id, b"episode_%d" % number)
            for key, dtype, memory_type, parts in columns:
                array = h5py.h5d.open(episode, key)
                parts.append(np.empty(array.shape, dtype))
                array.read(h5py.h5s.ALL, h5py.h5s.ALL, parts[-1], memory_type)
    return [np.concatenate(parts) for *_, parts in columns]


def load(episodes: int, steps: int, in_processes: bool) -> Work:
    """h5py lets in one thread at a time. The worker processes are started beforehand."""
    path = str(episode_data.minari(episodes, steps) / "data" / "main_data.hdf5")
    if not in_processes:
        load_all = functools.partial(_read, path, range(episodes))
        return Work(whole_jobs(load_all, episodes * steps), episode_data.delivery(load_all()[0]))
    pool = multiprocessing.get_context("spawn").Pool(os.cpu_count())
    tasks = [range(episodes * i // TASKS, episodes * (i + 1) // TASKS) for i in range(TASKS)]

    def load_in_processes() -> list[np.ndarray]:
        return list(map(np.concatenate, zip(*pool.map(functools.partial(_read, path), tasks, 1))))

    delivery = episode_data.delivery(load_in_processes()[0])
    return Work(whole_jobs(load_in_processes, episodes * steps), delivery, pool.terminate)
