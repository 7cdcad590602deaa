"""tf.data holds no batch of a buffer that the learner has not asked for."""

import contextlib
import time
import types

import pytest
import tensorflow as tf
from tf_agents.train.ppo_learner import PPOLearner

import trajectory_tools as tt
from tests import twin
from trajectory_tools import datasets

PIPELINES = {
    "plain": lambda dataset: dataset,
    "map": lambda dataset: dataset.map(lambda items, info: (items, info)),
    "several": lambda dataset: dataset.map(lambda *batch: batch).skip(1).take(99).repeat(),
    "fused": lambda dataset: dataset.map(lambda *batch: batch).batch(2),
    "rebatched": lambda dataset: dataset.unbatch().batch(4),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("call", [lambda function: function, tf.function], ids=["eager", "traced"])
def test_no_batch_outlives_a_clear(name, call):
    buffer = twin.example()
    iterator = iter(PIPELINES[name](datasets.sample(buffer, tt.Windows(1), 4)))
    least = call(lambda: tf.reduce_min(next(iterator)[0].observation))
    for start in (100, 200, 300):
        least()
        time.sleep(0.02)  # A thread that reads ahead would have done so by now.
        buffer.clear()
        buffer.add_episode(twin.stack(twin.episode(start, [1], True)))
        assert least() == start


def test_the_options_reach_no_pipeline_that_a_dataset_joins():
    dataset = datasets.sample(twin.example(), tt.Windows(1), 4).map(lambda *batch: batch)
    next(iter(dataset))
    assert tf.data.Dataset.zip(tf.data.Dataset.range(3), dataset).options() == tf.data.Options()


@pytest.mark.parametrize("is_live", [False, True])
def test_a_ppo_learner_on_several_replicas_may_not_read_a_buffer(is_live):
    made = twin.example().as_dataset(4, 2) if is_live else tf.data.Dataset.range(4)
    learner = types.SimpleNamespace(_num_samples=1, _num_epochs=1, _minibatch_size=None)
    learner._experience_dataset_fn = learner._normalization_dataset_fn = lambda: made
    strategy = types.SimpleNamespace(
        num_replicas_in_sync=2,
        scope=contextlib.nullcontext,
        distribute_datasets_from_function=lambda make: make(None),
    )
    if is_live:
        with pytest.raises(ValueError, match="several replicas"):
            PPOLearner._create_datasets(learner, strategy)
    else:
        PPOLearner._create_datasets(learner, strategy)
        assert next(learner._train_iterator) == 0
