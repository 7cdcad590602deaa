"""The step is what happened: flags, rewards, masks, infos, states, ids and twins."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.vector import DictInfoToList
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from tf_agents import agents, networks
from tf_agents.environments import batched_py_environment, test_envs

import trajectory_tools as tt
from tests import toys
from tests.twin import whole
from tests.versions import tf_keras
from trajectory_tools import datasets
from trajectory_tools.collectors import MultiAgentDriver, make_env, wrappers
from trajectory_tools.schema.rows import JOINT


class Clock(gymnasium.Env):
    """Observes the step, in one array that it keeps changing. Episodes have three steps."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, info=lambda time: {}, flag=lambda time: time == 3, acted=None):
        self.info, self.flag, self.action_space = info, flag, acted or spaces.Discrete(2)
        self.seen, self.seeds = np.zeros(1, np.float32), []

    def reset(self, seed=None, options=None):
        self.seen[0] = 0
        self.seeds.append(seed)
        return self.seen, self.info(0)

    def step(self, action):
        self.seen += 1
        time = int(self.seen[0])
        return self.seen, 1.0, self.flag(time), False, self.info(time)


class Pair(Clock):
    """In tuple style. The first agent finishes on step 2, and the second on step 3."""

    observation_space = spaces.Tuple([spaces.Discrete(9)] * 2)

    def __init__(self, **declared):
        super().__init__(acted=self.observation_space)
        vars(self).update(declared)

    def reset(self, seed=None, options=None):
        self.time = 0
        return (0, 5), {}

    def step(self, action):
        assert self.action_space.contains(action)
        time = self.time = self.time + 1
        return (time, 5 + time), [float(time <= 2), 10], (time >= 2, time >= 3), False, {}


class Script(ParallelEnv):
    """Four steps. "b" is there at the given times, and is paid as given."""

    metadata, render_mode = {}, None

    def __init__(self, there=(0, 1, 2, 3), pay=(), state=lambda time: None, info=lambda time: {}):
        self.there, self.pay, self.state_at, self.info = there, dict(pay), state, info

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def state(self):
        return self.state_at(self.time)

    def look(self, acted):
        self.agents = ["a", "b"][: 1 + (self.time in self.there)] if self.time < 4 else []
        told = dict.fromkeys([*acted, *self.agents], self.time)
        return told, {agent: self.info(self.time) for agent in told}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.look([])

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        told, infos = self.look(actions)
        rewards = dict.fromkeys(told, 0.0)
        if self.time in self.pay:
            rewards["b"] = self.pay[self.time]
        flags = {agent: agent not in self.agents for agent in told}
        return told, rewards, flags, dict.fromkeys(told, False), infos


def episode(source, **options):
    with make_env(source, **options) as env:
        (played,) = MultiAgentDriver(env).episodes(1)
    return played


def filled(env, **limit):
    buffers = tt.AgentBuffers(1000)
    MultiAgentDriver(env, None, buffers).run(**limit)
    return buffers


def first_records(env):
    return env.spec(), env.copies.reset(None).acting["agent"]


@pytest.mark.parametrize("flag", [(False, False), [False, False], np.zeros(2, bool), {"a": False}])
@pytest.mark.parametrize("vector", [None, SyncVectorEnv, AsyncVectorEnv])
def test_several_flags_are_never_read_as_one(flag, vector):
    make = functools.partial(Clock, flag=lambda time: flag)
    with pytest.raises((ValueError, TypeError), match=r"agents=\[|ambiguous"):
        episode(vector([make]) if vector else make)


def test_one_flag_in_a_tuple_is_that_flag():
    assert episode(Clock(flag=lambda time: (time == 3,))).length == 3


def test_tuple_style_environments_become_agents_if_they_say_so_or_are_named():
    declared = episode(gymnasium.wrappers.TimeLimit(Pair(n_agents=2), 9)).rows
    named = episode(Pair, agents=["x", "y"]).rows
    for first, second in (declared["agent_0"], declared["agent_1"]), (named["x"], named["y"]):
        assert (first.observation.tolist(), first.reward.tolist()) == ([0, 1, 2], [1, 1, 0])
        assert (second.observation.tolist(), second.discount.tolist()) == (
            [5, 6, 7, 8],
            [1, 1, 0, 1],
        )
    with pytest.raises(ValueError, match=r"agents=\["):
        episode(Pair)
    assert make_env(Pair(n_agents=2), agents=()).agents == ["agent"]


