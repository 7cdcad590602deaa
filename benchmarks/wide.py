"""Times each feature through each interface, on inputs unlike those of the main table."""

import functools
import subprocess
import sys
import tempfile
import time

import gymnasium
import numpy as np
import optree
from pettingzoo import ParallelEnv

import trajectory_tools as tt
from benchmarks.work import rate
from trajectory_tools import collectors, datasets

SECONDS = 0.25
RANDOM = np.random.default_rng(0)
OBSERVATIONS = {
    "17 floats": lambda n: RANDOM.random((n, 17), np.float32),
    "30 leaves": lambda n: {f"leaf{i}": RANDOM.random((n, 3), np.float32) for i in range(30)},
    "int64 and a string": lambda n: {
        "tokens": RANDOM.integers(50_000, size=(n, 16)),
        "say": np.array([b"pick up the red block"] * n, object),
    },
    "224x224x3": lambda n: RANDOM.integers(255, size=(n, 224, 224, 3), dtype=np.uint8),
}
# The observation, steps an episode, rows, batch size and whether the buffer is on disk.
SHAPES = [
    ("17 floats", 200, 100_000, 256, False),
    ("17 floats", 3, 100_000, 256, False),
    ("17 floats", 10_000, 100_000, 256, False),
    ("17 floats", 200, 100_000, 1, False),
    ("17 floats", 200, 100_000, 4096, False),
    ("17 floats", 200, 100_000, 256, True),
    ("30 leaves", 200, 50_000, 256, False),
    ("int64 and a string", 200, 50_000, 256, False),
    ("224x224x3", 200, 1000, 32, False),
]


def per_second(step, units=1):
    return rate(step, units)(SECONDS)


