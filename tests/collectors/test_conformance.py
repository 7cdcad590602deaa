"""On real environments, the stored rows equal those of a plain loop with the same actions."""

import collections
import copy
import functools
import importlib.util

import ale_py
import gymnasium
import numpy as np
import optree
import pettingzoo
import pytest
import vizdoom
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import AECEnv, ParallelEnv
from vizdoom import gymnasium_wrapper  # noqa: F401  (registers the environments)

import trajectory_tools as tt
from tests import toys
from tests.conftest import skip_outside_ci
from tests.twin import FIRST, LAST, MID, whole
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow

gymnasium.register_envs(ale_py)
in_turns = functools.partial(pettingzoo.make, "aec")
at_once = functools.partial(pettingzoo.make, "parallel")


def multiwalker():
    if importlib.util.find_spec("Box2D") is None:
        skip_outside_ci("Box2D is missing. `make test` builds it where SWIG is installed")
    return at_once("sisl/multiwalker-v10")


ENVIRONMENTS = {
    "spread": (simple_spread_v4.parallel_env, 2),
    "speaker and listener": (simple_speaker_listener_v4.parallel_env, 2),
    "continuous adversary": (lambda: simple_adversary_v3.parallel_env(continuous_actions=True), 2),
    "spread in turns": (simple_spread_v4.env, 2),
    "tic-tac-toe": (lambda: in_turns("classic/tictactoe-v3"), 10),
    "poker": (lambda: in_turns("classic/leduc_holdem-v4"), 30),
    "zombies": (
        lambda: at_once("butterfly/knights_archers_zombies-v11", spawn_delay=2, max_cycles=200),
        2,
    ),
    "multiwalker": (multiwalker, 2),
    "foraging": (lambda: gymnasium.make("lbforaging:Foraging-5x5-2p-1f-v3"), 6),
    "minigrid": (lambda: gymnasium.make("minigrid:MiniGrid-Fetch-5x5-N2-v0"), 4),
    "joining": (toys.Shifts, 2),
    "cart pole": (lambda: gymnasium.make("CartPole-v1"), 4),
    "pendulum": (lambda: gymnasium.make("Pendulum-v1"), 2),
    "pong": (lambda: gymnasium.make("ALE/Pong-v5", max_episode_steps=40), 2),
    "doom": (lambda: gymnasium.make("VizdoomBasic-v1", frame_skip=20), 2),
}


def as_stored(leaf):
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode().ljust(128, b"\0"), np.uint8)
    return leaf


