"""Q-learning from replay in a turn-based game with action masks: tic-tac-toe against random moves.

A player's next observation is its own next turn, and the loser's -1 lands on its last move. So the
learner needs to know nothing of turns.

    pip install pygame-ce
    python examples/turn_based_dqn.py
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

GAMMA, BATCH_SIZE, STEPS_A_ROUND, UPDATES_A_ROUND, EVALUATION_GAMES = 0.95, 256, 320, 20, 400
LEARNER, OPPONENT, LOSING_REWARD = "player_1", "player_2", -1.0


def network():
    board = keras.Input((3, 3, 2), name="observation")
    legal = keras.Input((9,), name="action_mask")  # The driver applies it, and so must the target.
    hidden = keras.layers.Dense(128, "relu")(keras.layers.Flatten()(board))
    return keras.Model({"observation": board, "action_mask": legal}, keras.layers.Dense(9)(hidden))


def make_update(model, optimizer):
    @tf.function
    def update(transitions):
        start, move, end = transitions
        is_legal = end.observation["action_mask"] == 1
        next_values = tf.where(is_legal, model(end.observation), LOSING_REWARD)
        target = end.reward + GAMMA * end.discount * tf.reduce_max(next_values, axis=1)
        with tf.GradientTape() as tape:
            value = tf.gather(model(start.observation), move.action, batch_dims=1)
            loss = tf.reduce_mean(tf.square(value - target))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return update


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    model = network()
    update = make_update(model, keras.optimizers.Adam(3e-3))
    policies = {LEARNER: collectors.EpsilonGreedy(collectors.Critic(model), 0.3), OPPONENT: None}
    buffers = tt.AgentBuffers(capacity=50_000, seed=options.seed)
    env = collectors.make_env("classic/tictactoe-v3", num_envs=16)
    driver = collectors.MultiAgentDriver(env, policies, buffers, seed=options.seed)
    batches = iter(datasets.sample(buffers[LEARNER], tt.Transitions(), BATCH_SIZE))

    for _ in range(options.rounds):
        driver.run(steps=STEPS_A_ROUND, progress=False)
        for _ in range(UPDATES_A_ROUND):
            transitions, _ = next(batches)
            update(transitions)

    for name, policy in (("random", None), ("trained", policies[LEARNER])):
        result = driver.evaluate(EVALUATION_GAMES, policies={LEARNER: policy})
        print(f"{name}: {result.returns[LEARNER].mean():.2f}")


if __name__ == "__main__":
    main()
