"""RLDS and Minari datasets of small steps, as other programs write them. They are kept."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import venvs
from benchmarks.work import Delivery

SHAPES = {"observation": (17,), "action": (6,), "reward": ()}
FLAGS = ("is_first", "is_last", "is_terminal")
SHARDS = 8


def delivery(observations: np.ndarray) -> Delivery:
    """Observations lie between 0 and 1, so their sum is far off if any are missing."""
    return Delivery(float(np.sum(np.asarray(observations), dtype=np.float64)))


def _episodes(count: int, steps: int) -> Iterator[dict[str, np.ndarray]]:
    """Each has a row for every action, and one for its final observation."""
    random = np.random.default_rng(0)
    for _ in range(count):
        rows = {key: random.random((steps + 1, *shape), "f4") for key, shape in SHAPES.items()}
        rows["action"][-1] = rows["reward"][-1] = 0
        yield rows


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    folder = venvs.OUTPUT / "data" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{name}.done").open("a") as done:
        fcntl.flock(done, fcntl.LOCK_EX)  # Several contestants ask for it at once.
        if not done.seek(0, 2) or not folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write(folder)
            done.write("done\n")
    return folder


def rlds(episodes: int, steps: int) -> Path:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    from benchmarks import robot_data

    def serialized(rows: dict[str, np.ndarray]) -> bytes:
        example = tf.train.Example()
        stored = example.features.feature
        for key, leaf in rows.items():
            stored[f"steps/{key}"].float_list.value.extend(leaf.ravel().tolist())
        for key, step in zip(FLAGS, (0, steps, steps)):
            stored[f"steps/{key}"].int64_list.value.extend(int(i == step) for i in range(steps + 1))
        return example.SerializeToString()

    def write(folder: Path) -> None:
        fields = {key: tfds.features.Tensor(shape=SHAPES[key], dtype=np.float32) for key in SHAPES}
        fields |= dict.fromkeys(FLAGS, np.bool_)
        records = map(serialized, _episodes(episodes, steps))
        robot_data.write_rlds(folder, fields, records, SHARDS, episodes // SHARDS)

    return _kept(f"rlds_{episodes}_of_{steps}", write)


def minari(episodes: int, steps: int) -> Path:
    def write(folder: Path) -> None:
        from gymnasium.spaces import Box
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        spaces = (Box(0, 1, SHAPES[key]) for key in ("observation", "action"))
        storage = MinariStorage.new(folder / "data", *spaces, data_format="hdf5")
        storage.update_episodes(
            EpisodeBuffer(
                observations=rows["observation"],
                actions=rows["action"][:-1],
                rewards=rows["reward"][:-1],
                terminations=np.arange(steps) == steps - 1,
                truncations=np.zeros(steps, bool),
                infos={},
            )
            for rows in _episodes(episodes, steps)
        )

    return _kept(f"minari_{episodes}_of_{steps}", write)
