"""TorchRL's plain ReplayBuffer over tensor storage, with episode bounds cached for slices."""

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Delivery, Work, adding, cycling, rate


def _tensors(rows: data.Rows) -> TensorDict:
    tensors = {name: torch.as_tensor(leaf) for name, leaf in rows.items()}
    return TensorDict(tensors, batch_size=rows["reward"].shape)


def _filled(load: Workload, make_block, **options) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=LazyTensorStorage(load.capacity), **options)
    for ids in data.wrapping_ids(load.one_lane()):
        buffer.extend(_tensors(make_block(load.one_lane(), ids)))
    return buffer


def _episode(load: Workload, ids) -> data.Rows:
    rows = data.rows(load, ids.ravel())
    return rows | {"end": rows["step_type"][:, None] == data.LAST}


def _check(load: Workload, batch: TensorDict) -> Delivery:
    return data.check_transitions(load.one_lane(), *(batch[name].numpy() for name in data.CHECKED))


def add(load: Workload) -> Work:
    buffer = ReplayBuffer(storage=LazyTensorStorage(load.capacity))
    rows = [_tensors(tick)[0] for tick in data.ticks(load)]
    return adding(cycling(buffer.add, rows), load.capacity, buffer.__len__)


def transitions(load: Workload) -> Work:
    buffer = _filled(load, data.transitions, batch_size=load.batch_size)
    return Work(rate(buffer.sample), _check(load, buffer.sample()))


def windows(load: Workload, length: int) -> Work:
    sampler = SliceSampler(slice_len=length, end_key="end", truncated_key=None, cache_values=True)
    buffer = _filled(load, _episode, sampler=sampler, batch_size=load.batch_size * length)
    batch = buffer.sample().reshape(load.batch_size, length)
    fields = (batch[name].numpy() for name in data.CHECKED[:3])
    return Work(rate(buffer.sample), data.check_windows(load.one_lane(), *fields))