def test_an_agent_that_comes_back_keeps_its_steps_and_rewards():
    script = functools.partial(Script, there=(0, 3), pay={1: 1, 2: 10, 3: 100, 4: 1000})
    rows = episode(script).rows["b"]
    assert rows.observation.tolist() == [0, 1, 3, 4]
    assert rows.reward.tolist() == [1, 0, 1110, 0]
    items, _ = whole(filled(script, episodes=1)["b"], tt.Transitions())
    assert items.next_time_step.observation.tolist() == [1, 4]
    assert episode(Script(there=(2, 3), pay={1: 5})).returns["b"] == 5


@pytest.mark.parametrize("convert", [lambda env: env, parallel_to_aec])
def test_a_reward_that_no_action_can_hold_is_an_error(convert):
    with pytest.raises(ValueError, match="agent 'b': it was paid 10"):
        episode(convert(Script(there=(0,), pay={3: 10})))


@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([Clock] * 2, autoreset_mode="SameStep"),
        lambda: DictInfoToList(SyncVectorEnv([Clock] * 2, autoreset_mode="SameStep")),
        lambda: AsyncVectorEnv([Clock] * 2, shared_memory=False),
    ],
)
def test_vector_episodes_are_whole_also_after_a_reset(make):
    with make_env(make) as env:
        for _ in range(2):
            for played in MultiAgentDriver(env).episodes(4):
                assert played.rows["agent"].observation.ravel().tolist() == [0, 1, 2, 3]


def test_a_copy_that_had_ended_before_a_reset_loses_no_step():
    short = functools.partial(Clock, flag=lambda time: time == 1)
    with make_env(AsyncVectorEnv([short, Clock], shared_memory=False)) as env:
        MultiAgentDriver(env).collect_step()
        for played in MultiAgentDriver(env).episodes(4):
            seen = played.rows["agent"].observation.ravel().tolist()
            assert seen == [[0, 1], [0, 1, 2, 3]][played.env]


def test_an_asynchronous_final_observation_is_refused_only_if_it_is_overwritten():
    with pytest.raises(ValueError, match="reuses the memory"):
        episode(AsyncVectorEnv([Clock], autoreset_mode="SameStep"))

    def round_trip():
        return gymnasium.wrappers.TransformObservation(Clock(), lambda seen: seen % 3, None)

    rows = episode(AsyncVectorEnv([round_trip], autoreset_mode="SameStep")).rows["agent"]
    assert rows.observation.ravel().tolist() == [0, 1, 2, 0]


def test_each_copy_of_a_vector_environment_gets_its_own_seed():
    vector = SyncVectorEnv([Clock] * 2)
    make_env(vector).copies.reset([70, 5])
    assert [member.seeds for member in vector.envs] == [[70], [5]]


TWO, THREE, BOX = np.int8([0, 1]), np.int8([1, 0, 0]), spaces.Box(0, 1)
MASKS = [
    (spaces.Discrete(3), THREE, [[1, 0, 0]]),
    (spaces.MultiDiscrete([2, 3]), (TWO, THREE), [[0, 1, 1, 0, 0]]),
    (spaces.MultiDiscrete([[2], [3]]), ((TWO,), (THREE,)), [[0, 1, 1, 0, 0]]),
    (spaces.MultiBinary(3), np.int8([0, 1, 2]), [[1, 0, 0, 1, 1, 1]]),
    (spaces.Dict(b=spaces.Discrete(2), a=BOX), {"b": TWO, "a": None}, [None, [0, 1]]),
    (
        spaces.Tuple([BOX, spaces.Discrete(2), spaces.MultiBinary(2)]),
        (None, None, TWO),
        [None, [1, 1], [1, 0, 0, 1]],
    ),
]


@pytest.mark.parametrize(("acted", "mask", "expected"), MASKS)
def test_every_form_of_mask_is_read(acted, mask, expected):
    def legal(spec, records):
        return [None if one is None else one[0].tolist() for one in spec.legal(records)]

    acted.sample(mask=mask)
    masked = functools.partial(Clock, lambda time: {"action_mask": mask}, acted=acted)
    members = [masked, functools.partial(Clock, acted=acted)]
    everything = [None if one is None else [1] * len(one) for one in expected]
    for vector in SyncVectorEnv(members), DictInfoToList(SyncVectorEnv(members)):
        spec, records = first_records(make_env(vector))
        assert (legal(spec, records), legal(spec, records[1:])) == (expected, everything)
    flat = [wrappers.FloatDictObservations(), wrappers.ScaleObservations()]
    for chain in [], flat:
        spec, records = first_records(make_env(masked, wrappers=chain))
        assert legal(spec, records) == expected
        for field, value in spec.everything_legal().items():
            records[field] = value
        assert legal(spec, records) == everything


