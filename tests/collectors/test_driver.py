import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from mpe2 import simple_spread_v4
from tf_agents.environments import (
    batched_py_environment,
    py_environment,
    suite_gym,
    tf_py_environment,
)
from tf_agents.metrics import py_metrics, tf_metrics
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import ArraySpec, BoundedArraySpec

import trajectory_tools as tt
from tests import toys
from tests.collecting import assert_unbroken, collect, episodes_of
from tests.twin import FIRST, LAST, MID, assert_same, every_item, whole
from trajectory_tools import collectors
from trajectory_tools.collectors import MultiAgentDriver, make_env, wrappers


def test_buffers_exist_before_the_first_step_and_results_are_immutable():
    buffers = tt.AgentBuffers()
    driver = MultiAgentDriver(make_env(simple_spread_v4, 4), None, buffers, seed=0)
    batches = iter(buffers["agent_2"].as_dataset(5, 2))
    assert driver.collect_step().steps == len(buffers["agent_2"]) == 4
    result = driver.run(steps=96)
    assert (result.steps, result.episodes, len(buffers["agent_0"])) == (96, 4, 104)
    assert next(batches)[0].observation.shape == (5, 2, 18)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.steps = 0
    with pytest.raises(ValueError, match="read-only"):
        result.returns["agent_0"][0] = 0
    assert "agent_0" in result._repr_html_()


def test_observations_are_copied_and_actions_count_from_zero():
    buffers, _ = collect(make_env(toys.Counter, 3), steps=90)
    assert_unbroken(buffers)
    rows = whole(buffers, tt.Steps())[0]
    assert set(rows.action) == {0, 1, 2}
    assert (rows.reward == rows.action - 1).all()
    ends = rows.next_step_type == LAST
    assert set(rows.discount[ends]) == {0, 1}
    assert (rows.discount[ends] == rows.observation[ends, 1] % 2).all()


def test_the_seed_decides_the_rows_however_the_run_is_divided():
    buffers = tt.AgentBuffers()
    driver = MultiAgentDriver(make_env("CartPole-v1", 2), None, buffers, seed=5)
    for _ in range(60):
        driver.collect_step()
    same, other = (collect(make_env("CartPole-v1", 2), seed=s, steps=120)[0] for s in (5, 6))
    assert_same(whole(buffers, tt.Steps()), whole(same, tt.Steps()))
    assert (whole(other, tt.Steps())[0].action != whole(same, tt.Steps())[0].action).any()


@pytest.mark.slow
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("count", [1, 4, 6])
def test_exactly_n_episodes_and_short_ones_are_not_favoured(count, vector):
    def make():
        return toys.Counter(length=lambda seed, _: 50 if seed == 0 else 1, reuse=False)

    buffers = tt.AgentBuffers()
    env = make_env(SyncVectorEnv([make] * 4)) if vector else make_env(make, 4)
    driver = MultiAgentDriver(env, None, buffers, seed=0)
    result = driver.run(episodes=count)
    assert sorted(result.lengths) == [1] * (count - 1) + [50]
    assert result.steps == 49 + count == len(buffers["agent"]) - count
    assert driver.run(episodes=5).episodes == 5
    assert_unbroken(buffers)


def test_the_iterator_gives_whole_episodes():
    driver = MultiAgentDriver(make_env(toys.Shifts, 2), seed=0)
    driver.run(steps=2)
    found = list(driver.episodes(3))
    assert len(found) == 3
    for episode in found:
        assert episode.rows["a"].observation[:, 1].tolist() == [0, 1, 2, 3, 4]
        assert episode.rows["late", 1].reward.tolist() == [3 + 6, 9, 0]
        assert dict(episode.returns) == {"a": 10, "b": 6, ("late", 1): 18}


