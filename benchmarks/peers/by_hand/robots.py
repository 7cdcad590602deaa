"""Shuffled windows from a large RLDS dataset, with TFDS and tf.data as Octo uses them."""

import tensorflow as tf
import tensorflow_datasets as tfds

from benchmarks.robot_work import BATCH_SIZE, CAMERA, SHUFFLED, sampling
from benchmarks.work import Work


def windows(path: str, size: int | None) -> Work:
    tf.constant(0), tfds.features.Image()  # Both finish their imports on first use.
    return sampling(lambda: iter(_batches(path, size)))


def _batches(path: str, size: int | None) -> tf.data.Dataset:
    """Shuffles steps while they are still encoded, and decodes in a parallel map.

    A JPEG image that is to be shrunk is decoded at half scale, and resized without antialiasing.
    """
    builder = tfds.builder_from_directory(path)
    episodes = builder.as_dataset(
        "train",
        shuffle_files=True,
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(skip_prefetch=True),
    )
    camera = builder.info.features["steps"]["observation"][CAMERA]

    def windows_of(episode):
        steps = episode["steps"]
        history = tf.maximum(tf.range(tf.shape(steps["action"])[0])[:, None] + [-1, 0], 0)
        seen = steps["observation"]
        return tuple(tf.gather(x, history) for x in (seen[CAMERA], seen["state"], steps["action"]))

    def frame(encoded):
        if camera.encoding_format == "png":
            return tf.io.decode_png(encoded, 3)
        image = tf.io.decode_jpeg(encoded, 3, ratio=2 if size else 1)
        if size and camera.shape[:2] != (2 * size, 2 * size):
            image = tf.cast(tf.image.resize(image, (size, size)), tf.uint8)
        return image

    def decoded(frames, state, action):
        return tf.stack([frame(frames[0]), frame(frames[1])]), state, action

    steps = episodes.repeat().map(windows_of, tf.data.AUTOTUNE).unbatch().shuffle(SHUFFLED)
    batches = steps.map(decoded, tf.data.AUTOTUNE, deterministic=False).batch(BATCH_SIZE, True)
    return batches.prefetch(tf.data.AUTOTUNE)
