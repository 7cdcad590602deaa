"""Bare decoding on every core, of frames that are in memory. Nothing is resized."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg
import tensorflow as tf

from benchmarks.robot_work import CAMERA
from benchmarks.work import Work, rate

FRAMES = 256  # For each core, in one step.


def windows(path: str, size: int | None) -> Work:
    """Windows of 2 a second. A JPEG image is decoded at the least scale that covers `size`."""
    shard, frames = min(Path(path).glob("*.tfrecord-*")), []
    for record in tf.data.TFRecordDataset(str(shard)).as_numpy_iterator():
        stored = tf.train.Example.FromString(record).features.feature
        frames += stored[f"steps/observation/{CAMERA}"].bytes_list.value
        if len(frames) >= FRAMES:
            break
    shape, cores = tf.io.decode_image(frames[0]).shape, os.cpu_count()
    decode_jpeg = functools.partial(
        simplejpeg.decode_jpeg, fastdct=True, min_height=size or 0, min_width=size or 0
    )

    def decode_all(target: np.ndarray) -> None:
        for frame in frames[:FRAMES]:
            if simplejpeg.is_jpeg(frame):
                decode_jpeg(frame, buffer=target)
            else:
                tf.raw_ops.DecodePng(contents=frame)

    threads, targets = ThreadPoolExecutor(cores), np.empty((cores, *shape), np.uint8)
    measure = rate(lambda: list(threads.map(decode_all, targets)), cores * FRAMES / 2)
    return Work(measure, close=threads.shutdown)
