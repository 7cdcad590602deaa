"""Reading under tf.distribute and the tf.data service.

TensorFlow's servers listen on every interface, whatever address they are given. So those tests run
this module in a network namespace of its own, which has only loopback.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.toys import Counter
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow

PATIENCE = 200
ROOT = Path(__file__).parent.parent.parent
WORKERS = ["localhost:20001", "localhost:20002"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each observation is (copy, episode, step)."""
    path = tmp_path_factory.mktemp("shards")
    with tt.TFRecordWriter(path) as writer:
        env = collectors.make_env(Counter, num_envs=3)
        collectors.MultiAgentDriver(env, observers=writer, seed=0).run(episodes=40)
    return path


def windows(folder):
    return datasets.rows(folder).batch(4, drop_remainder=True).map(datasets.filter_episodes)


def observations(dataset):
    return [rows.observation.numpy().tolist() for rows in dataset]


def command(*words):
    return [sys.executable, "-m", "tests.bridge.test_distribute", *map(str, words)]


def isolated(role, folder, output):
    try:
        subprocess.run(["unshare", "-rn", "true"], check=True, timeout=PATIENCE)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace to keep TensorFlow's servers in")
    words = ["unshare", "-rn", *command(role, folder, output)]
    with subprocess.Popen(words, cwd=ROOT, start_new_session=True) as process:
        try:
            assert process.wait(PATIENCE) == 0
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return [json.loads(path.read_text()) for path in sorted(output.iterdir())]


def test_two_mirrored_workers_read_disjoint_episodes_that_cover_the_data(folder, tmp_path):
    first, second = isolated("chief", folder, tmp_path)
    whole = datasets.single_pass(folder, tt.Transitions(), 1000)
    expected = next(iter(whole))[0].time_step.observation.numpy().tolist()
    assert sorted(first["once"] + second["once"]) == sorted(expected)
    episodes = [{tuple(seen[:2]) for seen in own["once"]} for own in (first, second)]
    assert all(episodes) and not episodes[0] & episodes[1]
    for own, mine in zip((first, second), episodes):
        assert {tuple(seen[:2]) for seen in own["sampled"]} == mine
    assert first["total"] == second["total"] == np.sum(first["sampled"] + second["sampled"])


def test_filtered_rows_come_through_the_data_service(folder, tmp_path):
    (served,) = isolated("service", folder, tmp_path)
    assert served == observations(windows(folder))
    assert all(len({tuple(seen[:2]) for seen in window}) == 1 for window in served)


def test_an_iterator_of_filtered_rows_is_saved_and_restored(folder, tmp_path):
    iterator = iter(windows(folder))
    head = observations(next(iterator) for _ in range(17))
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "reading")
    restored = iter(windows(folder))
    tf.train.Checkpoint(iterator=restored).restore(path).assert_consumed()
    tail = observations(restored)
    assert tail and head + tail == observations(windows(folder))


def raise_loopback():
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def chief(folder, output):
    raise_loopback()
    with subprocess.Popen(command("worker", folder, output)) as other:
        try:
            worker(folder, output, 0)
            assert other.wait(PATIENCE) == 0
        finally:
            other.kill()


def worker(folder, output, index=1):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": WORKERS}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)

    def spread(make):
        return strategy.distribute_datasets_from_function(
            lambda context: make(folder, tt.Transitions(), 32, input_context=context).map(
                lambda items, _: items.time_step.observation
            )
        )

    @tf.function
    def train(batch):
        strategy.run(lambda seen: total.assign_add(tf.reduce_sum(seen)), (batch,))

    def local(batch):
        return strategy.experimental_local_results(batch)[0].numpy().tolist()

    once = [seen for batch in spread(datasets.single_pass) for seen in local(batch)]
    sampled = []
    for _, batch in zip(range(30), spread(datasets.sample)):
        train(batch)
        sampled += local(batch)
    found = {"once": once, "sampled": sampled, "total": float(total.numpy())}
    Path(output, f"{index}.json").write_text(json.dumps(found))


def service(folder, output):
    raise_loopback()
    tools = tf.data.experimental.service
    dispatcher = tools.DispatchServer()
    server = tools.WorkerServer(tools.WorkerConfig(dispatcher.target.split("://")[1]))
    served = windows(folder).apply(tools.distribute("parallel_epochs", dispatcher.target))
    Path(output, "served.json").write_text(json.dumps(observations(served)))
    server.stop()


if __name__ == "__main__":
    {"chief": chief, "worker": worker, "service": service}[sys.argv[1]](*sys.argv[2:])
