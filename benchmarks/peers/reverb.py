"""Reverb, with its server in the same process and reached on localhost."""

import reverb
import tensorflow as tf

from benchmarks import data, reading
from benchmarks.data import Workload
from benchmarks.work import Work, adding, cycling

TABLE = "rows"


def _served(load: Workload, length: int):
    """Starts and fills a server. Returns its address and the work of adding a row to it."""
    signature = {
        name: tf.TensorSpec((length, *leaf.shape), leaf.dtype)
        for name, leaf in data.example(load).items()
    }
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=load.capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature=signature,
    )
    server = reverb.Server([table])
    client = reverb.Client(f"localhost:{server.port}")
    writer = client.trajectory_writer(num_keep_alive_refs=length)

    def add_row(row: data.Rows) -> None:
        writer.append(row)
        if writer.episode_steps >= length:
            window = {name: column[-length:] for name, column in writer.history.items()}
            writer.create_item(TABLE, 1.0, window)
        if row["step_type"] == data.LAST:
            writer.end_episode()

    def rows_held() -> int:
        writer.flush()
        return client.server_info()[TABLE].current_size

    def close() -> None:
        writer.close()
        server.stop()

    rows = [data.split(tick)[0] for tick in data.ticks(load)]
    work = adding(cycling(add_row, rows), load.capacity, rows_held)
    return client.server_address, work._replace(close=close)


def add(load: Workload) -> Work:
    return _served(load, 1)[1]


def dataset(load: Workload, length: int) -> Work:
    address, filling = _served(load.one_lane(), length)
    samples = reverb.TrajectoryDataset.from_table_signature(
        address, TABLE, max_in_flight_samples_per_worker=4 * load.batch_size
    )
    batches = iter(samples.batch(load.batch_size).prefetch(2))
    batch = next(batches).data
    delivery = data.check_windows(load.one_lane(), *(batch[name] for name in data.CHECKED[:3]))
    return Work(reading.batch_rate(batches, in_graph=False), delivery, filling.close)
