"""One contestant's process for `benchmarks.robots`: prints what it measured as JSON.

Each pipeline gives batches of windows of 2: one camera's frames, the states and the actions.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_datasets as tfds

import trajectory_tools as tt
from trajectory_tools import datasets

BATCH_SIZE, FIRST_BATCHES = 64, 30
SECONDS = 4


def ours(path: str, size: int | None):
    files = tt.Files(path, fields=["image_0", "state"], image_size=size and (size, size))
    for items, _ in datasets.sample(files, tt.Windows(2), BATCH_SIZE, seed=0):
        yield items.observation["image_0"], items.observation["state"], items.action


def octo(path: str, size: int | None, shuffled: int, ratio: int = 1):
    """Shuffles steps while they are still encoded, and decodes in a parallel map."""
    builder = tfds.builder_from_directory(path)
    episodes = builder.as_dataset(
        "train",
        shuffle_files=True,
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(skip_prefetch=True),
    )
    is_png = builder.info.features["steps"]["observation"]["image_0"].encoding_format == "png"

    def windows(episode):
        steps = episode["steps"]
        history = tf.maximum(tf.range(tf.shape(steps["action"])[0])[:, None] + [-1, 0], 0)
        seen = steps["observation"]
        return tuple(
            tf.gather(x, history) for x in (seen["image_0"], seen["state"], steps["action"])
        )

    def frame(encoded):
        image = tf.io.decode_png(encoded, 3) if is_png else tf.io.decode_jpeg(encoded, 3, ratio)
        if size and ratio == 1:
            image = tf.cast(tf.image.resize(image, (size, size)), tf.uint8)
        return image

    def decoded(frames, state, action):
        return tf.stack([frame(frames[0]), frame(frames[1])]), state, action

    steps = episodes.repeat().map(windows, tf.data.AUTOTUNE).unbatch().shuffle(shuffled)
    batches = steps.map(decoded, tf.data.AUTOTUNE, deterministic=False).batch(BATCH_SIZE, True)
    yield from batches.prefetch(tf.data.AUTOTUNE)


def peak_bytes() -> int:
    """`getrusage` would report the parent process's, if that was higher."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(pipeline: str, **options) -> dict:
    tf.constant(0)
    tfds.features.Image()
    imports, began = psutil.Process().memory_info().rss, time.perf_counter()
    batches = {"ours": ours, "octo": octo}[pipeline](**options)
    frames, state, _ = next(batches)
    first_batch = time.perf_counter() - began
    states = np.concatenate([state, *(next(batches)[1] for _ in range(FIRST_BATCHES - 1))])
    episodes, steps = states[..., 0], states[..., 1]
    is_sound = (episodes[:, 0] == episodes[:, 1]) & (steps[:, 0] == np.maximum(steps[:, 1] - 1, 0))
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        next(batches)
        count += BATCH_SIZE
    return {
        "rate": count / (time.perf_counter() - began),
        "first_batch": first_batch,
        "memory": peak_bytes() - imports,
        "episodes": len(np.unique(episodes)),
        "shape": list(frames.shape),
        "is_sound": bool(is_sound.all()),
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