@pytest.fixture
def ctrl_c_raises():
    """In a background job, SIGINT starts out ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("where", ["environment", "policy", "observer", "signal"])
def test_an_interrupted_run_leaves_sound_buffers_and_carries_on(where):
    fired = []

    def interrupt(place, due=True):
        if due and where == place and not fired:
            fired.append(True)
            if place == "signal":
                return os.kill(os.getpid(), signal.SIGINT)
            raise KeyboardInterrupt

    def fail(calls):
        interrupt("environment", calls == 7)
        interrupt("signal", calls == 7)

    def policy(observations):
        interrupt("policy", observations[0, 1] == 2)
        return np.ones(len(observations), int)

    buffers, env = tt.AgentBuffers(), make_env(lambda: toys.Counter(fail=fail), 2)
    driver = MultiAgentDriver(env, policy, buffers, [lambda _: interrupt("observer")], seed=0)
    with pytest.raises(KeyboardInterrupt):
        driver.run(steps=42)
    assert len(buffers["agent"]) > 8
    assert driver.run(steps=40).steps == 40
    assert_unbroken(buffers)
    if where == "signal":  # The tick was finished first, so no episode was cut.
        newest = buffers["agent"].gather_all().step_type[:, -1].numpy()
        awaiting_next_row = np.count_nonzero(newest != LAST)
        assert len(whole(buffers, tt.Transitions())[1].ids) == driver.steps - awaiting_next_row


def test_drivers_can_share_an_environment_and_buffers():
    buffers, env = tt.AgentBuffers(), make_env(toys.Counter, 2)
    drivers = [MultiAgentDriver(env, None, buffers, seed=seed) for seed in (0, 10)]
    for driver in drivers * 3:
        driver.run(steps=10)
    assert_unbroken(buffers)


def test_a_stop_flag_ends_the_run_and_loses_no_episode():
    stop = threading.Event()
    env = make_env(lambda: toys.Counter(fail=lambda calls: calls == 20 and stop.set()))
    buffers, result = collect(env, stop=stop)
    assert result.steps == 20
    assert len(episodes_of(buffers).reward) == result.episodes == 7


def test_the_bar_shows_when_asked(capsys):
    MultiAgentDriver("CartPole-v1", seed=0).run(steps=30, progress=True)
    assert "30/30" in capsys.readouterr().err


def test_stock_metrics_and_buffers_observe_each_agent():
    ours, env = tt.AgentBuffers(), make_env(lambda: toys.Shifts({"a": (0, 4), "b": (0, 2)}), 2)
    MultiAgentDriver(env, None, ours, seed=0)
    theirs = {agent: TFUniformReplayBuffer(ours[agent].data_spec, 2) for agent in ours}
    metrics = {
        "a": [tf_metrics.AverageReturnMetric(batch_size=2), tf_metrics.NumberOfEpisodes()],
        "b": [py_metrics.AverageReturnMetric(batch_size=2), py_metrics.EnvironmentSteps()],
    }
    MultiAgentDriver(env, None, theirs, [metrics, ours], seed=0).run(episodes=5)
    assert [float(m.result()) for listed in metrics.values() for m in listed] == [10, 5, 6, 10]
    assert theirs["b"].gather_all().observation[:, :, 1].numpy().tolist() == [[0, 1, 2] * 2] * 2
    with pytest.raises(ValueError, match="cannot share"):
        MultiAgentDriver(env, observers=metrics["a"], seed=0)


def test_all_autoreset_modes_store_the_same_episodes():
    def make():
        return toys.Counter(reuse=False)

    vectors = [SyncVectorEnv([make] * 3, autoreset_mode=mode, copy=False) for mode in AutoresetMode]
    expected = episodes_of(collect(make_env(make, 3), steps=90)[0])
    for vector in vectors:
        assert_same(episodes_of(collect(vector, steps=90)[0]), expected)
    wrapped = gymnasium.vector.VectorWrapper(SyncVectorEnv([make] * 3))
    buffers, result = collect(wrapped, steps=90)
    assert_unbroken(buffers)
    assert len(whole(buffers, tt.Steps())[1].ids) == result.steps


def test_masks_in_vector_infos_are_obeyed():
    for mode in AutoresetMode:
        assert (
            collect(SyncVectorEnv([toys.Masked] * 3, autoreset_mode=mode), steps=90)[1].steps == 90
        )


def test_nested_spaces_keep_their_dtypes():
    def space():
        pair = spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 255, (2, 2), np.uint8)])
        return spaces.Dict(
            z=spaces.Discrete(3, start=5),
            many=spaces.MultiDiscrete([2, 3], start=[-1, 4]),
            pair=pair,
            free=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        )

    rows = whole(collect(toys.Spaces(space(), space()), steps=60)[0], tt.Steps())[0]
    for nest in (rows.observation, rows.action):
        assert [x.dtype for x in (*nest["pair"], nest["free"])] == [np.int8, np.uint8, np.float64]
    assert set(rows.observation["z"]) == {5, 6, 7}
    assert set(rows.action["many"][:, 1]) == set(rows.action["z"]) == {0, 1, 2}


def test_bad_environments_and_policies_are_named():
    ragged = toys.Spaces(spaces.Dict(say=spaces.Sequence(spaces.Discrete(2))), spaces.Discrete(2))
    with pytest.raises(ValueError, match="observation/say is a Sequence space"):
        MultiAgentDriver(ragged, seed=0)
    liar = toys.Counter()
    liar.observation_space = spaces.Box(0, 1, (4,))
    with pytest.raises(ValueError, match=r"agent 'agent': the observation.*\(4,\), found \(3,\)"):
        MultiAgentDriver(liar, seed=0)
    with pytest.raises(ValueError, match="agent 'b' has no policy"):
        MultiAgentDriver(toys.Shifts, {"a": None}, seed=0)
    with pytest.raises(ValueError, match=r"agent 'agent'.*one result for each"):
        MultiAgentDriver(make_env(toys.Counter, 2), lambda _: 0, seed=0).collect_step()
    with pytest.raises(ValueError, match="agent 'agent': expected an action from 0 to 2, found 5"):
        MultiAgentDriver(toys.Counter, lambda _: [5], seed=0).collect_step()
    with pytest.raises(KeyError, match=r"the agents are \['agent'\]"):
        collect(toys.Counter, steps=1)[0]["agent_0"]
    with pytest.raises(ValueError, match="not an instance"):
        make_env(toys.Counter(), num_envs=2)


class HomeMade(py_environment.PyEnvironment):
    """Two agents, listed out of alphabetical order. With `apart`, the second ends earlier."""

    def __init__(self, apart=False, pays_late=False):
        super().__init__()
        self.pays_late = pays_late
        self.ends = np.array([3, 2 if apart else 3])
        self.apart = apart

    def observation_spec(self):
        return {"red": ArraySpec((), np.int32), "blue": ArraySpec((2,), np.int32)}

    def action_spec(self):
        return dict.fromkeys(("red", "blue"), BoundedArraySpec((), np.int32, 0, 1))

    def look(self, step_types, reward, discounts):
        seen = {"red": np.int32(self.time), "blue": np.full(2, self.time, np.int32)}
        which = slice(None) if self.apart else 0
        return tt.TimeStep(
            np.int32(step_types)[which], np.float32(reward), np.float32(discounts)[which], seen
        )

    def _reset(self):
        self.time = 0
        return self.look([FIRST] * 2, [0, 0] if self.apart else 0, [1, 1])

    def _step(self, action):
        if self.time == 3:
            return self._reset()
        self.time += 1
        over = self.time >= self.ends
        rewards = np.where(self.pays_late | (self.time <= self.ends), [self.time, -self.time], 0)
        return self.look(np.where(over, LAST, MID), rewards, ~over)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "blue"),
    [
        (HomeMade, [-1, -2, -3, 0]),
        (lambda: tf_py_environment.TFPyEnvironment(HomeMade()), [-1, -2, -3, 0]),
        (lambda: HomeMade(apart=True), [-1, -2, 0]),
        (
            lambda: batched_py_environment.BatchedPyEnvironment([HomeMade(True), HomeMade(True)]),
            [-1, -2, 0],
        ),
    ],
)
def test_home_made_tf_agents_environments(make, blue):
    buffers, result = collect(make_env(make, 2), episodes=5)
    assert episodes_of(buffers, "red").reward.tolist() == [[1, 2, 3, 0]] * 5
    assert episodes_of(buffers, "blue").reward.tolist() == [blue] * 5
    assert result.steps == 15
    assert whole(buffers, tt.Transitions(), aligned=True)[1]["blue"].present.sum() == 5 * (
        len(blue) - 1
    )


def test_a_tf_agents_reward_for_an_agent_that_has_finished_is_an_error():
    members = [HomeMade(apart=True, pays_late=True) for _ in range(3)]
    for env in (members[0], batched_py_environment.BatchedPyEnvironment(members[1:])):
        with pytest.raises(ValueError, match="agent 'blue': it was paid -3.0"):
            collect(env, episodes=1)


def test_labels_line_up_with_their_observations():
    labels = collectors.Labels(
        lambda env, _: None if env.seen[2] == 1 else env.seen * 2, np.zeros(3)
    )
    rows = episodes_of(collect(make_env(toys.Counter, 2, labels=labels), episodes=6)[0])
    present = rows.policy_info["has_label"]
    assert present.any() and not present.all()
    assert (present == (rows.observation[..., 2] != 1)).all()
    assert (rows.policy_info["label"] == 2 * rows.observation * present[..., None]).all()


def test_scaling_wrappers():
    low, high = np.float32([0, -np.inf]), np.float32([10, np.inf])
    observed = spaces.Dict(x=spaces.Box(low, high), pixels=spaces.Box(0, 255, (2,), np.uint8))
    acted = spaces.Tuple([spaces.Box(2, 6, (1,)), spaces.Discrete(3)])
    inner = toys.Spaces(observed, acted)
    raw = whole(collect(inner, steps=9)[0], tt.Steps())[0].observation
    env = make_env(inner, wrappers=[wrappers.ScaleObservations(), wrappers.ScaleActions()])
    assert env.observation_spec()["x"].maximum.tolist() == [1, np.inf]
    rows = whole(collect(env, lambda _: (np.float32([[0.5]]), [2]), steps=9)[0], tt.Steps())[0]
    np.testing.assert_allclose(rows.observation["x"], raw["x"] / [5, 1] - [1, 0], atol=1e-6)
    np.testing.assert_allclose(rows.observation["pixels"], raw["pixels"] / 127.5 - 1, atol=1e-6)
    assert (inner.action[0], inner.action[1], rows.action[0][0]) == (5, 2, 0.5)
    flat = make_env(toys.Shifts, wrappers=[wrappers.FloatDictObservations()])
    assert (
        episodes_of(collect(flat, episodes=1)[0], "b").observation["observation"].dtype
        == np.float32
    )


def test_frame_skip_and_reward_scale_keep_the_raw_figures():
    chain = [wrappers.FrameSkip(3, record=True), wrappers.ScaleRewards(2, shift=1)]
    env = make_env(lambda: toys.Shifts({"a": (0, 7), "b": (0, 2), "c": (4, 6)}), 2, wrappers=chain)
    buffers, result = collect(env, episodes=3)
    rows = episodes_of(buffers, "a")
    assert rows.observation[2, :, 1].tolist() == [0, 3, 4, 7]  # The skip stops when c joins.
    assert rows.reward[2].tolist() == [13, 9, 37, 0]
    skipped = rows.policy_info["skipped"]
    assert skipped["observation"][2, :, :, 1][skipped["mask"][2]].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert result.raw_returns["a"].tolist() == [28] * 3
    assert (result.returns["c"][0], result.raw_returns["c"][0]) == (91, 45)
    assert (result.lengths[0], result.raw_lengths[0]) == (3, 7)
    info = whole(buffers, tt.Transitions(), aligned=True)[1]
    assert [info[a].present[:3].tolist() for a in "bc"] == [[1, 0, 0], [0, 0, 1]]


def workers_alive():
    return [p for p in psutil.Process().children() if "import serve" in " ".join(p.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize("make", [toys.Shifts, simple_spread_v4.env])
def test_workers_give_the_same_rows_without_tensorflow(make):
    labels = collectors.Labels(lambda *_: "tensorflow" in sys.modules, False)
    local = collect(make_env(make, 3), episodes=7)[0]
    with make_env(make, 3, workers=2, labels=labels) as env:
        remote = collect(env, episodes=7)[0]
        assert len(workers_alive()) == 2
    assert not workers_alive()
    assert len(local) == 3
    for agent in local:
        rows = episodes_of(remote, agent)
        assert not rows.policy_info["label"].any()
        assert_same(rows._replace(policy_info=()), episodes_of(local, agent))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda calls: 1 // (calls - 5), r"(?s)toys.py.*ZeroDivisionError"),
        (eval("lambda calls: calls == 5 and __import__('os')._exit(7)", {}), "exit code 7"),
    ],
)
def test_a_failing_worker_is_an_error_and_the_next_run_recovers(fail, message):
    buffers = tt.AgentBuffers()
    with MultiAgentDriver(
        make_env(lambda: toys.Counter(fail=fail), 2, 2), None, buffers, seed=0
    ) as driver:
        with pytest.raises(RuntimeError, match=message):
            driver.run(steps=100)
        assert driver.run(steps=4).steps == 4
    assert_unbroken(buffers)


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_driver():
    code = """
