"""Adding to a ReplayBuffer, and sampling from it."""

import functools
from collections.abc import Callable

import tensorflow as tf

import trajectory_tools as tt
from benchmarks import data, reading
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, adding, after, cycling, footprint, rate
from trajectory_tools import datasets


def trajectory(rows: data.Rows) -> tt.Trajectory:
    return tt.Trajectory(policy_info=(), **rows)


def _fill(load: Workload, prioritised: bool = False) -> tt.ReplayBuffer:
    priorities = tt.Prioritized(alpha=data.ALPHA, beta=data.BETA) if prioritised else None
    buffer = tt.ReplayBuffer(capacity=load.capacity, priorities=priorities)
    for ids in data.wrapping_ids(load):
        for tick in data.split(data.rows(load, ids)):
            buffer.add_batch(trajectory(tick))
    return buffer


filled = functools.cache(_fill)


def _add_tick(load: Workload, buffer: tt.ReplayBuffer):
    return cycling(buffer.add_batch, map(trajectory, data.ticks(load)))


def _check_transitions(load: Workload, items) -> Delivery:
    before, chosen, after = items
    return data.check_transitions(
        load, before.observation, chosen.action, after.reward, after.observation
    )


def add(load: Workload) -> Work:
    buffer = tt.ReplayBuffer(capacity=load.capacity)
    return adding(_add_tick(load, buffer), load.capacity, buffer.num_frames)


def transitions(load: Workload, live: bool = False) -> Work:
    buffer = _fill(load) if live else filled(load)
    sample = functools.partial(buffer.sample, tt.Transitions(), load.batch_size)
    delivery = _check_transitions(load, sample()[0])
    return Work(rate(after(_add_tick(load, buffer), sample) if live else sample), delivery)


def windows(load: Workload, length: int) -> Work:
    sample = functools.partial(filled(load).sample, tt.Windows(length), load.batch_size)
    return Work(rate(sample), reading.check(load, sample()[0]))


def dataset(load: Workload, length: int, in_graph: bool, live: bool) -> Work:
    buffer = filled(load)
    batches = iter(datasets.sample(buffer, tt.Windows(length), load.batch_size))
    delivery = reading.check(load, next(batches)[0])
    add_tick = _add_tick(load, buffer) if live else None
    return Work(reading.batch_rate(batches, in_graph, add_tick), delivery)


def rebuilt(load: Workload, length: int) -> Work:
    def first_batch():
        return next(iter(datasets.sample(filled(load), tt.Windows(length), load.batch_size)))

    return Work(rate(first_batch), reading.check(load, first_batch()[0]))


@functools.cache
def _with_priorities(load: Workload) -> tuple[tt.ReplayBuffer, Callable[[], object]]:
    buffer = _fill(load, prioritised=True)
    return buffer, _add_tick(load, buffer)


def prioritised(load: Workload, interface: str) -> Work:
    (buffer, add_tick), view, errors = (
        _with_priorities(load),
        tt.Transitions(),
        data.td_errors(load),
    )
    batches = iter(datasets.sample(buffer, view, load.batch_size))
    delivery = _check_transitions(load, next(batches)[0])
    drawn_ids = {
        "sample": lambda: buffer.sample(view, load.batch_size)[1].ids,
        "next": lambda: next(batches)[1].ids,
    }.get(interface) or tf.function(lambda: next(batches)[1].ids).get_concrete_function()
    step = after(add_tick, lambda: buffer.update_priorities(drawn_ids(), errors))
    return Work(rate(step), delivery)


def memory(load: Workload, stacks: bool) -> Work:
    view = tt.Transitions(n_step=3, gamma=0.99, history=4) if stacks else tt.Transitions()

    def fill_and_sample(capacity: int) -> tt.ReplayBuffer:
        buffer = _fill(load.resized(capacity), prioritised=stacks)
        buffer.sample(view, load.batch_size)
        return buffer

    return footprint(fill_and_sample, load.capacity)


def episodes_while_adding(load: Workload) -> Work:
    """One episode drawn after each tick."""
    buffer, view = _fill(load), tt.Episodes()
    add_tick = _add_tick(load, buffer)

    def step():
        add_tick()
        return buffer.sample(view, 1)

    return Work(rate(step), Delivery(int(step()[1].mask.sum())))
