"""Flashbax: every call is compiled, donates what it changes, and leaves its batch in JAX."""

import itertools

import flashbax
import jax
import jax.numpy as jnp

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Work, adding, cycling, rate

# On a CPU, handing each call to another thread costs more than the call.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _empty(load: Workload, length: int, make=flashbax.make_trajectory_buffer, **options):
    buffer = make(
        add_batch_size=load.lanes,
        sample_batch_size=load.batch_size,
        sample_sequence_length=length,
        period=1,
        min_length_time_axis=length,
        max_length_time_axis=load.capacity // load.lanes,
        **options,
    )
    return buffer, buffer.init(jax.tree.map(jnp.asarray, data.example(load)))


def _filled(load: Workload, length: int, **options):
    buffer, state = _empty(load, length, **options)
    extend = jax.jit(buffer.add, donate_argnums=0)
    for ids in data.wrapping_ids(load):
        state = extend(state, data.rows(load, ids.T))
    return buffer, state


def add(load: Workload) -> Work:
    buffer, state = _empty(load, 2)
    extend = jax.jit(buffer.add, donate_argnums=0)

    def add_row(row: data.Rows) -> None:
        nonlocal state
        state = extend(state, row)

    rows = jax.tree.map(lambda leaf: leaf[:, None], data.ticks(load))
    return adding(cycling(add_row, rows), load.capacity, lambda: load.capacity * state.is_full)


def windows(load: Workload, length: int) -> Work:
    buffer, state = _filled(load, length)
    key = jax.random.PRNGKey(0)

    @jax.jit
    def sample(state, key):
        key, draw = jax.random.split(key)
        return key, buffer.sample(state, draw).experience

    def step() -> dict:
        nonlocal key
        key, batch = sample(state, key)
        key.block_until_ready()
        return batch

    return Work(rate(step), data.check_columns(load, step()))


def prioritised(load: Workload) -> Work:
    make = flashbax.make_prioritised_trajectory_buffer
    buffer, state = _filled(load, 2, make=make, priority_exponent=data.ALPHA)
    key, errors = jax.random.PRNGKey(0), data.td_errors(load)
    update = jax.jit(buffer.set_priorities, donate_argnums=0)
    extend = jax.jit(buffer.add, donate_argnums=0)
    ticks = itertools.cycle(jax.tree.map(lambda leaf: leaf[:, None], data.ticks(load)))

    # Two calls, because a learner computes the errors between them.
    @jax.jit
    def sample(state, key):
        key, draw = jax.random.split(key)
        batch = buffer.sample(state, draw)
        weights = batch.probabilities**-data.BETA
        return key, batch, weights / weights.max()

    def step() -> None:
        nonlocal key, state
        state = extend(state, next(ticks))
        key, batch, _ = sample(state, key)
        state = update(state, batch.indices, errors)
        state.is_full.block_until_ready()

    delivery = data.check_columns(load, sample(state, key)[1].experience)
    return Work(rate(step), delivery)
