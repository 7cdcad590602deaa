"""Shuffled windows from a large RLDS dataset."""

import os

import tensorflow as tf
import tensorflow_datasets as tfds

import trajectory_tools as tt
from benchmarks.robot_work import BATCH_SIZE, CAMERA, sampling
from benchmarks.work import Work
from trajectory_tools import datasets
from trajectory_tools.formats import cache


def windows(path: str, size: int | None, indexes: str) -> Work:
    """It builds its index, unless the folder `indexes` has it."""
    os.environ[cache.FOLDER_VARIABLE] = indexes
    tf.constant(0), tfds.features.Image()  # Both finish their imports on first use.

    def batches():
        files = tt.Files(path, fields=[CAMERA, "state"], image_size=size and (size, size))
        for items, _ in datasets.sample(files, tt.Windows(2), BATCH_SIZE, seed=0):
            yield items.observation[CAMERA], items.observation["state"], items.action

    return sampling(batches)
