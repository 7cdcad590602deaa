"""Shuffled windows from a large RLDS dataset, with Grain, simplejpeg and OpenCV.

Grain reads TFRecord files in order, and checks no checksum. For random access it needs a copy in
ArrayRecord files with a record for each step, which is other data. Its threads are used, as its
worker processes are slower here.
"""

import functools
import os
from pathlib import Path

import cv2
import grain
import numpy as np
import simplejpeg
from tfrecord.example_pb2 import Example

from benchmarks.robot_work import BATCH_SIZE, CAMERA, SHUFFLED, sampling
from benchmarks.work import Work

SHARDS_AT_ONCE = 8


class Windows(grain.experimental.FlatMapTransform):
    max_fan_out = 1000

    def flat_map(self, record: bytes) -> list[tuple]:
        stored = Example.FromString(record).features.feature
        frames = list(stored[f"steps/observation/{CAMERA}"].bytes_list.value)
        history = np.maximum(np.arange(len(frames))[:, None] + [-1, 0], 0)
        state, action = (
            np.float32(stored[key].float_list.value).reshape(len(frames), -1)[history]
            for key in ("steps/observation/state", "steps/action")
        )
        return list(zip(zip([frames[0], *frames], frames), state, action))


def _decode(encoded: bytes, size: int | None, target: np.ndarray | None = None) -> np.ndarray:
    """To be shrunk, a JPEG image is decoded at half scale and resized without antialiasing."""
    if not simplejpeg.is_jpeg(encoded):
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
        if target is not None:
            target[...] = image
        return image
    if size is None or simplejpeg.decode_jpeg_header(encoded)[:2] == (2 * size, 2 * size):
        least = size or 0
        return simplejpeg.decode_jpeg(encoded, "RGB", True, False, least, least, buffer=target)
    image = simplejpeg.decode_jpeg(encoded, fastdct=True, min_height=size, min_width=size)
    return cv2.resize(image, (size, size), target)


def _batch(windows: list[tuple], size: int | None) -> tuple:
    pairs, state, action = zip(*windows)
    first, *others = (frame for pair in pairs for frame in pair)
    image = _decode(first, size)
    frames = np.empty((1 + len(others), *image.shape), np.uint8)
    frames[0] = image
    for encoded, target in zip(others, frames[1:]):
        _decode(encoded, size, target)
    return frames.reshape(len(pairs), 2, *image.shape), np.stack(state), np.stack(action)


def windows(path: str, size: int | None) -> Work:
    cv2.setNumThreads(0)
    threads, extra = os.cpu_count(), grain.experimental

    def batches():
        files = sorted(map(str, Path(path).glob("*.tfrecord-*")))
        shards = grain.MapDataset.source(files).shuffle(0).repeat().map(extra.TFRecordIterDataset)
        records = extra.InterleaveIterDataset(shards, cycle_length=SHARDS_AT_ONCE // threads)
        steps = extra.FlatMapIterDataset(records, Windows())
        shuffled = extra.WindowShuffleIterDataset(steps, window_size=SHUFFLED // threads, seed=0)
        decoded = shuffled.batch(BATCH_SIZE, batch_fn=functools.partial(_batch, size=size))
        return iter(extra.multithread_prefetch(decoded, threads, buffer_size=2))

    return sampling(batches)
