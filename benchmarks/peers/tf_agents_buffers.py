"""TF-Agents' uniform replay buffers."""

import functools

import tensorflow as tf
from tf_agents.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import tensor_spec

from benchmarks import data, reading
from benchmarks.data import Workload
from benchmarks.peers.tf_agents_common import filter_episodes, spec, trajectory
from benchmarks.work import Work, adding, cycling, rate


@functools.cache
def _filled(load: Workload) -> TFUniformReplayBuffer:
    buffer = TFUniformReplayBuffer(spec(load), load.lanes, load.capacity // load.lanes)

    @tf.function
    def extend(block):
        for tick in tf.range(data.EPISODE_ROWS):
            buffer.add_batch(trajectory({name: leaf[tick] for name, leaf in block.items()}))

    for ids in data.wrapping_ids(load):
        extend(data.rows(load, ids))
    return buffer


def _add_tick(load: Workload, buffer: TFUniformReplayBuffer, then=lambda: None):
    """A step that adds the next NumPy tick and runs `then`, in one call into TensorFlow."""
    ticks = [list(tick.values()) for tick in data.ticks(load)]
    names = list(data.example(load))

    @tf.function
    def function(*tick):
        buffer.add_batch(trajectory(dict(zip(names, tick, strict=True))))
        return then()

    call = function.get_concrete_function(*ticks[0])
    return cycling(lambda tick: call(*map(tf.convert_to_tensor, tick)), ticks)


def add_in_python(load: Workload) -> Work:
    buffer = PyUniformReplayBuffer(tensor_spec.to_nest_array_spec(spec(load)), load.capacity)
    step = cycling(buffer.add_batch, map(trajectory, data.ticks(load)))
    return adding(step, load.capacity, lambda: buffer.size)


def dataset(load: Workload, length: int, in_graph: bool, live: bool) -> Work:
    buffer = _filled(load)
    windows = buffer.as_dataset(load.batch_size, length, num_parallel_calls=2)
    batches = iter(windows.map(lambda items, info: (filter_episodes(items), info)).prefetch(4))
    delivery = reading.check(load, next(batches)[0])
    if live and in_graph:
        return Work(rate(_add_tick(load, buffer, lambda: reading.touch(next(batches)))), delivery)
    add_tick = _add_tick(load, buffer) if live else None
    return Work(reading.batch_rate(batches, in_graph, add_tick), delivery)