def once(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def table(header, lines):
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for line in lines:
        cells = [c if isinstance(c, str) else f"{c:,.0f}" if c >= 100 else f"{c:.3g}" for c in line]
        print(f"| {' | '.join(cells)} |", flush=True)


def filled(name, steps, rows, **options):
    episode = optree.tree_map(lambda leaf: leaf[0], tt.testing.dummy_trajectory(1, steps + 1))
    episode = episode._replace(observation=OBSERVATIONS[name](steps + 1))
    buffer = tt.ReplayBuffer(capacity=rows, **options)
    for _ in range(rows // (steps + 1) + 2):
        buffer.add_episode(episode)
    return buffer


def buffer_line(scratch, name, steps, rows, batch, disk):
    folder = scratch if disk else None
    buffer = filled(name, steps, rows, directory=folder)
    stacks = tt.Transitions(3, 0.99, history=4)
    yield f"{name}, episodes of {steps:,}, batch {batch:,}{', on disk' * disk}"
    for view in (tt.Transitions(), stacks, tt.Windows(4)):
        yield per_second(functools.partial(buffer.sample, view, batch), batch)
    yield per_second(iter(datasets.sample(buffer, tt.Windows(4), batch)).__next__, batch)
    yield per_second(
        iter(datasets.single_pass(buffer, tt.Windows(4), batch).repeat()).__next__, batch
    )
    weighted = filled(name, steps, rows, directory=folder, priorities=tt.Prioritized())
    batches, errors = iter(datasets.sample(weighted, stacks, batch)), RANDOM.random(batch)
    yield per_second(lambda: weighted.update_priorities(next(batches)[1].ids, errors), batch)
    yield per_second(lambda: buffer.sample(tt.Episodes(), 2), 2 * (steps + 1))
    row = optree.tree_map(lambda leaf: leaf[:, 0], buffer.sample(tt.Windows(1), 1)[0])
    yield per_second(lambda: buffer.add_batch(row))


def files_line(scratch, name, steps, rows):
    buffer, run = filled(name, steps, rows), f"{scratch}/run"
    yield f"{name}, episodes of {steps:,}"
    yield per_second(lambda: tt.export(buffer, run, overwrite=True), rows)
    for read in (
        tt.load,
        tt.check,
        datasets.statistics,
        lambda path: list(datasets.rows(path, 512)),
    ):
        yield per_second(functools.partial(read, run), rows)
    yield per_second(lambda: buffer.save(f"{scratch}/save"), rows)
    buffer = filled(name, steps, min(rows, 200 * (steps + 1)))
    for format in ("rlds", "minari"):
        export = functools.partial(
            tt.export, buffer, f"{scratch}/{format}", format=format, overwrite=True
        )
        yield per_second(export, len(buffer))
        yield per_second(functools.partial(tt.load, f"{scratch}/{format}"), len(buffer))


class Crowd(ParallelEnv):
    """A PettingZoo environment that costs next to nothing."""

    metadata = {}  # noqa: RUF012

    def __init__(self, count):
        self.possible_agents = [f"agent_{i}" for i in range(count)]

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 1, (17,), np.float32)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self._steps = self.possible_agents, 0
        return dict.fromkeys(self.agents, np.zeros(17, np.float32)), {}

    def step(self, actions):
        self._steps += 1
        self.agents = self.agents if self._steps < 100 else []
        values = np.zeros(17, np.float32), 1.0, not self.agents, False
        return *(dict.fromkeys(actions, value) for value in values), {}


def collecting_line(title, source, copies):
    import keras

    env, buffers = collectors.make_env(source, copies), tt.AgentBuffers(20_000)
    observed, count = (
        env.observation_spec(env.agents[0]),
        env.action_spec(env.agents[0]).maximum + 1,
    )
    model = keras.Sequential(
        [keras.layers.Flatten(), keras.layers.Dense(64), keras.layers.Dense(int(count))]
    )
    pick = (lambda x: x["observation"]) if isinstance(observed, dict) else (lambda x: x)
    critic = collectors.Critic(lambda x: model(keras.ops.cast(pick(x), "float32")), compile=True)
    model(np.zeros((1, *pick(observed).shape), np.float32))
    yield title
    for policy in (None, collectors.EpsilonGreedy(critic)):
        driver = collectors.MultiAgentDriver(env, policy, buffers, seed=0)
        yield 1e6 / per_second(functools.partial(driver.run, 50 * copies, progress=False), 50)
    yield 1e6 / per_second(driver.collect_step)
    for aligned in (False, len(buffers) > 1):
        yield 1e6 / per_second(
            functools.partial(buffers.sample, tt.Transitions(), 256, aligned=aligned)
        )


def start_up(scratch):
    buffer = filled("17 floats", 200, 201_000)
    tt.export(buffer, f"{scratch}/many", shard_bytes=44_000)
    shards = len(tt.Files(f"{scratch}/many").series["agent"].whole.shards)
    first = (
        "from trajectory_tools import datasets as d; next(iter(d.sample({!r}, tt.Windows(4), 9)))"
    )
    tt.export(filled("17 floats", 200, 1000), f"{scratch}/few")
    programs = {
        "`import trajectory_tools`": "",
        "`import tensorflow`, for scale": "import tensorflow",
        "From Python's start to a first batch": first.format(f"{scratch}/few"),
        f"The same from {shards:,} shards": first.format(f"{scratch}/many"),
    }
    for title, code in programs.items():
        command = [sys.executable, "-c", f"import trajectory_tools as tt; {code}"]
        yield (
            title,
            once(functools.partial(subprocess.run, command, check=True, capture_output=True)),
        )
    for words in (["--help"], ["inspect", f"{scratch}/many"]):
        command = [sys.executable, "-m", "trajectory_tools.cli", *words]
        run = functools.partial(subprocess.run, command, check=True, capture_output=True)
        yield f"`trajectory-tools {words[0]}`", once(run)


def main():
    parts = sys.argv[1:] or ["buffers", "files", "collecting", "start"]
    with tempfile.TemporaryDirectory() as scratch:
        if "buffers" in parts:
            table(
                [
                    "Items a second",
                    "Transitions",
                    "3-step stacks",
                    "Windows(4)",
                    "The same, tf.data",
                    "Single pass",
                    "Prioritised stacks, tf.data",
                    "Episodes, rows",
                    "Rows added singly",
                ],
                (list(buffer_line(scratch, *shape)) for shape in SHAPES),
            )
        if "files" in parts:
            table(
                [
                    "Rows a second",
                    "export",
                    "load",
                    "check",
                    "statistics",
                    "rows",
                    "save",
                    "To RLDS",
                    "From RLDS",
                    "To Minari",
                    "From Minari",
                ],
                (
                    list(files_line(scratch, *shape))
                    for shape in dict.fromkeys(s[:3] for s in SHAPES)
                ),
            )
        if "collecting" in parts:
            crowds = [(f"{n} agents", functools.partial(Crowd, n), 1) for n in (2, 20, 100)]
            others = [
                ("256 CartPoles", "CartPole-v1", 256),
                ("8 tic-tac-toes", "classic/tictactoe-v3", 8),
            ]
            table(
                [
                    "Microseconds",
                    "A tick, random",
                    "A tick, shared critic",
                    "The same, collect_step",
                    "256 transitions of each agent",
                    "The same, aligned",
                ],
                (list(collecting_line(*case)) for case in crowds + others),
            )
        if "start" in parts:
            table(["Start-up", "Seconds"], start_up(scratch))


if __name__ == "__main__":
    main()
