"""Runs under TF-Agents' own pins: reads our shard, and writes it again."""

import sys

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.utils import example_encoding_dataset as files

ours, values, theirs, jpeg = sys.argv[1:]
rows = list(files.load_tfrecord_dataset([ours], add_batch_dim=False, as_trajectories=True))
np.savez(values, *(np.stack(leaves) for leaves in zip(*map(tf.nest.flatten, rows))))
spec = Trajectory(*files.parse_encoded_spec_from_file(ours + ".spec"))
for path, compress in ((theirs, False), (jpeg, True)):
    observer = files.TFRecordObserver(path, spec, compress_image=compress)
    for row in rows:
        observer(tf.nest.map_structure(lambda leaf: leaf[None], row))
    observer.close()