import os, time, gymnasium
from trajectory_tools import collectors
class Stuck(gymnasium.Wrapper):
    def reset(self, **_):
        print(os.getpid(), flush=True)
        time.sleep(1000)
collectors.make_env(lambda: Stuck(gymnasium.make("CartPole-v1")), 1, workers=1).agents
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as driver:
        worker = psutil.Process(int(driver.stdout.readline()))
        driver.kill()
    for _ in range(300):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    pytest.fail("the worker is still running")


@pytest.mark.slow
def test_agents_may_share_our_buffer_but_never_a_stream():
    shared = tt.ReplayBuffer()
    driver = MultiAgentDriver(simple_spread_v4, None, shared, seed=0)
    apart = collect(simple_spread_v4, steps=30)[0]
    for _ in range(30):
        driver.collect_step()
    expected = [item for buffer in apart.values() for item in every_item(buffer, tt.Transitions())]
    assert len(expected) == 3 * 29
    assert every_item(shared, tt.Transitions()) == expected
    theirs = TFUniformReplayBuffer(shared.data_spec, 1)
    with pytest.raises(ValueError, match="cannot share"):
        MultiAgentDriver(simple_spread_v4, None, dict.fromkeys(apart, theirs), seed=0)


def test_the_members_of_a_batched_environment_are_seeded():
    def first_observations():
        env = batched_py_environment.BatchedPyEnvironment(
            [suite_gym.load("CartPole-v1") for _ in "ab"]
        )
        return whole(collect(env, steps=2)[0], tt.Steps())[0].observation

    assert_same(first := first_observations(), first_observations())
    assert (first[0] != first[1]).all()