def test_a_state_is_recorded_by_default_only_if_it_is_small():
    def fields(value, **options):
        env = make_env(Script(state=lambda time: value), **options)
        env.copies.reset(None)
        return len(env.copies.specs[JOINT].observation_fields)

    image = np.zeros((32, 32, 3), np.uint8)
    assert [fields(np.zeros(54)), fields(image), fields(np.zeros(9999))] == [1, 0, 0]
    assert [fields(image, state=True), fields(np.zeros(54), state=False)] == [1, 0]


@pytest.mark.filterwarnings("error:.*state")
def test_a_state_that_fails_once_every_agent_has_terminated_spoils_no_target():
    script = functools.partial(Script, state=lambda time: np.float32(12 / (4 - time)))
    items, info = filled(script, episodes=1).sample(tt.Transitions(), 50, aligned=True)
    expected = np.array([4, 6, 12, 0])[items["a"].time_step.observation]
    bootstrapped = items["a"].next_time_step.discount * info["a"].next_state
    np.testing.assert_array_equal(bootstrapped, expected)


def test_a_missing_last_state_is_not_zeros_if_an_agent_could_bootstrap_from_it():
    class LeavesEarly(Script):
        def step(self, actions):
            told, rewards, flags, stopped, infos = super().step(actions)
            return told, rewards, flags | {"b": False}, stopped | {"b": self.time == 2}, infos

    script = functools.partial(LeavesEarly, (0, 1), state=lambda time: np.float32(1 / (4 - time)))
    with pytest.warns(UserWarning, match="stored as NaN"):
        filled(script, episodes=1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_whole_number_in_one_copys_info_does_not_round_anothers(mode):
    members = [lambda v=value: Clock(info=lambda time: {"a": {"b": v}}) for value in (0, 0.5)]
    vector = gymnasium.vector.SyncVectorEnv(members, autoreset_mode=mode)
    items, _ = MultiAgentDriver(make_env(vector, info=["a/b"])).rollout(5)
    for name in ("info", "next_info"):
        assert items["agent"].action_step.info[name]["a/b"].tolist() == [[0] * 5, [0.5] * 5]
    assert "_add_info" not in vars(vector)


def test_a_state_that_fails_is_nan_unless_it_was_asked_for():
    script = functools.partial(Script, state=lambda time: np.float32(6 / (time - 2)))
    with pytest.warns(UserWarning, match="stored as NaN"):
        buffers = filled(script, episodes=1)
    items, info = buffers.sample(tt.Transitions(), 50, aligned=True)
    expected = np.array([-3, -6, np.nan, 6])[items["a"].time_step.observation]
    np.testing.assert_array_equal(info["a"].state, expected)
    with pytest.raises(ValueError, match=r"state=True.*ZeroDivisionError"):
        episode(script, state=True)


def progress(time):
    return {"far": {"x": time / 2 if time else 0}} | ({"won": True} if time == 3 else {})


Progress = functools.partial(Clock, progress)
NAMES = ["won", "far/x"]


@pytest.mark.parametrize(
    "make",
    [
        Progress,
        *[
            functools.partial(SyncVectorEnv, [Progress] * 2, autoreset_mode=mode)
            for mode in ("NextStep", "SameStep", "Disabled")
        ],
        lambda: DictInfoToList(SyncVectorEnv([Progress], autoreset_mode="SameStep")),
        lambda: Script(info=progress),
        lambda: parallel_to_aec(Script(info=progress)),
    ],
)
def test_infos_line_up_with_their_observation(make):
    for rows in episode(make, info=NAMES).rows.values():
        time, kept = rows.observation.ravel(), rows.policy_info
        assert kept["info"]["far/x"].tolist() == (time / 2).tolist()
        assert kept["has_info"]["far/x"].all()
        assert kept["info"]["won"].tolist() == kept["has_info"]["won"].tolist() == list(time == 3)


def test_an_info_that_does_not_fit_asks_for_an_example():
    make = functools.partial(Clock, lambda time: {"at": np.ones(2)} if time else {})
    with pytest.raises(ValueError, match=r"agent 'agent': info 'at'.*np.zeros\(\(2,\)"):
        episode(make, info=["at"])
    rows = episode(make, info={"at": np.zeros(2)}, wrappers=[wrappers.FrameSkip(2)]).rows["agent"]
    assert rows.policy_info["info"]["at"].tolist() == [[0, 0], [1, 1], [1, 1]]


def test_tf_agents_infos_are_kept_except_after_a_reset():
    class Counting(test_envs.CountingEnv):
        def get_info(self):
            return {"count": self.current_time_step().observation}

    batch = batched_py_environment.BatchedPyEnvironment([Counting(2), Counting(2)], False)
    for env in Counting(2), batch:
        rows = episode(env, info=["count"]).rows["agent"]
        assert rows.policy_info["has_info"]["count"].tolist() == [False, True, True]
        assert (rows.policy_info["info"]["count"] == rows.observation)[1:].all()


def test_transitions_show_the_infos_of_their_outcome(tmp_path):
    env = make_env(Progress, info=NAMES)
    with tt.TFRecordWriter(tmp_path / "run") as writer:
        MultiAgentDriver(env, observers=[writer]).run(episodes=1)
    for view, won in (tt.Transitions(), [0, 0, 1]), (tt.Transitions(2, 0.9, history=2), [0, 1, 1]):
        info = whole(tmp_path / "run", view)[0].action_step.info
        assert info["next_info"]["won"].tolist() == info["has_next_info"]["won"].tolist() == won
        assert info["info"]["far/x"].tolist() == [0, 0.5, 1]


def test_a_stock_agent_trains_on_transitions_with_infos():
    env = make_env(Progress, info=NAMES)
    step, action = env.time_step_spec(), env.action_spec()
    network = networks.q_network.QNetwork(step.observation, action, fc_layer_params=(4,))
    agent = agents.DqnAgent(step, action, network, tf_keras.optimizers.SGD())
    items, _ = next(iter(datasets.sample(filled(env, episodes=1)["agent"], tt.Transitions(), 4)))
    assert agent.train(items).loss > 0


def test_text_is_kept_as_bytes_or_left_out():
    class Talking(Clock):
        observation_space = spaces.Dict(say=spaces.Text(3, charset="aé"), n=spaces.Discrete(9))

        def reset(self, seed=None, options=None):
            super().reset()
            return {"say": "a", "n": 0}, {}

        def step(self, action):
            seen, *rest = super().step(action)
            return {"say": "é" * int(seen[0]), "n": int(seen[0])}, *rest

    for make in Talking, lambda: SyncVectorEnv([Talking], autoreset_mode="SameStep"):
        said = episode(make).rows["agent"].observation["say"]
        assert [bytes(row).rstrip(b"\0").decode() for row in said] == ["a", "é", "éé", "ééé"]
        assert list(episode(make, fields=["n"]).rows["agent"].observation) == ["n"]


def test_ids_and_statistics_reach_workers(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", "tests.toys:Masked")
    monkeypatch.setitem(gymnasium.registry, "Local-v0", spec)
    with make_env(lambda: NormalizeObservation(gymnasium.make("Local-v0")), workers=1) as env:
        MultiAgentDriver(env).run(steps=20)
        with env.twin() as twin:
            env.sync_twin(twin)
            MultiAgentDriver(twin).run(steps=5)
            [[(_, ours)]], [[(_, theirs)]] = env.copies.statistics(), twin.copies.statistics()
    assert ours.count == theirs.count > 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: NormalizeObservation(Clock()),
        lambda: gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([Clock])),
    ],
)
def test_a_twin_of_an_instance_is_apart_and_normalises_as_it_does(make):
    instance = make()
    env = make_env(instance)
    twin = env.twin()
    MultiAgentDriver(env).run(steps=20)
    env.sync_twin(twin)
    mean, deviation = instance.obs_rms.mean.copy(), np.sqrt(instance.obs_rms.var)
    (played,) = MultiAgentDriver(twin).episodes(1)
    expected = (np.arange(4) - mean) / deviation
    np.testing.assert_allclose(played.rows["agent"].observation.ravel(), expected, atol=1e-5)
    assert instance.obs_rms.mean == mean


