"""The demo's collect-and-train loop, against the same loop written with TF-Agents alone."""

import collections
import contextlib
import statistics
import time

import numpy as np
import tensorflow as tf
from mpe2 import simple_spread_v4

import trajectory_tools as tt
from examples import demo
from trajectory_tools import collectors, datasets

from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer  # isort: skip
from tf_agents.trajectories import from_transition  # isort: skip

CAPACITY, ROUNDS, ROUNDS_A_TURN = 100_000, 5, 3
PARTS = "collecting", "sampling", "training"


def make_team():
    env = collectors.make_env(simple_spread_v4, demo.COPIES, state=False)
    return env, {a: demo.make_agent(env.time_step_spec(a), env.action_spec(a)) for a in env.agents}


def ours():
    env, team = make_team()
    buffers = tt.AgentBuffers(CAPACITY)
    policies = {name: agent.collect_policy for name, agent in team.items()}
    driver = collectors.MultiAgentDriver(env, policies, buffers, seed=0)
    view = tt.Transitions(demo.N_STEP, demo.GAMMA)
    batches = iter(datasets.sample(buffers, view, demo.UPDATES_A_ROUND * demo.BATCH_SIZE))
    return (
        lambda: driver.run(demo.STEPS_A_ROUND, progress=False),
        lambda: next(batches)[0],
        demo.updater(team),
    )


class Copies:
    """The PettingZoo copies as batched time steps by agent. All episodes end together."""

    def __init__(self):
        self._envs = [simple_spread_v4.parallel_env() for _ in range(demo.COPIES)]
        self.steps = self._pack(0, [env.reset(seed=i)[0] for i, env in enumerate(self._envs)])

    def _pack(self, kind, observations, rewards=None):
        ones = np.ones(demo.COPIES, np.float32)
        return {
            name: tt.TimeStep(
                np.full(demo.COPIES, kind, np.int32),
                np.float32([own[name] for own in rewards]) if rewards else 0 * ones,
                ones,
                np.stack([own[name] for own in observations]),
            )
            for name in observations[0]
        }

    def step(self, actions):
        """Returns how many environment steps were taken."""
        if not self._envs[0].agents:
            self.steps = self._pack(0, [env.reset()[0] for env in self._envs])
            return 0
        results = [
            env.step({name: own[i] for name, own in actions.items()})
            for i, env in enumerate(self._envs)
        ]
        self.steps = self._pack(1 if self._envs[0].agents else 2, *list(zip(*results))[:2])
        return demo.COPIES


def theirs(fused):
    """A function for each policy, buffer and train step; or all that can be fused, with XLA."""
    (_, team), copies = make_team(), Copies()
    buffers = {
        name: TFUniformReplayBuffer(agent.collect_data_spec, demo.COPIES, CAPACITY // demo.COPIES)
        for name, agent in team.items()
    }

    def store(rows):
        written = []
        for name, row in rows.items():  # Unchained, these can deadlock on few cores.
            with tf.control_dependencies(written):
                written = [buffers[name].add_batch(row)]

    def act(steps):
        return {name: team[name].collect_policy.action(step) for name, step in steps.items()}

    def each(function, **options):
        if fused:
            return tf.function(function, **options)
        compiled = {name: tf.function(function) for name in team}
        return lambda values: {n: (compiled[n]({n: v}) or {}).get(n) for n, v in values.items()}

    def train(items):
        for name, own in items.items():
            team[name].train(own)

    act, store = each(act, jit_compile=True), each(store)

    def collect():
        taken = 0
        while taken < demo.STEPS_A_ROUND:
            before, chosen = copies.steps, act(copies.steps)
            taken += copies.step({name: own.action.numpy() for name, own in chosen.items()})
            store({n: from_transition(before[n], chosen[n], copies.steps[n]) for n in team})

    def batches(size):
        parts = {n: b.as_dataset(size, demo.N_STEP + 1) for n, b in buffers.items()}
        return tf.data.Dataset.zip({n: own.map(lambda x, _: x) for n, own in parts.items()})

    if fused:
        rounds = iter(batches(demo.UPDATES_A_ROUND * demo.BATCH_SIZE).prefetch(1))
        return collect, rounds.__next__, demo.updater(team)
    singles, update = iter(batches(demo.BATCH_SIZE).prefetch(3)), each(train)
    return collect, singles.__next__, update, demo.UPDATES_A_ROUND


@contextlib.contextmanager
def timed(seconds, part):
    began = time.perf_counter()
    yield
    seconds[part] += time.perf_counter() - began


def turn(collect, sample, update, calls=1):
    """Seconds for one round of the demo, by part."""
    seconds = collections.Counter()
    for _ in range(ROUNDS_A_TURN):
        with timed(seconds, "collecting"):
            collect()
        for _ in range(calls):
            with timed(seconds, "sampling"):
                items = sample()
            with timed(seconds, "training"):
                update(items)
    return {part: seconds[part] / ROUNDS_A_TURN for part in PARTS}


def main():
    loops = {"ours": ours(), "TF-Agents, usual": theirs(False), "TF-Agents, best": theirs(True)}
    turns = [{name: turn(*loop) for name, loop in loops.items()} for _ in range(ROUNDS + 1)][1:]
    print(
        "| Loop | Collecting, ms | Sampling | Training | Waiting for data | Times as long as ours |"
    )
    print("|---|---|---|---|---|---|")
    for name in loops:
        parts = [1000 * statistics.median(own[name][part] for own in turns) for part in PARTS]
        ratios = [sum(own[name].values()) / sum(own["ours"].values()) for own in turns]
        print(
            f"| {name} | {' | '.join(f'{ms:.0f}' for ms in parts)} | {parts[1] / sum(parts):.1%} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
