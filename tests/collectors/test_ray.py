"""`RayDriver` on real Ray processes. An actor takes seconds to start, so each test does a lot."""

import argparse
import collections
import ipaddress
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from mpe2 import simple_spread_v4
from ray.cluster_utils import Cluster
from tf_agents.agents import DqnAgent
from tf_agents.metrics import py_metrics
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies import EpsilonGreedyPolicy

import trajectory_tools as tt
from tests.toys import Counter, short_name
from tests.versions import tf_keras
from trajectory_tools import collectors, datasets
from trajectory_tools.collectors.policies import stock
from trajectory_tools.collectors.remote import cluster as ray_cluster
from trajectory_tools.collectors.remote.cluster import ray
from trajectory_tools.collectors.remote.rate_limiter import RateLimiter
from trajectory_tools.collectors.remote.weights import Published
from trajectory_tools.collectors.seeding import Purpose, Seeding
from trajectory_tools.schema.rows import ENDS, FIRST, JOINT, LAST

pytestmark = pytest.mark.slow

PATIENCE = 150
CYCLES = 37


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_on_loopback(processes):
    hosts = []
    for process in filter(alive, [psutil.Process(), *processes]):
        assert not any(word.endswith("dashboard.py") for word in process.cmdline())
        for connection in process.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                hosts.append(ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")))
    assert hosts and all(host.is_loopback for host in hosts)


def new_cluster():
    """Without an exit hook: a later test's fork would drop the hook, and crash in Ray's gRPC."""
    return Cluster(shutdown_at_exit=False)


def spread(agents=2):
    kwargs = {"N": agents, "max_cycles": CYCLES}
    return collectors.make_env(simple_spread_v4, num_envs=2, env_kwargs=kwargs)


def dqn(env, agent):
    specs = env.time_step_spec(agent), env.action_spec(agent)
    network = QNetwork(specs[0].observation, specs[1], fc_layer_params=())
    return DqnAgent(*specs, network, tf_keras.optimizers.Adam(), epsilon_greedy=0.0), network


def linear(library, inputs, outputs=5):
    return library.Sequential([library.Input((inputs,)), library.layers.Dense(outputs)])


def prefer(model, action):
    kernel, bias = model.get_weights()
    model.set_weights([0 * kernel, 100 * np.eye(len(bias), dtype=np.float32)[action]])


class Tape:
    """A sink that keeps each agent's rows."""

    def __init__(self):
        self.blocks = collections.defaultdict(list)

    def add_block(self, agent, block):
        self.blocks[agent].append(block)

    def take(self, field):
        blocks, self.blocks = self.blocks, collections.defaultdict(list)
        return {
            agent: np.concatenate(
                [
                    getattr(b.layout.unflatten(b.leaves), field)[b.row_info["flags"] & ENDS == 0]
                    for b in agent_blocks
                ]
            )
            for agent, agent_blocks in blocks.items()
            if agent is not JOINT
        }


@pytest.fixture(scope="module", autouse=True)
def settings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Or Ray leaves one in ~/.ray.
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent.parent), prepend=os.pathsep)
        yield