def plain_loop(env, seed, episodes, actions):
    """Each agent's steps in each episode, as (observation, reward, terminated)."""
    for number in range(episodes):
        steps = collections.defaultdict(list)

        def see(agent, observation, reward=0, terminated=False, steps=steps):
            steps[agent].append((copy.deepcopy(observation), reward, terminated))

        start = env.reset(seed=None if number else seed)
        if isinstance(env, AECEnv):
            for agent in env.agent_iter():
                observation, reward, terminated, truncated, _ = env.last()
                see(agent, observation, reward, terminated)
                env.step(None if terminated or truncated else next(actions[agent]))
        elif isinstance(env, ParallelEnv):
            for agent in env.agents:
                see(agent, start[0][agent])
            while env.agents:
                chosen = {agent: next(actions[agent]) for agent in env.agents}
                observations, rewards, terminations, _, _ = env.step(chosen)
                for agent in {*chosen, *env.agents}:
                    see(agent, observations[agent], rewards[agent], terminations[agent])
        elif hasattr(env.unwrapped, "n_agents"):
            agents = [f"agent_{i}" for i in range(env.unwrapped.n_agents)]
            for agent, observation in zip(agents, start[0]):
                see(agent, observation)
            terminated = truncated = False
            while not (terminated or truncated):
                chosen = tuple(next(actions[agent]) for agent in agents)
                observations, rewards, terminated, truncated, _ = env.step(chosen)
                for agent, observation, reward in zip(agents, observations, rewards):
                    see(agent, observation, reward, terminated)
        else:
            see("agent", start[0])
            terminated = truncated = False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(next(actions["agent"]))
                see("agent", observation, reward, terminated)
        yield steps


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_rows_equal_a_plain_loop(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom writes its settings here.
    make, count = ENVIRONMENTS[name]
    buffers = tt.AgentBuffers(5000)
    with collectors.MultiAgentDriver(make, None, buffers, seed=3) as driver:
        result = driver.run(episodes=count)
    stored = {a: next(datasets.rows(b, 5000).as_numpy_iterator()) for a, b in buffers.items()}
    actions = {agent: iter(rows.action[rows.step_type != LAST]) for agent, rows in stored.items()}
    env = make()
    played = list(plain_loop(env, driver.env_seeds[0], count, actions))
    env.close()
    assert len(played) == result.episodes == count
    assert set(stored) == {agent for episode in played for agent in episode}
    for agent, rows in stored.items():
        observations, expected, returns = [], [], []
        for steps in (episode[agent] for episode in played if agent in episode):
            observations += [step[0] for step in steps]
            step_types = [FIRST, *[MID] * (len(steps) - 2), LAST][-len(steps) :]
            outcomes = [[reward, not ended] for _, reward, ended in steps[1:]] + [[0, 1]]
            outcomes[0][0] += steps[0][1]
            expected += [
                [a, b, *o] for a, b, o in zip(step_types, [*step_types[1:], FIRST], outcomes)
            ]
            returns.append(sum(step[1] for step in steps))
        found = np.stack([rows.step_type, rows.next_step_type, rows.reward, rows.discount], 1)
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        seen = optree.tree_map(
            lambda *leaves: np.stack(list(map(as_stored, leaves))), *observations
        )
        for ours, theirs in zip(*map(optree.tree_leaves, (rows.observation, seen))):
            np.testing.assert_array_equal(ours, theirs.astype(ours.dtype))
        np.testing.assert_allclose(result.returns[agent], returns)
        totals = whole(buffers[agent], tt.Episodes())[0].reward.sum(axis=1)
        np.testing.assert_allclose(totals, returns, rtol=1e-5, atol=1e-5)
    assert {problem.kind for problem in tt.check(buffers)} <= {"out of bounds"}


def test_the_losers_last_move_gets_the_loss():
    moves = {"player_1": iter([0, 1, 2]), "player_2": iter([3, 4])}
    policies = {agent: lambda _, script=script: [next(script)] for agent, script in moves.items()}
    (episode,) = collectors.MultiAgentDriver("classic/tictactoe-v3", policies).episodes(1)
    assert episode.rows["player_2"].reward.tolist() == [0, -1, 0]
    assert episode.rows["player_2"].observation["observation"][-1].sum(axis=(0, 1)).tolist() == [
        2,
        3,
    ]
    assert (episode.length, dict(episode.returns)) == (5, {"player_1": 1, "player_2": -1})


def monster(env, agent):
    state = env.unwrapped.game.get_state()
    for thing in state.labels if state else ():
        if thing.object_name == "Cacodemon":
            position = [thing.object_position_x, thing.object_position_y]
            return {"angle": thing.object_angle, "position": position}
    return None


def test_doom_labels_reach_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"frame_skip": 20, "labels_buffer_enabled": True}
    options["screen_resolution"] = vizdoom.ScreenResolution.RES_160X120
    labels = collectors.Labels(monster, like={"angle": 0.0, "position": np.zeros(2, np.float32)})
    env = collectors.make_env("VizdoomBasic-v1", env_kwargs=options, labels=labels)
    with env, tt.TFRecordWriter(tmp_path / "run") as writer:
        collectors.MultiAgentDriver(env, observers=[writer]).run(episodes=3)
    rows = next(datasets.rows(tmp_path / "run", 1000).as_numpy_iterator())
    present, label = rows.policy_info["has_label"], rows.policy_info["label"]
    assert (rows.step_type == FIRST).sum() == (rows.step_type == LAST).sum() == 3
    assert present[rows.step_type == FIRST].all()
    assert not present[rows.step_type == LAST].any()
    assert label["position"][present].any(axis=1).all()
    assert not label["position"][~present].any()
