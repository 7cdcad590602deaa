"""Writes files as other programs do, with their libraries and none of our encoders."""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema.specs import Layout


def their_shard(path, rows, which=slice(None)):
    """A shard as TF-Agents writes it, by way of protobuf and TensorFlow's own writer."""
    layout = Layout.of(rows)
    with tf.io.TFRecordWriter(f"{path}.spec") as file:
        file.write(sidecar.encode(layout.spec))
    with tf.io.TFRecordWriter(str(path)) as file:
        for values in zip(*(leaf[which] for leaf in layout.flatten(rows))):
            example = tf.train.Example()
            for name, value in zip(layout.names, values):
                feature = example.features.feature[name]
                if value.dtype in (np.float32, np.int64):
                    getattr(
                        feature, f"{'float' if value.dtype == 'f4' else 'int64'}_list"
                    ).value.extend(value.ravel())
                else:
                    feature.bytes_list.value.append(value.tobytes())
            file.write(example.SerializeToString())
    return path


def their_rlds(folder, *episodes, metadata=None, episode_features=None, **features):
    """One episode a shard. Each is a dict of step columns, and `metadata` has a dict for each."""
    folder.mkdir(exist_ok=True)
    defaults = {name: np.bool_ if name[:3] == "is_" else np.float32 for name in episodes[0]}
    described = {"steps": tfds.features.Dataset(defaults | features), **(episode_features or {})}
    identity = tfds.core.DatasetIdentity("theirs", tfds.core.Version("1.0.0"), str(folder), "")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(described))
    writer = tfds.core.SequentialWriter(info, 1)
    writer.initialize_splits(["test"])
    examples = zip(episodes, metadata or [{}] * len(episodes))
    writer.add_examples({"test": [{"steps": steps, **values} for steps, values in examples]})
    writer.close_all()
    return folder
