"""PPO that learns tic-tac-toe against a pool of its own frozen snapshots.

One network plays both seats. Each seat has a driver that records the learner's moves alone, while
the other seat draws a snapshot for each game. The learner meets a random opponent only at the end.

    pip install pygame-ce
    python examples/self_play.py --seed 0 --folder checkpoints/self-play

Run it again with the same folder to resume.
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import collectors

COPIES, ROLLOUT_LENGTH, BATCH_SIZE, EPOCHS = 64, 16, 256, 4
GAMMA, LAMBDA, CLIP, ENTROPY_BONUS, LEARNING_RATE = 1.0, 0.9, 0.2, 0.05, 2e-3
POOL_SIZE, ROUNDS_A_SNAPSHOT, EVALUATION_GAMES = 5, 10, 500
OPPONENTS = {"player_1": "player_2", "player_2": "player_1"}


def network():
    board = keras.Input((3, 3, 2), name="observation")
    legal = keras.Input((9,), name="action_mask")  # The driver applies it, and so must the loss.
    hidden = keras.layers.Dense(128, "relu")(keras.layers.Flatten()(board))
    hidden = keras.layers.Dense(128, "relu")(hidden)
    outputs = {"logits": keras.layers.Dense(9)(hidden), "value": keras.layers.Dense(1)(hidden)}
    return keras.Model({"observation": board, "action_mask": legal}, outputs)


def make_update(model, optimizer):
    optimizer.build(model.trainable_weights)

    @tf.function(reduce_retracing=True)
    def update(moves, advantages, returns):
        observation = moves.time_step.observation
        with tf.GradientTape() as tape:
            outputs = model(observation)
            logits = tf.where(observation["action_mask"] == 1, outputs["logits"], -1e9)
            log_probs = tf.nn.log_softmax(logits)
            taken = tf.gather(log_probs, moves.action_step.action, batch_dims=1)
            ratio = tf.exp(taken - moves.action_step.info["log_prob"])
            clipped = tf.clip_by_value(ratio, 1 - CLIP, 1 + CLIP)
            gain = tf.minimum(ratio * advantages, clipped * advantages)
            entropy = -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=-1)
            value_error = tf.square(outputs["value"][:, 0] - returns)
            loss = tf.reduce_mean(value_error - gain - ENTROPY_BONUS * entropy)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return update


def train_seat(driver, seat, model, update):
    items, info = driver.rollout(ROLLOUT_LENGTH)
    moves, mask = items[seat], info[seat].mask  # The mask is false at the opponent's turns.
    following = {  # The network takes one batch axis, and a rollout has two.
        name: array.reshape(-1, *array.shape[2:])
        for name, array in moves.next_time_step.observation.items()
    }
    values = moves.action_step.info["value"]
    next_values = np.reshape(model(following)["value"], mask.shape)
    advantages, returns = tt.gae(moves, values, next_values, gamma=GAMMA, lam=LAMBDA)
    advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std() + 1e-8)
    data = (moves, advantages, returns)
    generator = np.random.default_rng([driver.seed, driver.steps])
    for _ in range(EPOCHS):
        for batch, _ in tt.minibatches(data, BATCH_SIZE, mask=mask, seed=generator):
            update(*batch)


def set_opponents(drivers, frozen, rounds_done):
    """Gives the other seat the snapshots taken so far. The pool starts as one untrained network."""
    pool = collectors.Pool(frozen[: rounds_done // ROUNDS_A_SNAPSHOT + 1])
    for seat, driver in drivers.items():
        driver.set_policy(OPPONENTS[seat], pool)


def against_random(drivers, policy):
    """Returns the policy's mean return over both seats, and its standard error."""
    returns = []
    for seat, driver in drivers.items():
        result = driver.evaluate(EVALUATION_GAMES, policies={seat: policy, OPPONENTS[seat]: None})
        returns.extend(result.returns[seat])
    return np.mean(returns), np.std(returns, ddof=1) / np.sqrt(len(returns))


def compare_with_random(drivers, learner):
    random, random_error = against_random(drivers, None)
    trained, trained_error = against_random(drivers, learner)
    difference = (trained - random) / np.hypot(random_error, trained_error)
    print(f"random: {random:.3f} +- {random_error:.3f}")
    print(f"trained: {trained:.3f} +- {trained_error:.3f}")
    print(f"difference: {difference:.1f} standard errors")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=60, help="in all, counting earlier runs")
    parser.add_argument("--folder", default="checkpoints/self-play")
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    model, snapshots = network(), [network() for _ in range(POOL_SIZE)]
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    update = make_update(model, optimizer)
    learner = collectors.Actor(model, record=True)
    frozen = [collectors.Actor(snapshot) for snapshot in snapshots]
    drivers = {}
    for index, seat in enumerate(OPPONENTS):
        env = collectors.make_env("classic/tictactoe-v3", num_envs=COPIES)
        seed = 2 * options.seed + index
        drivers[seat] = collectors.MultiAgentDriver(env, learner, record=[seat], seed=seed)

    checkpoint = tf.train.Checkpoint(
        drivers=drivers, model=model, optimizer=optimizer, snapshots=snapshots
    )
    manager = tf.train.CheckpointManager(checkpoint, options.folder, max_to_keep=2)
    if manager.latest_checkpoint:
        checkpoint.restore(manager.latest_checkpoint).assert_consumed()
        print(f"resuming at step {drivers['player_1'].steps} of each seat", flush=True)
    rounds_done = drivers["player_1"].steps // (COPIES * ROLLOUT_LENGTH)
    set_opponents(drivers, frozen, rounds_done)

    for number in range(rounds_done + 1, options.rounds + 1):
        for seat, driver in drivers.items():
            train_seat(driver, seat, model, update)
        if number % ROUNDS_A_SNAPSHOT == 0:
            oldest = snapshots[number // ROUNDS_A_SNAPSHOT % POOL_SIZE]
            oldest.set_weights(model.get_weights())
            set_opponents(drivers, frozen, number)
        if number % ROUNDS_A_SNAPSHOT == 0 or number == options.rounds:
            manager.save()
            print(f"saved at step {drivers['player_1'].steps} of each seat", flush=True)
    compare_with_random(drivers, learner)


if __name__ == "__main__":
    main()
