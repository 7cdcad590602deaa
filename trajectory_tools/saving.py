"""Saves and restores buffers, on their own or within `tf.train.Checkpoint`.

A save is a sequence of named byte arrays of bounded size: a JSON header, then each store's arrays
in chunks. On its own they are the members of a zip file. In a checkpoint they are tensors.
"""

import abc
import base64
import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import registration
from tensorflow.python.trackable.base import Trackable

from trajectory_tools.files import names, sidecar
from trajectory_tools.specs import Array
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.ring import Ring
from trajectory_tools.store.store import Store, locked

VERSION = 1
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS_OF_TEXT = 4096

Read = Callable[[str], bytes]


class Saveable(Trackable, abc.ABC):  # type: ignore[misc]
    @abc.abstractmethod
    def stores(self) -> dict[Hashable, Store]:
        """The stores that hold the rows, by agent."""

    @abc.abstractmethod
    def stores_for(self, agents: list[Hashable]) -> list[Store]:
        """The stores that these agents' saved rows go into."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes rows, priorities and random state to a file, replacing it only once whole."""
        path = os.fspath(path)
        folder, name = os.path.split(os.path.abspath(path))
        os.makedirs(folder, exist_ok=True)
        partial = os.path.join(folder, f".{name}.partial")
        try:
            with open(partial, "wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    for key, chunk in _chunks(self):
                        archive.writestr(key, chunk)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with a save's. Episodes that were open in it stay cut."""
        try:
            with zipfile.ZipFile(path) as archive:
                _restore(self, archive.read)
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(
                f"{os.fspath(path)} is damaged, or was not written by save(): {error}"
            ) from error


def _arrays(ring: Ring, priorities: Priorities | None) -> Iterator[tuple[str, Array]]:
    """The held rows of each array, as views of bounded size."""
    arrays = {"data": ring.data, "links": ring.links, "book": ring.book}
    arrays |= {f"text{i}": texts for i, texts in ring.texts.items()}
    if priorities is not None:
        arrays["priorities"] = priorities.values
    for name, array in arrays.items():
        rows = max(_CHUNK_BYTES // max(array[0:1].nbytes, 1), 1)
        rows = _CHUNK_ROWS_OF_TEXT if array.dtype.hasobject else rows
        for number, span in enumerate(ring.spans(ring.oldest, ring.written, rows)):
            yield f"{name}/{number}", array[span]


def _chunks(buffers: Saveable) -> Iterator[tuple[str, bytes]]:
    stores = buffers.stores()
    with locked(stores.values()):
        headers = [_header(agent, store) for agent, store in stores.items()]
        yield "header.json", json.dumps({"version": VERSION, "stores": headers}).encode()
        for number, store in enumerate(stores.values()):
            for name, chunk in (
                _arrays(store.ring, store.priorities) if store.ring is not None else ()
            ):
                if chunk.dtype.hasobject:
                    texts = chunk.ravel().tolist()
                    lengths = np.array([len(text) for text in texts], np.int64)
                    yield f"{number}/{name}", b"".join([lengths.tobytes(), *texts])
                else:
                    yield f"{number}/{name}", chunk.tobytes()


def _header(agent: Hashable, store: Store) -> dict[str, Any]:
    settings = store.settings
    header = {
        "agent": names.to_json(agent),
        "capacity": store.capacity,
        "alpha": None if settings is None else float(settings.alpha),
        "beta": None if settings is None else settings.current_beta(),
        "random": store.random.item(),
        "anchor_is_last": list(store.anchor_is_last.items()),
    }
    if store.ring is not None:
        header["spec"] = base64.b64encode(sidecar.encode(store.ring.layout.spec)).decode()
        header["ring"] = store.ring.state()
    if store.priorities is not None:
        store.priorities.catch_up()
        header["highest"] = float(store.priorities.highest)
    return header


def _restore(buffers: Saveable, read: Read) -> None:
    """Reads everything before it changes anything."""
    saved = json.loads(read("header.json"))
    if saved["version"] > VERSION:
        raise ValueError(
            f"the save has format version {saved['version']}, and this release reads up to "
            f"{VERSION}. Upgrade trajectory-tools."
        )
    headers = saved["stores"]
    stores = buffers.stores_for([names.from_json(header["agent"]) for header in headers])
    contents = [
        _read_store(store, header, read, f"{number}/")
        for number, (store, header) in enumerate(zip(stores, headers))
    ]
    for store in buffers.stores().values():
        store.clear()
    for store, header, (ring, priorities) in zip(stores, headers, contents):
        with store.lock:
            if ring is not None:
                store.adopt(ring, priorities)
            store.random[0] = header["random"]
            store.anchor_is_last = dict(header["anchor_is_last"])
            if store.settings is not None and isinstance(store.settings.beta, int | float):
                store.settings.beta = header["beta"]


def _read_store(
    store: Store, header: dict[str, Any], read: Read, prefix: str
) -> tuple[Ring | None, Priorities | None]:
    alpha = None if store.settings is None else store.settings.alpha
    for name, ours, theirs in (
        ("capacity", store.capacity, header["capacity"]),
        ("priorities with alpha", alpha, header["alpha"]),
    ):
        if ours != theirs:
            store.refuse(f"the save has {name} {theirs}, and this buffer {ours}. Make them equal.")
    if "spec" not in header:
        return None, None
    layout = sidecar.decode(base64.b64decode(header["spec"]))
    if store.ring is not None:
        if difference := store.ring.layout.difference(layout):
            store.refuse(f"the save has another spec: {difference}. Restore into a new buffer.")
        layout = store.ring.layout
    ring = Ring(layout, store.capacity, store.directory)
    ring.set_state(header["ring"])
    priorities = None if alpha is None else Priorities(ring, alpha)
    for name, chunk in _arrays(ring, priorities):
        raw = read(prefix + name)
        if chunk.dtype.hasobject:
            lengths = np.frombuffer(raw, np.int64, chunk.size)
            ends = (lengths.nbytes + np.cumsum(lengths)).tolist()
            chunk.flat[:] = np.array([raw[e - n : e] for e, n in zip(ends, lengths)], object)
        else:
            chunk[...] = np.frombuffer(raw, chunk.dtype).reshape(chunk.shape)
    ring.check_links()
    if priorities is not None:
        priorities.highest, priorities.seen = header["highest"], ring.written
    return ring, priorities


def _save_in_checkpoint(trackables: dict[str, Saveable], file_prefix: Any) -> list[Any]:
    """Writes one chunk a file; TensorFlow then merges them into the checkpoint by renaming."""
    if not tf.executing_eagerly():
        raise RuntimeError("a checkpoint with a replay buffer must be saved outside tf.function")
    base = f"{file_prefix.numpy().decode()}-{uuid.uuid4().hex}/rows"
    prefixes: list[Any] = []
    for owner, buffers in trackables.items():
        chunks = _chunks(buffers)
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
        if size >= _CHUNK_BYTES // 2:
            break
    return group


def _restore_from_checkpoint(trackables: dict[str, Saveable], merged_prefix: Any) -> None:
    reader = tf.train.load_checkpoint(tf.convert_to_tensor(merged_prefix).numpy().decode())
    for owner, buffers in trackables.items():
        _restore(buffers, lambda key, at=owner: reader.get_tensor(f"{at}/{key}").tobytes())  # type: ignore[misc]


registration.register_checkpoint_saver(
    package="trajectory_tools",
    name="buffers",
    predicate=lambda candidate: isinstance(candidate, Saveable),
    save_fn=_save_in_checkpoint,
    restore_fn=_restore_from_checkpoint,
)
