"""The one file that uses TF-Agents' private names. They are those of 0.19, its last release."""

from typing import Any

import numpy as np

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.schema.specs import Array


def policy_inside_eager(policy: Any) -> Any:
    """The TensorFlow policy of a `PyTFEagerPolicy`, which has no accessor for it."""
    return policy._policy


def policy_inside_explorer(policy: Any) -> Any:
    """The policy that an exploring one wraps. Only some have a public accessor."""
    return getattr(policy, "wrapped_policy", None) or policy._wrapped_policy


def policy_inside_python_explorer(policy: Any) -> Any:
    """The greedy policy of the `EpsilonGreedyPolicy` that is a `PyPolicy`."""
    return policy._greedy_policy


def strength_attribute(policy: object) -> str | None:
    """Where an exploring `TFPolicy` keeps its epsilon or temperature, which may be a function."""
    classes = class_names(policy)
    if {"TFPolicy", "EpsilonGreedyPolicy"} <= classes:
        return "_epsilon"
    if {"TFPolicy", "BoltzmannPolicy"} <= classes:
        return "_temperature"
    return None


def clear_episode_lengths(metric: Any, lanes: Array) -> None:
    """Forgets the steps that a length metric has counted where the mask `lanes` is true.

    It does so itself only when an episode finishes. The return metrics do when one starts.
    """
    if hasattr(metric, "_length_accumulator"):
        counts = metric._length_accumulator.numpy()
        if counts[lanes].any():
            metric._length_accumulator.assign(np.where(lanes, 0, counts))
    elif hasattr(getattr(metric, "_np_state", None), "episode_steps"):
        counts = metric._np_state.episode_steps
        if counts.ndim:  # It is a scalar until the metric learns its batch size.
            counts[lanes] = 0
    elif hasattr(metric, "_py_metric"):  # A TFPyMetric.
        clear_episode_lengths(metric._py_metric, lanes)
    elif getattr(metric, "_built", False) and hasattr(metric, "_metrics"):  # A BatchedPyMetric.
        for lane, member in enumerate(metric._metrics):
            clear_episode_lengths(member, lanes[lane : lane + 1])
