"""Three agents learn to cover three landmarks; then a clone learns from their recordings."""

import argparse
import os
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.filterwarnings("ignore", category=SyntaxWarning)  # From TF-Agents' own source.

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from mpe2 import simple_spread_v4
from tqdm.auto import trange

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

# trajectory_tools comes first: it points TF-Agents at the Keras that it needs.
from tf_agents import agents, networks  # isort: skip

COPIES, WORKERS, CAPACITY = 16, 2, 100_000
BATCH_SIZE, GAMMA, N_STEP, HISTORY = 256, 0.9, 3, 2
STEPS_A_ROUND, UPDATES_A_ROUND = 400, 50


def make_env():
    return collectors.make_env(simple_spread_v4, COPIES, WORKERS, state=False)


def make_team(env):
    return {
        name: make_agent(env.time_step_spec(name), env.action_spec(name)) for name in env.agents
    }


def make_agent(time_step_spec, action_spec):
    network = networks.q_network.QNetwork(
        time_step_spec.observation, action_spec, fc_layer_params=(64, 64)
    )
    agent = agents.dqn.dqn_agent.DdqnAgent(
        time_step_spec,
        action_spec,
        network,
        tf.keras.optimizers.Adam(1e-3, jit_compile=False),
        epsilon_greedy=0.15,
        n_step_update=N_STEP,
        gamma=GAMMA,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
        target_update_tau=0.01,
    )
    agent.initialize()
    return agent


def updater(team):
    """A round's updates of every agent, each from its own items, in one compiled call."""

    @tf.function(jit_compile=True)
    def update(items):
        batches = tf.nest.map_structure(
            lambda leaf: tf.reshape(leaf, [UPDATES_A_ROUND, BATCH_SIZE, *leaf.shape[1:]]), items
        )
        for i in tf.range(UPDATES_A_ROUND):
            for name, agent in team.items():
                agent.train(tf.nest.map_structure(lambda leaf, i=i: leaf[i], batches[name]))

    return update


def train(env, team, seed):
    """Collects and trains, round after round. Yields the mean return of each one's episodes."""
    buffers = tt.AgentBuffers(CAPACITY, seed=seed)
    policies = {name: agent.collect_policy for name, agent in team.items()}
    driver = collectors.MultiAgentDriver(env, policies, buffers, seed=seed)
    view = tt.Transitions(N_STEP, GAMMA)
    batches = iter(datasets.sample(buffers, view, UPDATES_A_ROUND * BATCH_SIZE))
    update = updater(team)
    while True:
        result = driver.run(steps=STEPS_A_ROUND, progress=False)
        update(next(batches)[0])
        yield team_returns(result).mean()


def clone(folder, env, updates, seed):
    """A Keras model for each agent, which imitates it from windows of its recorded history."""
    policies = {}
    for name, buffer in tt.load(folder).items():
        windows = datasets.sample(buffer, tt.Windows(HISTORY), BATCH_SIZE, seed)
        examples = windows.map(lambda window, _: (window.observation, window.action[:, -1]))
        model = keras.Sequential(
            [
                keras.Input((HISTORY, *env.observation_spec(name).shape)),
                keras.layers.Flatten(),
                keras.layers.Dense(128, "relu"),
                keras.layers.Dense(128, "relu"),
                keras.layers.Dense(int(env.action_spec(name).maximum) + 1),
            ]
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(2e-3), loss, jit_compile=True)
        model.fit(examples, steps_per_epoch=updates, shuffle=False, verbose=0)
        policies[name] = collectors.Actor(model, history=HISTORY, sample=False)
    return policies


def team_returns(result):
    """Each episode's return, averaged over the agents."""
    return np.mean(list(result.returns.values()), axis=0)


def plot(curve, scores, path):
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    steps = STEPS_A_ROUND * np.arange(1, len(curve) + 1)
    axes.plot(steps, curve, color="0.75", linewidth=1, label="while exploring")
    for color, (name, returns) in enumerate(scores.items()):
        axes.axhline(returns.mean(), color=f"C{color}", label=f"{name}: {returns.mean():.1f}")
    axes.set(xlabel="environment steps", ylabel="mean return", title="simple_spread, three agents")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("build/demo"))
    options = parser.parse_args()
    seed, rounds, folder = options.seed, options.rounds, options.out / "experience"
    tf.keras.utils.set_random_seed(seed)
    keras.utils.set_random_seed(seed)

    env = make_env()
    team = make_team(env)
    training = train(env, team, seed)
    curve = [next(training) for _ in trange(rounds, desc="Training", unit=" rounds")]
    trained = {name: agent.policy for name, agent in team.items()}

    print(f"Recording the trained agents in {folder}, and cloning them from it")
    recorded = tt.AgentBuffers()
    collectors.MultiAgentDriver(env, trained, recorded, seed=seed + 1000).run(episodes=3 * rounds)
    tt.export(recorded, folder, overwrite=True)
    cloned = clone(folder, env, 10 * rounds, seed)

    scores = {}
    for name, policies in (("random", None), ("trained", trained), ("cloned", cloned)):
        driver = collectors.MultiAgentDriver(env, policies, seed=seed + 2000)
        scores[name] = team_returns(driver.run(episodes=100, progress=False))
    print("Mean return over 100 fresh episodes, with its standard error:")
    errors = {name: one.std(ddof=1) / np.sqrt(len(one)) for name, one in scores.items()}
    for name, returns in scores.items():
        lead = (returns.mean() - scores["random"].mean()) / np.hypot(errors[name], errors["random"])
        against = "" if name == "random" else f"  ({lead:+.1f} standard errors against random)"
        print(f"  {name:8}{returns.mean():7.2f} ± {errors[name]:.2f}{against}")
    plot(curve, scores, options.out / "returns.png")
    print(f"The plot is in {options.out / 'returns.png'}")


if __name__ == "__main__":
    main()
