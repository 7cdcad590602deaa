"""Collecting for several agents with TF-Agents' policies and buffers alone."""

import tensorflow as tf
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.trajectories import PolicyStep, from_transition

from benchmarks import arena
from benchmarks.work import Work


def _parts(copies: int):
    env = arena.FreeEnvironment(copies)
    policies = arena.dqn_policies(env)
    buffers = {
        agent: TFUniformReplayBuffer(policy.trajectory_spec, copies, arena.LANE_CAPACITY)
        for agent, policy in policies.items()
    }
    return env, policies, buffers


def per_policy(copies: int) -> Work:
    """The usual loop."""
    env, policies, buffers = _parts(copies)
    act = {agent: tf.function(policy.action) for agent, policy in policies.items()}

    @tf.function
    def add(agent, row):
        buffers[agent].add_batch(row)

    steps = arena.by_agent(env.reset())

    def tick() -> None:
        nonlocal steps
        chosen = {agent: act[agent](step) for agent, step in steps.items()}
        after = arena.by_agent(env.step({agent: c.action.numpy() for agent, c in chosen.items()}))
        for agent, step in steps.items():
            add(agent, from_transition(step, chosen[agent], after[agent]))
        steps = after

    return arena.collecting(env, tick, buffers, units=1)


def fused(copies: int, xla: bool) -> Work:
    """One call a tick, which stores the last transition and chooses the next actions."""
    env, policies, buffers = _parts(copies)
    first = env.reset()
    # Variables carry the previous tick, because every argument makes the call dearer.
    previous = tf.nest.map_structure(tf.Variable, first)
    actions = tf.Variable(tf.zeros((len(policies), copies), tf.int64))

    def act(step):
        steps = arena.by_agent(step)
        return tf.stack([policies[agent].action(steps[agent]).action for agent in env.agents])

    if xla:
        act = tf.function(act, jit_compile=True)

    @tf.function
    def store_and_act(*leaves):
        step = tf.nest.pack_sequence_as(first, leaves)
        before = arena.by_agent(tf.nest.map_structure(tf.convert_to_tensor, previous))
        written = []
        for index, (agent, after) in enumerate(arena.by_agent(step).items()):
            row = from_transition(before[agent], PolicyStep(actions[index]), after)
            # Unchained, the buffers' critical sections can deadlock on a machine with few cores.
            with tf.control_dependencies(written):
                written = [buffers[agent].add_batch(row)]
        tf.nest.map_structure(lambda variable, leaf: variable.assign(leaf), previous, step)
        return actions.assign(act(step))

    call = store_and_act.get_concrete_function(*tf.nest.flatten(first))
    chosen = actions.numpy()

    def tick() -> None:
        nonlocal chosen
        step = env.step(dict(zip(env.agents, chosen, strict=True)))
        leaves = *step[:3], *step.observation.values()
        chosen = call(*map(tf.convert_to_tensor, leaves)).numpy()

    return arena.collecting(env, tick, buffers, units=1)