def test_whole_numbers_may_be_written_as_floats():
    env = make_env(toys.Counter, 2.0, 0.0, wrappers=[wrappers.FrameSkip(2.0)])
    driver = MultiAgentDriver(
        env, collectors.Actor(lambda frames: [0] * len(frames), history=2.0), seed=0
    )
    assert driver.run(steps=1e1).steps == 10
    assert driver.run(episodes=3.0).episodes == len(list(driver.episodes(3.0))) == 3


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("num_envs", lambda: make_env(toys.Counter, 0)),
        ("workers", lambda: make_env(toys.Counter, 2, 3)),
        ("frames", lambda: make_env(toys.Counter, wrappers=[wrappers.FrameSkip(1.5)])),
        ("steps", lambda: MultiAgentDriver(toys.Counter, seed=0).run(steps=True)),
        ("episodes", lambda: next(MultiAgentDriver(toys.Counter, seed=0).episodes(-1))),
    ],
)
def test_other_numbers_are_refused_by_name(name, call):
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        call()


def test_episodes_survive_pickling_and_compare_without_their_ids():
    first, again = (next(MultiAgentDriver(toys.Counter, seed=0).episodes(1)) for _ in range(2))
    assert first.id != again.id
    assert first == again == pickle.loads(pickle.dumps(first))
    assert first != dataclasses.replace(first, length=first.length + 1)
