"""Saves and restores buffers, as a zip file of their own or within `tf.train.Checkpoint`."""

import abc
import contextlib
import functools
import math
import types
import uuid
import zipfile
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge import internals
from trajectory_tools.buffers import saving
from trajectory_tools.buffers.saved_rows import CHUNK_BYTES
from trajectory_tools.buffers.saving import Saved
from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.schema import display
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.store.store import Store

_NO_ROWS = (
    "under this buffer's name the checkpoint holds no rows of ours, but another object. TF-Agents' "
    "uniform buffer restores into a ReplayBuffer that has its data_spec. Otherwise leave this "
    "buffer out of the restore."
)


class Saveable(internals.Checkpointed):
    @abc.abstractmethod
    def stores(self) -> dict[Hashable, Store]:
        """The stores that hold the rows, by agent."""

    @abc.abstractmethod
    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        """The stores that these agents' saved rows go into."""

    def _restore(self, saved: Saved) -> None:
        saving.restore(saved, self.stores(), self.stores_for)

    def save(self, path: paths.PathLike) -> None:
        """Writes the rows, their metadata, the priorities and the random state to a zip file.

        Args:
            path: A file name or a URL. A file that is there is replaced only once the new one is
                whole.
        """
        with commit.lone_file(paths.resolve(path)) as file:
            # Shown no `seek`, zipfile never goes back, which a remote file cannot.
            forward: Any = types.SimpleNamespace(write=_counting(file), flush=lambda: None)
            chunks = saving.chunks(self.stores())
            with contextlib.closing(chunks), zipfile.ZipFile(forward, "w") as archive:
                for key, chunk in chunks:
                    archive.writestr(key, chunk)

    def restore(self, path: paths.PathLike) -> None:
        """Replaces the contents with those of a save. Episodes that were open in it stay cut.

        Args:
            path: A file that `save` wrote.

        Raises:
            ValueError: The file is damaged, or has other fields, another capacity or another
                `alpha`. The contents then stay as they were.
        """
        path = paths.resolve(path)
        size = filesystem.size(path)
        with filesystem.opened(path, "rb") as file:
            try:
                with _zip_errors():
                    archive = zipfile.ZipFile(file)
                claimed = sum(member.file_size for member in archive.infolist())
                if claimed > filesystem.MOST_COMPRESSION * size:  # It may have been zipped again.
                    raise ValueError(f"it claims {claimed:,} bytes, and has {size:,}")
            except ValueError as error:
                raise saving.damaged(path, error) from error
            self._restore(Saved(path, _zip_errors()(archive.read), claimed))

    def _repr_html_(self) -> str:
        lines = []
        for agent, store in self.stores().items():
            if agent is JOINT:
                continue
            lines.append([agent, f"{len(store):,}", f"{store.capacity:,}"])
            if store.ring is not None:
                lines[-1].append(display.size(store.ring.stored_bytes))
                lines[-1] += [display.part(store.ring.layout, x) for x in ("observation", "action")]
        return display.table(["agent", "rows", "capacity", "size", "observation", "action"], lines)

    def _restore_other_object(self, read: internals.ReadVariable) -> None:
        raise ValueError(_NO_ROWS)


def _counting(file: Any) -> Callable[[bytes], int]:
    """The file's `write`, returning a count as gfile's does not."""

    def write(data: bytes) -> int:
        file.write(data)
        return len(data)

    return write


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # One flipped bit can make zipfile raise any of a dozen kinds.
        raise ValueError(str(error) or type(error).__name__) from error


def _save_in_checkpoint(trackables: dict[str, Saveable], file_prefix: Any) -> list[Any]:
    """Writes one chunk a file; TensorFlow then merges them into the checkpoint by renaming."""
    if not tf.executing_eagerly():
        raise RuntimeError("a checkpoint with a replay buffer must be saved outside tf.function")
    base = f"{file_prefix.numpy().decode()}-{uuid.uuid4().hex}/rows"
    prefixes: list[Any] = []
    for owner, buffers in trackables.items():
        with contextlib.closing(saving.chunks(buffers.stores())) as chunks:
            while group := _next_group(chunks):
                prefixes.append(tf.constant(f"{base}{len(prefixes)}"))
                tf.raw_ops.SaveV2(
                    prefix=prefixes[-1],
                    tensor_names=[f"{owner}/{key}" for key in group],
                    shape_and_slices=[""] * len(group),
                    tensors=[np.frombuffer(chunk, np.uint8) for chunk in group.values()],
                )
    return prefixes


def _next_group(chunks: Iterator[tuple[str, bytes]]) -> dict[str, bytes]:
    group, size = {}, 0
    for key, chunk in chunks:
        group[key] = chunk
        size += len(chunk)
        if size >= CHUNK_BYTES // 2:
            break
    return group


def _restore_from_checkpoint(trackables: dict[str, Saveable], merged_prefix: Any) -> None:
    path = tf.convert_to_tensor(merged_prefix).numpy().decode()
    reader = tf.train.load_checkpoint(path)
    size = sum(map(math.prod, reader.get_variable_to_shape_map().values()))

    def read(owner: str, key: str) -> bytes:
        try:
            return bytes(reader.get_tensor(f"{owner}/{key}").tobytes())
        except tf.errors.OpError as error:
            raise ValueError(error.message) from None

    for owner, buffers in trackables.items():
        if not reader.has_tensor(f"{owner}/{saving.HEADER}"):
            raise ValueError(f"{path}: {_NO_ROWS}")
        buffers._restore(Saved(path, functools.partial(read, owner), size))


internals.register_saver("buffers", Saveable, _save_in_checkpoint, _restore_from_checkpoint)
