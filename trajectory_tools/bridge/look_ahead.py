"""Keeps tf.data from reading a buffer ahead of its learner.

By default tf.data runs `map` and `batch` in parallel and ends each pipeline with a `prefetch`. All
hold batches that a `clear`, new rows or new priorities have put out of date. The options that stop
this spread to every pipeline that a dataset joins, so they are set only as an iterator is made.
"""

import functools
import importlib
import threading
from typing import Any

import tensorflow as tf

from trajectory_tools.schema.trajectories import tf_agents

_building = threading.local()  # `reads_buffer`: whether this thread's PPOLearner does.


def turned_off(dataset: Any) -> Any:
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return tf.data.Dataset.with_options(dataset, options)


def note_buffer_dataset() -> None:
    _building.reads_buffer = True


def _guard_ppo_learner() -> None:
    """TF-Agents' `PPOLearner` calls for its datasets inside a pipeline of its own. That reads the
    next round as soon as one ends, and relies on Reverb to make it wait. A buffer would answer with
    the round before. A buffer may hide behind any pipeline, so no learner is left to read ahead."""
    learner_class = importlib.import_module("tf_agents.train.ppo_learner").PPOLearner
    create_datasets = learner_class._create_datasets

    @functools.wraps(create_datasets)
    def guarded(learner: Any, strategy: Any) -> None:
        _building.reads_buffer = False
        create_datasets(learner, strategy)
        if strategy.num_replicas_in_sync == 1:
            learner._train_iterator = iter(turned_off(learner._train_dataset))
            learner._normalization_iterator = iter(turned_off(learner._normalization_dataset))
        elif _building.reads_buffer:
            raise ValueError(
                "on several replicas PPOLearner reads ahead, and would train on the buffer's rows "
                "of the round before. Use one replica, or call agent.train on buffer.gather_all()."
            )

    learner_class._create_datasets = guarded


if tf_agents is not None:
    _guard_ppo_learner()
