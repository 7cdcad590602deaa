"""Large RLDS datasets, made from the frames of the real Bridge sample."""

import functools
import io
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from benchmarks import venvs

BRIDGE = Path(os.getenv("REAL_DATA", venvs.ROOT.parent / "shared" / "data")) / "rlds-octo-bridge"


class Shape(NamedTuple):
    height: int
    width: int
    encoding: str
    cameras: int
    episodes: int
    steps: int
    shards: int


SHAPES = {
    "robot": Shape(256, 256, "jpeg", cameras=4, episodes=1600, steps=40, shards=32),
    "long": Shape(480, 640, "jpeg", cameras=1, episodes=24, steps=1000, shards=8),
    "png": Shape(128, 128, "png", cameras=2, episodes=400, steps=100, shards=16),
}


@functools.cache
def _frames(shape: Shape, camera: int) -> list[bytes]:
    (shard,) = BRIDGE.rglob("*-train.tfrecord*")
    frames = []
    for record in tf.data.TFRecordDataset(str(shard)).as_numpy_iterator():
        stored = tf.train.Example.FromString(record).features.feature
        for small in stored[f"steps/observation/image_{camera}"].bytes_list.value:
            image = Image.open(io.BytesIO(small))
            large, file = image.resize((shape.width, shape.height), Image.BICUBIC), io.BytesIO()
            large.save(file, shape.encoding, quality=95)
            frames.append(file.getvalue())
    return frames


def _episode(shape: Shape, number: int) -> bytes:
    """The state starts with the episode's number and the step's."""
    random, steps = np.random.default_rng(number), np.arange(shape.steps)
    example = tf.train.Example()
    stored = example.features.feature
    for camera in range(shape.cameras):
        frames = _frames(shape, camera)
        chosen = random.integers(len(frames), size=shape.steps)
        stored[f"steps/observation/image_{camera}"].bytes_list.value.extend(
            frames[i] for i in chosen
        )
    state = random.normal(size=(shape.steps, 7))
    state[:, 0], state[:, 1] = number, steps
    stored["steps/observation/state"].float_list.value.extend(state.ravel())
    stored["steps/action"].float_list.value.extend(random.normal(size=shape.steps * 7))
    stored["steps/reward"].float_list.value.extend(steps == shape.steps - 1)
    stored["steps/is_first"].int64_list.value.extend((steps == 0).astype(int))
    stored["steps/language_instruction"].bytes_list.value.extend(
        [b"put it in the pot"] * len(steps)
    )
    return example.SerializeToString()


def folder(name: str) -> Path:
    """Makes the dataset, unless it is there already."""
    shape, path = SHAPES[name], venvs.OUTPUT / "data" / name
    if (path / "dataset_info.json").exists():
        return path
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    image = tfds.features.Image(shape=(*shape[:2], 3), encoding_format=shape.encoding)
    vector = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    steps = {
        "observation": {"state": vector} | {f"image_{i}": image for i in range(shape.cameras)},
        "action": vector,
        "reward": np.float32,
        "is_first": np.bool_,
        "language_instruction": tfds.features.Text(),
    }
    records = (_episode(shape, number) for number in range(shape.episodes))
    write_rlds(path, steps, records, shape.shards, shape.episodes // shape.shards)
    return path


def write_rlds(path: Path, steps: dict, records: Iterator[bytes], shards: int, each: int) -> None:
    """`steps` has TFDS's features. The description is written last."""
    name = path.name
    for shard in range(shards):
        file = path / f"{name}-train.tfrecord-{shard:05d}-of-{shards:05d}"
        with tf.io.TFRecordWriter(str(file)) as writer:
            for record in itertools.islice(records, each):
                writer.write(record)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(path), "")
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(steps)})
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    info.set_file_format("tfrecord")
    template = tfds.core.ShardedFileTemplate(
        path, dataset_name=name, split="train", filetype_suffix="tfrecord"
    )
    split = tfds.core.SplitInfo("train", [each] * shards, 0, filename_template=template)
    info.set_splits(tfds.core.SplitDict([split]))
    info.write_to_directory(path)
