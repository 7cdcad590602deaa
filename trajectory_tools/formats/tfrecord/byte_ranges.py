"""One large field of a TFRecord file, as ranges of its bytes."""

import dataclasses
import functools
import zlib
from typing import Literal

import numpy as np

from trajectory_tools.disk import ranges
from trajectory_tools.formats import images
from trajectory_tools.formats.tfrecord import examples, records
from trajectory_tools.formats.tfrecord.examples import Divided
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.encoded import Container
from trajectory_tools.store.targets import Targets

Encoding = Literal["bytes", "zlib", "floats", "varints", "image", "bytes or jpeg"]
JFIF_START = b"\xff\xd8\xff\xe0\x00\x10JFIF"
_LISTS = {"floats": examples.FLOAT_LIST, "varints": examples.INT64_LIST}


def may_be_jpeg(spec: Spec) -> bool:
    """In TF-Agents' files, which do not say whether their images were compressed."""
    return spec.dtype == np.uint8 and len(spec.shape) == 3


@dataclasses.dataclass(frozen=True)
class LargeField:
    key: str  # Of its feature.
    shape: tuple[int | None, ...]  # Only an image's height and width may be unknown.
    dtype: np.dtype[np.generic]
    encoding: Encoding

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(tuple(size or 0 for size in self.shape), self.dtype)

    @property
    def kind(self) -> int:
        """Of the list that its feature holds."""
        return _LISTS.get(self.encoding, examples.BYTES_LIST)

    def find(self, divided: Divided, name: int, container: int) -> tuple[Array, Array]:
        try:
            return divided.values(name, self.kind, self.spec.size, container)
        except ValueError as error:
            raise ValueError(f"field {self.key!r} is not {self.spec}: {error}") from None

    def decode(self, stored: list[bytes], targets: Targets) -> None:
        if self.encoding == "image":
            for value, target in zip(stored, targets.arrays()):
                images.decode(value, target, self.shape[:2])
            return
        spec = self.spec
        is_raw = self.encoding == "bytes" or (self.encoding == "floats" and spec.dtype == "float32")
        if is_raw and targets.spec.shape == spec.shape and {*map(len, stored)} == {spec.nbytes}:
            targets.fill(b"".join(stored))
            return
        for value, target in zip(stored, targets.arrays()):
            # TF-Agents does not record whether it has compressed its images.
            is_jpeg = len(value) != spec.nbytes or value.startswith(JFIF_START)
            if self.encoding == "bytes or jpeg" and is_jpeg:
                images.decode(value, target, self.shape[:2])
            elif target.shape == spec.shape:
                target[...] = self._numbers(value, spec)
            else:
                images.put(self._numbers(value, spec).astype(spec.dtype, copy=False), target)

    def _numbers(self, value: bytes, spec: Spec) -> Array:
        if self.encoding == "varints":
            return examples.varints(np.frombuffer(value, np.uint8), spec.size).reshape(spec.shape)
        if self.encoding == "floats":
            return np.frombuffer(value, np.float32).reshape(spec.shape)
        if self.encoding == "zlib":
            value = zlib.decompressobj().decompress(value, spec.nbytes + 1)
        if len(value) != spec.nbytes:
            raise ValueError(f"a value is not {spec}")
        return np.frombuffer(value, spec.dtype).reshape(spec.shape)


class ByteRanges(Container):
    def __init__(self, path: str, field: LargeField, is_compressed: bool = False) -> None:
        self.path, self._field = path, field
        self.holds_images = field.encoding == "image"
        self.is_slow_to_load = self.holds_images or is_compressed

    @functools.cached_property
    def can_seek(self) -> bool:  # type: ignore[override]
        return records.can_seek(self.path)

    def decode(self, values: Array, targets: Targets) -> None:
        stored = values["bytes"].tolist()
        if stored[0] is None:
            stored = ranges.read_file(self.path, values)
        try:
            self._field.decode(stored, targets)
        except (ValueError, zlib.error) as error:
            raise ValueError(
                f"{self.path}: field {self._field.key!r}: {error}. In an RLDS dataset, "
                "salvage=True leaves out such episodes."
            ) from None
