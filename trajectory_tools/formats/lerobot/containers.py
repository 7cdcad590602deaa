"""A camera's frames in one file: a video, or images in a table."""

import numpy as np

from trajectory_tools.formats import images
from trajectory_tools.formats.lerobot import decoders
from trajectory_tools.formats.lerobot.features import Feature
from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.encoded import Container
from trajectory_tools.store.targets import Targets

_GAP = decoders.SECOND // 2
_MOST_IN_A_PIECE = 512
_PNG_START, _PNG_BITS_AT = b"\x89PNG", 24


class Video(Container):
    """An offset is a frame's time in the file, in microseconds."""

    holds_images = True

    def __init__(
        self, file: StoredFile, feature: Feature, fps: float, least_frames: int, any_size: bool
    ) -> None:
        self.path, self._file, self._least_frames = file.path, file, least_frames
        self._feature, self._fps, self._any_size = feature, fps, any_size

    def decode(self, values: Array, targets: Targets) -> None:
        times, arrays = values["offset"].tolist(), targets.arrays()
        if not times:
            return
        with decoders.borrowed(self._file, self._fps, times[0]) as decoder:
            if 0 < decoder.listed_frames < self._least_frames:  # Any of them may be the lost one.
                raise ValueError(
                    f"{self.path}: expected at least {self._least_frames:,} frames, found "
                    f"{decoder.listed_frames:,}. Copy it again, or pass salvage=True to leave out "
                    "such episodes."
                )
            for i, (time, target) in enumerate(zip(times, arrays)):
                if i and time == times[i - 1]:
                    target[...] = arrays[i - 1]
                    continue
                image = decoder.image_at(time)
                self._check_size(image.shape[:2])
                images.put(image[..., : target.shape[2]], target)

    def pieces(self, values: Array, spec: Spec) -> list[slice]:
        """Frames that lie close stay together, as each is decoded from those before it."""
        after_gaps = np.flatnonzero(np.diff(values["offset"]) > _GAP) + 1
        edges = [0, *after_gaps.tolist(), len(values)]
        return [
            slice(start, min(start + _MOST_IN_A_PIECE, stop))
            for first, stop in zip(edges, edges[1:])
            for start in range(first, stop, _MOST_IN_A_PIECE)
        ]

    def _check_size(self, found: tuple[int, ...]) -> None:
        expected = self._feature.spec.shape[:2]
        if found != expected and not self._any_size:
            raise ValueError(
                f"{self.path}, feature {self._feature.key!r}: expected the height and width "
                f"{expected}, found {found}. Correct meta/info.json, or pass image_size=."
            )


class Images(Container):
    """An offset is a row of the table. Parquet compresses whole pages, so none can be sought."""

    can_seek = False
    holds_images = True

    def __init__(self, path: str, feature: Feature, any_size: bool) -> None:
        self.path, self._feature = path, feature
        self._size = (None, None) if any_size else feature.spec.shape[:2]

    def decode(self, values: Array, targets: Targets) -> None:
        for row, stored, target in zip(values["offset"], values["bytes"], targets.arrays()):
            try:
                if stored.startswith(_PNG_START) and stored.startswith(b"\x10", _PNG_BITS_AT):
                    raise ValueError("expected an image of 8 bits, found one of 16")
                images.decode(stored, target, self._size)
            except ValueError as error:
                raise ValueError(
                    f"{self.path}, row {row}, feature {self._feature.key!r}: {error}. Correct the "
                    f"file or meta/info.json{self._feature.fix}."
                ) from None
