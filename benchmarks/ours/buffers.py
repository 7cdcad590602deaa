"""Adding to a ReplayBuffer, and sampling from it."""

import functools

import trajectory_tools as tt
from benchmarks import data, reading
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, adding, cycling, footprint, rate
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


def transitions(load: Workload) -> Work:
    sample = functools.partial(filled(load).sample, tt.Transitions(), load.batch_size)
    return Work(rate(sample), _check_transitions(load, sample()[0]))


def windows(load: Workload, length: int) -> Work:
    sample = functools.partial(filled(load).sample, tt.Windows(length), load.batch_size)
    return Work(rate(sample), reading.check(load, sample()[0]))


def dataset(load: Workload, length: int, in_graph: bool, live: bool) -> Work:
    buffer = filled(load)
    batches = iter(datasets.sample(buffer, tt.Windows(length), load.batch_size))
    delivery = reading.check(load, next(batches)[0])
    add_tick = _add_tick(load, buffer) if live else None
    return Work(reading.batch_rate(batches, in_graph, add_tick), delivery)


def prioritised(load: Workload) -> Work:
    buffer, view, errors = _fill(load, prioritised=True), tt.Transitions(), data.td_errors(load)

    def step():
        items, info = buffer.sample(view, load.batch_size)
        buffer.update_priorities(info.ids, errors)
        return items

    return Work(rate(step), _check_transitions(load, step()))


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
