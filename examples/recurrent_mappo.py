"""Recurrent MAPPO on simple_spread, where three agents must cover three landmarks.

The agents share one GRU actor, and a central critic sees the global state. The driver carries each
agent's recurrent state and records it, so the learner can start a sequence at any step.

    pip install mpe2
    python examples/recurrent_mappo.py --seed 0 --folder checkpoints/mappo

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

COPIES, ROLLOUT_LENGTH, SEQUENCE_LENGTH, BATCH_SIZE, EPOCHS = 32, 32, 4, 64, 4
GAMMA, LAMBDA, CLIP, ENTROPY_BONUS, LEARNING_RATE = 0.9, 0.8, 0.2, 0.01, 2e-3
OBSERVATION_SIZE, GLOBAL_STATE_SIZE, ACTIONS, MEMORY_SIZE = 18, 54, 5, 64
STEPS_A_ROUND, ROUNDS_A_CHECKPOINT = COPIES * ROLLOUT_LENGTH, 10


def actor_network():
    observation, memory = keras.Input((OBSERVATION_SIZE,)), keras.Input((MEMORY_SIZE,))
    hidden = keras.layers.Dense(64, "relu")(observation)
    features, (next_memory,) = keras.layers.GRUCell(MEMORY_SIZE)(hidden, [memory])
    logits = keras.layers.Dense(ACTIONS, kernel_initializer="zeros")(features)
    return keras.Model([observation, memory], [logits, next_memory])


def critic_network():
    state = keras.Input((None, GLOBAL_STATE_SIZE))  # [batch, time, features]
    hidden = keras.layers.Dense(128, "relu")(state)
    hidden = keras.layers.Dense(128, "relu")(hidden)
    return keras.Model(state, keras.layers.Dense(1)(hidden))


def unroll(actor, sequences):
    """Returns logits [batch, time, agents, actions], starting from the recorded memory."""
    observations, step_types = sequences.time_step.observation, sequences.time_step.step_type
    memory = tf.reshape(sequences.action_step.info["state"][:, 0], (-1, MEMORY_SIZE))
    logits = []
    for time in range(SEQUENCE_LENGTH):
        starts = tf.reshape(step_types[:, time], (-1, 1)) == tt.StepType.FIRST
        memory = tf.where(starts, 0.0, memory)
        scores, memory = actor([tf.reshape(observations[:, time], (-1, OBSERVATION_SIZE)), memory])
        logits.append(tf.reshape(scores, (-1, observations.shape[2], ACTIONS)))
    return tf.stack(logits, axis=1)


def make_update(actor, critic, optimizer):
    weights = actor.trainable_weights + critic.trainable_weights
    optimizer.build(weights)

    @tf.function
    def update(sequences, states, advantages, returns, mask):
        with tf.GradientTape() as tape:
            log_probs = tf.nn.log_softmax(unroll(actor, sequences))
            taken = tf.gather(log_probs, sequences.action_step.action, batch_dims=3)
            ratio = tf.exp(taken - sequences.action_step.info["log_prob"])
            clipped = tf.clip_by_value(ratio, 1 - CLIP, 1 + CLIP)
            gain = tf.minimum(ratio * advantages, clipped * advantages)
            entropy = -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=-1)
            value_error = tf.square(critic(states) - returns)
            loss = tf.reduce_mean((value_error - gain - ENTROPY_BONUS * entropy)[mask])
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return update


def train_round(driver, critic, update):
    steps, info = driver.rollout(ROLLOUT_LENGTH, stack=True)  # [copies, time, agents]
    values, next_values = critic(info.state), critic(info.next_state)  # [copies, time, 1]
    advantages, returns = tt.gae(steps, values, next_values, gamma=GAMMA, lam=LAMBDA)
    advantages = (advantages - advantages[info.mask].mean()) / advantages[info.mask].std()
    data = (steps, info.state, advantages, returns)
    generator = np.random.default_rng([driver.seed, driver.steps])
    for _ in range(EPOCHS):
        for batch, mask in tt.minibatches(
            data, BATCH_SIZE, mask=info.mask, length=SEQUENCE_LENGTH, seed=generator
        ):
            update(*batch, mask)


def mean_return(result):
    """Returns the mean over episodes and agents, and its standard error."""
    returns = np.mean(list(result.returns.values()), axis=0)
    return returns.mean(), returns.std(ddof=1) / np.sqrt(len(returns))


def compare_with_random(driver, episodes):
    at_random = dict.fromkeys(driver.policies, None)
    random, random_error = mean_return(driver.evaluate(episodes, policies=at_random))
    trained, trained_error = mean_return(driver.evaluate(episodes))
    difference = (trained - random) / np.hypot(random_error, trained_error)
    print(f"random: {random:.2f} +- {random_error:.2f}")
    print(f"trained: {trained:.2f} +- {trained_error:.2f}")
    print(f"difference: {difference:.1f} standard errors")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=50, help="in all, counting earlier runs")
    parser.add_argument("--folder", default="checkpoints/mappo")
    parser.add_argument("--episodes", type=int, default=200, help="for the final evaluation")
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    actor, critic = actor_network(), critic_network()
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    update = make_update(actor, critic, optimizer)
    env = collectors.make_env("mpe/simple_spread-v4", num_envs=COPIES, state=True)
    policy = collectors.Actor(actor, initial_state=np.zeros(MEMORY_SIZE), record=True)
    driver = collectors.MultiAgentDriver(env, policy, seed=options.seed)

    checkpoint = tf.train.Checkpoint(driver=driver, actor=actor, critic=critic, optimizer=optimizer)
    manager = tf.train.CheckpointManager(checkpoint, options.folder, max_to_keep=2)
    if manager.latest_checkpoint:
        checkpoint.restore(manager.latest_checkpoint).assert_consumed()
        print(f"resuming at step {driver.steps}", flush=True)

    for number in range(driver.steps // STEPS_A_ROUND + 1, options.rounds + 1):
        train_round(driver, critic, update)
        if number % ROUNDS_A_CHECKPOINT == 0 or number == options.rounds:
            manager.save()
            recent, _ = mean_return(driver.rollout_result)
            print(f"saved at step {driver.steps}, with a return of {recent:.2f}", flush=True)
    compare_with_random(driver, options.episodes)


if __name__ == "__main__":
    main()