class TestTwoNodes:
    @pytest.fixture(scope="class")
    def address(self):
        with ray_cluster.loopback():
            cluster = new_cluster()
            try:
                for _ in range(2):
                    cluster.add_node(num_cpus=1, **ray_cluster.NODE_OPTIONS)
                yield cluster.address
            finally:
                ray.shutdown()
                cluster.shutdown()

    @pytest.mark.parametrize("mode", ["blocks", "shards"])
    def test_a_killed_actor_loses_no_reported_episode(self, address, mode, tmp_path):
        buffers = tt.AgentBuffers(1_000_000)
        where = {"buffers": buffers} if mode == "blocks" else {"directory": tmp_path}
        with collectors.RayDriver(spread(), address=address, **where) as driver:
            assert len({actor.node for actor in driver.actors}) == 2
            assert list(buffers) == (["agent_0", "agent_1"] if mode == "blocks" else [])
            assert_on_loopback(psutil.Process().children(recursive=True))
            results = [driver.run(steps=4 * CYCLES + 19)]  # Leaves episodes open.
            assert results[0].steps == 4 * CYCLES + 20

            before = driver.actors[0]
            driver.start()
            until(lambda: driver.actors[0].steps > before.steps)
            os.kill(before.pid, signal.SIGKILL)
            until(lambda: driver.actors[0].restarts)
            results.append(driver.stop())
            results.append(driver.run(episodes=9))  # Some are owed by the replacement.
            assert results[-1].episodes == 9
            assert [actor.restarts for actor in driver.actors] == [1, 0]
            assert driver.steps == sum(result.steps for result in results)
            processes = [psutil.Process(actor.pid) for actor in driver.actors]
        until(lambda: not any(map(alive, processes)))

        source = buffers if mode == "blocks" else tt.load(tmp_path)
        assert tt.check(buffers if mode == "blocks" else tmp_path) == []
        told = [episode for result in results for episode in result.finished]
        assert len({episode.id for episode in told}) == len(told)
        assert {episode.env for episode in told} == {0, 1, 2, 3}
        for agent in ("agent_0", "agent_1"):
            ring = source[agent].store.ring
            block = ring.read(np.arange(ring.index.oldest, ring.index.written))
            rows, row_info = block.layout.unflatten(block.leaves), block.row_info
            assert len(set(row_info[["episode", "step"]].tolist())) == len(row_info)
            starts = rows.observation[row_info["step"] == 0]
            assert len(np.unique(starts, axis=0)) == len(starts)  # No seed was used twice.
            for episode in told:
                in_episode = row_info["episode"] == episode.id
                assert row_info["step"][in_episode].tolist() == list(range(CYCLES + 1))
                assert rows.reward[in_episode].sum() == pytest.approx(
                    episode.returns[agent], rel=1e-4
                )
            whole = datasets.single_pass(source[agent], tt.Episodes(), 4096)
            lengths = np.concatenate([info.mask.numpy().sum(axis=1) for _, info in whole])
            assert set(lengths) == {CYCLES + 1}  # No cut episode was joined to another.
            assert len(lengths) == len(told) if mode == "blocks" else len(lengths) >= len(told)
        assert source.sample(tt.Transitions(), 8, aligned=True)

    def test_every_kind_of_policy_follows_publish(self, address, tmp_path):
        env, tape = spread(6), Tape()
        size = env.observation_spec("agent_0").shape[0]
        new, old, inner = linear(keras, size), linear(tf_keras, size), linear(keras, size)
        agent, network = dqn(env, "agent_2")
        table = np.zeros(1, np.int64)
        policies = [
            collectors.Actor(new),
            collectors.EpsilonGreedy(collectors.Critic(old), lambda step: float(step >= 10**6)),
            agent.collect_policy,
            lambda observations: table.repeat(len(observations)),
            tf.function(lambda observations: inner(observations)),
            None,
        ]

        def train(action):
            table[0] = action
            for model in (new, old, inner, network.layers[-1]):
                prefer(model, action)

        def actions():
            return [set(taken.tolist()) for taken in tape.take("action").values()]

        by_agent = dict(zip(env.agents, policies))
        with collectors.RayDriver(
            env, by_agent, tape, variables=[table, inner], address=address, actors=1, seed=0
        ) as driver:
            for action in (3, 1):
                train(action)
                driver.run(steps=80)
                assert actions() == [{action}] * 5 + [set(range(5))]
            driver.publish()
            driver.publish()
            assert driver.actors[0].staleness == 2

            driver.start()
            train(4)
            driver.publish()
            until(lambda: driver.actors[0].staleness == 0)
            driver.stop()
            assert [taken[-1] for taken in tape.take("action").values()][:5] == [4] * 5

            driver.steps = 10**6
            driver.run(steps=80)
            assert actions()[1] == set(range(5))
            driver.run(steps=80, deterministic=True)
            assert actions()[1] == {4}
            assert driver.evaluate(1).episodes == 1

            checkpoint = tf.train.Checkpoint(driver=driver)
            path, resumed = checkpoint.save(str(tmp_path / "run")), []
            for _ in range(2):
                checkpoint.restore(path)
                assert driver.steps == 10**6 + 160
                driver.run(steps=2)
                resumed.append(tape.take("observation")["agent_0"])
            assert (resumed[0] == resumed[1]).all() and not resumed[0][:, :2].any()  # At rest.

    def test_stock_observers_see_the_cuts_of_a_death_and_of_a_dropped_report(self, address):
        seen, failures = [], []

        def fail_when_asked(_):
            if failures:
                raise failures.pop()

        length, count = py_metrics.AverageEpisodeLengthMetric(), py_metrics.NumberOfEpisodes()
        observers = [fail_when_asked, seen.append, length, count]
        env = collectors.make_env(lambda: Counter(lambda *_: 5))
        with collectors.RayDriver(
            env, None, None, observers, address=address, actors=1, seed=0
        ) as driver:
            driver.run(steps=2)
            os.kill(driver.actors[0].pid, signal.SIGKILL)
            driver.run(steps=8)
            failures.append(ZeroDivisionError())
            with pytest.raises(ZeroDivisionError):
                driver.run(steps=1)
            driver.run(episodes=1)
        assert (length.result(), count.result()) == (5, 2)
        step_types = np.concatenate([rows.step_type for rows in seen])
        assert np.flatnonzero(step_types == FIRST).tolist() == [0, 3, 9, 13]
        assert np.flatnonzero(step_types == LAST).tolist() == [2, 8, 12, 18]
        assert np.flatnonzero([rows.is_last() for rows in seen]).tolist() == [2, 7, 12, 17]

    def test_an_actor_with_no_place_is_an_error(self, address):
        with pytest.raises(TimeoutError, match="did not start"):
            collectors.RayDriver(
                Counter, address=address, actor_options={"num_cpus": 9}, start_timeout=0.2, seed=0
            )
        assert not ray.is_initialized()

    def test_rays_own_variable_names_the_cluster(self, address, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with collectors.RayDriver(Counter, actors=1, seed=0) as driver:
            assert driver.run(episodes=2).episodes == 2
            assert ray.get_runtime_context().gcs_address == address
            assert len(ray.nodes()) == 2
        assert not ray.is_initialized()


def test_a_stopped_cluster_is_an_error_and_an_argument_overrides_the_variable(monkeypatch):
    with ray_cluster.loopback():
        cluster = new_cluster()
        try:
            cluster.add_node(num_cpus=1, **ray_cluster.NODE_OPTIONS)
            address = cluster.address
        finally:
            cluster.shutdown()
        monkeypatch.setenv("RAY_ADDRESS", address)
        for given, origin in ((None, "RAY_ADDRESS"), ("auto", "RAY_ADDRESS"), (address, "address")):
            with pytest.raises(ConnectionError, match=f"answers at {origin}='{address}'"):
                collectors.RayDriver(Counter, address=given)
            assert not ray.is_initialized()
    with collectors.RayDriver(Counter, address="local", actors=1, seed=0) as driver:
        assert driver.run(episodes=2).episodes == 2


def test_one_actor_on_a_ray_of_its_own(tmp_path):
    def fail(_):
        if (tmp_path / "raise").exists():
            raise ZeroDivisionError("the pole fell off")
        if (tmp_path / "die").exists():
            os._exit(1)

    def factory(env):
        lock = threading.Lock()
        return lambda observations: lock and observations[:, 2] % 3

    second = short_name(Seeding(0).branch(Purpose.ACTOR, 0).numbers(Purpose.ENVIRONMENT, 2)[1])

    def length(seed, episode):
        return 900 if (seed, episode) == (second, 0) else 3

    env = collectors.make_env(lambda: Counter(length, fail), num_envs=2)
    with pytest.raises(TypeError, match="policy_factory"):
        collectors.RayDriver(env, factory(env), seed=0)
    buffers, earlier = tt.AgentBuffers(), set(psutil.Process().children(recursive=True))
    with collectors.RayDriver(
        env,
        None,
        buffers,
        actors=1,
        policy_factory=factory,
        max_restarts=1,
        samples_per_insert=4,
        warmup_steps=100,
        slack_steps=20,
        seed=0,
    ) as driver:
        processes = set(psutil.Process().children(recursive=True)) - earlier
        assert_on_loopback(processes)

        # The long episode started second, so it counts, although it spans many orders.
        driver.start(episodes=2)
        while driver.wait_to_sample(400, PATIENCE):
            pass
        assert sorted(driver.stop().lengths) == [3, 900]

        driver.start()
        with pytest.raises(RuntimeError, match="stop"):
            driver.run(steps=1)
        for batch in range(1, 30):
            assert driver.wait_to_sample(400, PATIENCE)
            needed = 100 + (8 + batch) * 100  # The 903 steps above allowed 8 batches.
            assert needed <= driver.steps <= needed + 20 + 2
        driver.stop()  # While the actor is held back.
        assert not driver.wait_to_sample(400, PATIENCE)

        stop = threading.Event()
        stop.set()
        assert driver.run(stop=stop).steps == driver.run(episodes=0).steps == 0
        cut_short = driver.run(steps=10, episodes=1000)
        assert cut_short.steps == 10
        assert len(buffers["agent"]) > driver.steps

        (tmp_path / "raise").touch()
        with pytest.raises(ZeroDivisionError, match=r"(?s)in fail.*the pole fell off"):
            driver.run(steps=10)
        driver.start()
        with pytest.raises(ZeroDivisionError, match="in fail"):
            driver.wait_to_sample(10**6, PATIENCE)
        driver.stop()
        (tmp_path / "raise").unlink()
        assert driver.run(episodes=5).episodes == 5
        assert tt.check(buffers) == []

        (tmp_path / "die").touch()
        with pytest.raises(RuntimeError, match="died 2 times"):
            driver.run(steps=10)
    assert not ray.is_initialized()
    until(lambda: not any(map(alive, processes)))
    with pytest.raises(ValueError, match="closed"):
        driver.run(steps=1)


def both_sides(policies, variables=()):
    """A function that publishes, and an actor's copy of the policies."""
    ours, theirs = (
        Published(policies, variables),
        cloudpickle.loads(cloudpickle.dumps((policies, variables))),
    )
    ours.watch_the_rest()
    return lambda: Published(*theirs).assign(ours.read()), theirs[0]


def test_weights_and_strengths_are_assigned_in_place():
    model, epsilon = linear(keras, 3), tf.Variable(0.5)
    ours = [
        collectors.EpsilonGreedy(collectors.Critic(model), epsilon),
        collectors.Boltzmann(model),
    ]
    publish, theirs = both_sides(dict(enumerate(ours)))
    traced = tf.function(theirs[0].policy.model).get_concrete_function(tf.zeros((1, 3)))
    prefer(model, 2)
    epsilon.assign(0.25)
    ours[1].temperature = 3
    publish()
    assert traced(tf.zeros((1, 3)))[0, 2] == 100
    assert theirs[0].epsilon == 0.25 and theirs[1].temperature == 3
    with pytest.raises(ValueError, match="same structure"):
        Published(linear(keras, 4), ()).assign(Published(model, ()).read())
    with pytest.raises(ValueError, match="no weights yet"):
        both_sides(keras.Sequential([keras.layers.Dense(2)]))


def test_a_long_table_of_listed_arrays_is_published():
    table = {key: np.zeros(2) for key in range(300)}
    published = Published(lambda observations: table[7], [table])
    published.watch_the_rest()
    table[7][0] = 5
    assert sum(values.sum() for values in published.read().values()) == 5


def test_compiled_models_with_dropout_and_recurrent_layers_are_published():
    layers = [keras.layers.Dropout(0.1), keras.layers.GRU(2)]
    model = keras.Sequential([keras.Input((1, 3)), *layers])
    model.compile("adam", "mse")
    publish, theirs = both_sides(model)
    inputs = np.ones((4, 1, 3), np.float32)
    model.fit(inputs, np.ones((4, 2)), verbose=0)
    publish()
    np.testing.assert_array_equal(theirs(inputs), model(inputs))


def test_an_adapted_layer_and_a_stock_schedule_are_published():
    layer, env, counter = keras.layers.Normalization(), spread(), [0.5]
    model = keras.Sequential([keras.Input((1,)), layer])
    greedy = dqn(env, "agent_0")[0].policy
    publish, theirs = both_sides({"a": model, "b": EpsilonGreedyPolicy(greedy, lambda: counter[0])})
    layer.adapt(np.float32([[9], [11]]))
    counter[0] = 0.25
    publish()
    assert float(theirs["a"](np.float32([[12]]))[0, 0]) == pytest.approx(2)
    assert [setting.read() for setting in stock.strengths(theirs["b"])] == [0.25]


def test_what_publish_would_leave_behind_is_asked_for():
    model, counter, table, numbers = linear(keras, 3), tf.Variable(0), np.zeros(1), [0.5]
    schedule = collectors.EpsilonGreedy(None, lambda _: 1 / (1 + counter))
    held, large = argparse.Namespace(model=model), np.zeros(1 << 20)
    for policy in (lambda x: model(x), lambda x: held.model(x), lambda x: large[x], schedule):
        with pytest.raises(ValueError, match="never be updated.*variables="):
            both_sides(policy)
    publish, theirs = both_sides(schedule, [counter])
    counter.assign(3)
    publish()
    assert theirs.epsilon(0) == 0.25
    for changed, name in ((table, "table"), (numbers, "numbers/0")):
        publish, _ = both_sides(lambda _: table + numbers[0])
        publish()
        changed[0] = 1
        with pytest.raises(ValueError, match=f"{name} has changed.*variables="):
            publish()


def test_a_request_larger_than_the_slack_makes_room_for_itself():
    limiter = RateLimiter(0.5, warmup=10, slack=0)
    limiter.set_running(True)
    with pytest.raises(TimeoutError):
        limiter.take(100, 0)
    assert limiter.room(0) == 10
    learner = threading.Thread(target=limiter.take, args=(100, PATIENCE))
    learner.start()
    until(lambda: limiter.room(0) == 210)
    limiter.set_running(False)
    learner.join(PATIENCE)
    assert not learner.is_alive()


@pytest.mark.parametrize(
    "options",
    [
        {"actors": 0},
        {"samples_per_insert": 0},
        {"slack_steps": -1},
        {"warmup_steps": 0.5},
        {"max_restarts": -1},
        {"writer_options": {"compression": "gzip"}},
        {"directory": "unused", "writer_options": {"overwrite": True}},
    ],
)
def test_bad_arguments_start_nothing(options):
    with pytest.raises(ValueError):
        collectors.RayDriver(Counter, **options)
    assert not ray.is_initialized()


def test_without_ray_the_message_names_the_extra():
    code = (
        "import sys\nsys.modules['ray'] = None; import trajectory_tools.collectors.remote.cluster"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE)
    assert b"`ray` extra" in done.stderr
