"""cpprb, holding whole transitions so that a batch needs no second look-up."""

import cpprb
import numpy as np

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, adding, cycling, footprint, rate


def _fields(rows: data.Rows) -> dict:
    return {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in rows.items()}


def _filled(load: Workload, kind=cpprb.ReplayBuffer, **options):
    fields = _fields(data.transitions(load, next(data.wrapping_ids(load))))
    if "next_of" in options:
        del fields["next_observation"]
    buffer = kind(load.capacity, fields, **options)
    for ids in data.wrapping_ids(load.one_lane()):
        buffer.add(**data.transitions(load.one_lane(), ids))
        buffer.on_episode_end()
    return buffer


def _check(load: Workload, batch: data.Rows) -> Delivery:
    return data.check_transitions(load.one_lane(), *(batch[name] for name in data.CHECKED))


def add(load: Workload) -> Work:
    buffer = cpprb.ReplayBuffer(load.capacity, _fields(data.rows(load, np.arange(1))))
    step = cycling(lambda row: buffer.add(**row), data.ticks(load))
    return adding(step, load.capacity, buffer.get_stored_size)


def transitions(load: Workload) -> Work:
    buffer = _filled(load)
    delivery = _check(load, buffer.sample(load.batch_size))
    return Work(rate(lambda: buffer.sample(load.batch_size)), delivery)


def prioritised(load: Workload) -> Work:
    buffer = _filled(load, cpprb.PrioritizedReplayBuffer, alpha=data.ALPHA)
    errors = data.td_errors(load)

    def step() -> data.Rows:
        batch = buffer.sample(load.batch_size, beta=data.BETA)
        buffer.update_priorities(batch["indexes"], errors)
        return batch

    return Work(rate(step), _check(load, step()))


def memory(load: Workload) -> Work:
    return footprint(lambda rows: _filled(load.resized(rows), next_of="observation"), load.capacity)
