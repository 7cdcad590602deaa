"""cpprb, holding whole transitions so that a batch needs no second look-up."""

import functools

import cpprb
import numpy as np

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, adding, after, cycling, footprint, rate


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


def _add_tick(load: Workload, buffer):
    return cycling(lambda tick: buffer.add(**tick), data.transition_ticks(load))


def transitions(load: Workload, live: bool) -> Work:
    buffer = _filled(load)
    sample = functools.partial(buffer.sample, load.batch_size)
    delivery = _check(load, sample())
    return Work(rate(after(_add_tick(load, buffer), sample) if live else sample), delivery)


def prioritised(load: Workload, in_graph: bool = False) -> Work:
    """`in_graph` passes each batch to a `tf.function`."""
    buffer = _filled(load, cpprb.PrioritizedReplayBuffer, alpha=data.ALPHA)
    errors, add_tick = data.td_errors(load), _add_tick(load, buffer)
    sample = functools.partial(buffer.sample, load.batch_size, beta=data.BETA)
    delivery, learn = _check(load, sample()), _learner(sample()) if in_graph else len

    def step() -> None:
        add_tick()
        batch = sample()
        learn(batch)
        buffer.update_priorities(batch["indexes"], errors)

    return Work(rate(step), delivery)


def _learner(example: data.Rows):
    import tensorflow as tf

    call = tf.function(lambda *leaves: tf.size(leaves[0])).get_concrete_function(*example.values())
    return lambda batch: call(*map(tf.convert_to_tensor, batch.values()))


def memory(load: Workload) -> Work:
    return footprint(lambda rows: _filled(load.resized(rows), next_of="observation"), load.capacity)