def test_a_twin_is_refused_where_a_copy_would_use_the_original():
    inner = Clock()
    outer = gymnasium.wrappers.TransformObservation(inner, lambda _: inner.seen, None)
    with pytest.raises(ValueError, match="Give make_env a factory"):
        make_env(lambda: outer).twin()


def test_agents_with_equal_spaces_share_a_spec():
    env = make_env(toys.Shifts, wrappers=[wrappers.ScaleObservations()])
    assert env.spec("a") is env.spec("b")


def test_what_cannot_be_made_says_what_to_do():
    class Control:
        reset = step = observation_spec = action_spec = None

    with pytest.raises(TypeError, match="Shimmy"):
        make_env(Control())
    with pytest.raises(gymnasium.error.Error, match="import that first"):
        make_env("Nowhere-v0")
    with pytest.raises(Exception, match="Available version"):
        make_env("classic/tictactoe-v1")


@pytest.mark.parametrize("method", ["reset", "step"])
def test_the_old_gym_api_is_named(method):
    old = {"reset": lambda seed: np.zeros(2), "step": lambda action: (np.zeros(1), 0.0, False, {})}
    env = Clock()
    setattr(env, method, old[method])
    with pytest.raises(ValueError, match=f"{method}.*old Gym API"):
        MultiAgentDriver(env).run(steps=2)
