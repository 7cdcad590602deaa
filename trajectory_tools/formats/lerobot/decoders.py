"""Open video decoders, which find frames by their time. Times are in microseconds."""

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Iterator

import av
from av.video.reformatter import VideoReformatter

from trajectory_tools.formats.lerobot.stored_file import StoredFile
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.helper import cores

SECOND = 1_000_000
_FRAMES_A_SEEK_COSTS = 2


@contextlib.contextmanager
def naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        # A decoder's plain -1 for bad data comes out as EPERM.
        if isinstance(error, OSError) and error.errno != errno.EPERM:
            raise  # The machine's fault, and not the file's.
        raise ValueError(f"{path} is damaged ({error.strerror}). Copy it again.") from None


class Decoder:
    """One video, for one thread at a time. It goes on from its last frame where that is cheaper."""

    def __init__(self, file: StoredFile, fps: float) -> None:
        self.file = file
        with naming_damage(file.path):
            # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
            self._container = av.open(file.path, format="mp4")
        streams = self._container.streams.video
        if not streams or not streams[0].time_base or streams[0].codec_context is None:
            self.close()
            raise ValueError(f"{file.path} holds no video that PyAV can decode. Copy it again.")
        self._stream = streams[0]
        codec = self._stream.codec_context
        codec.thread_count = 1  # Other decoders have the other cores.
        # Decoders paint over damage unless told to fail. H.264's marks such frames as corrupt
        # instead, and would also fail after a seek into an open group of pictures.
        if codec.name != "h264":
            codec.options = {"err_detect": "explode"}
        self.listed_frames = self._stream.frames  # Zero in a fragmented file.
        self._tick = float(streams[0].time_base * SECOND)
        self._period = SECOND / max(fps, float(self._stream.average_rate or 0))
        self.tolerance = tolerance(SECOND / self._period)
        self._reformatter = VideoReformatter()
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: av.VideoFrame | None = None
        self.position = 0.0  # The time of that frame.
        self._key_position = 0.0
        self._key_spacing = 0.0  # The furthest from a key frame that it has been.

    def close(self) -> None:
        self._container.close()

    def frame_times(self) -> list[float]:
        """Of the frames that the file holds whole, in order. Nothing is decoded."""
        with naming_damage(self.file.path):
            return sorted(
                packet.pts * self._tick
                for packet in self._container.demux(self._stream)
                if packet.pts is not None and not packet.is_corrupt and not packet.is_discard
            )

    def is_near(self, time: int) -> bool:
        """Whether decoding up to this time is cheaper than going back to a key frame may be."""
        reach = max(self._key_spacing, _FRAMES_A_SEEK_COSTS * self._period) + self.tolerance
        return self._frame is not None and -self.tolerance <= time - self.position <= reach

    def image_at(self, time: int) -> Array:
        """As RGB."""
        with naming_damage(self.file.path):
            if not self.is_near(time):
                self._seek(time)
            while self._frame is not None and self.position < time - self.tolerance:
                self._advance()
            if self._frame is None or self.position > time + self.tolerance:
                found = "it ends before that"
                if self._frame is not None:
                    found = f"the next is at {self.position / SECOND:.4f} s"
                raise ValueError(
                    f"{self.file.path} should have a frame at {time / SECOND:.4f} s, but {found}. "
                    "Copy it again, or pass salvage=True to leave out such episodes."
                )
            return self._reformatter.reformat(self._frame, format="rgb24").to_ndarray()

    def _seek(self, time: int) -> None:
        """To a frame at or before this time, if there is one.

        Where frames are stored out of order, FFmpeg may land on a key frame just after it.
        """
        back = 0.0
        while True:
            goal = max(time + self.tolerance - back, 0)
            self._container.seek(int(goal / self._tick), stream=self._stream)
            self._frames, self._frame = self._container.decode(self._stream), None
            self._advance()
            if not goal or (self._frame is not None and self.position <= time + self.tolerance):
                return
            back = max(2 * back, 4 * self._period)

    def _advance(self) -> None:
        is_first = self._frame is None
        self._frame = frame = next(self._frames, None)
        if frame is None:
            return
        if frame.is_corrupt or frame.pts is None:
            raise ValueError(f"{self.file.path} is damaged (a frame is corrupt). Copy it again.")
        self.position = frame.pts * self._tick
        if is_first or frame.key_frame:
            self._key_position = self.position
        self._key_spacing = max(self._key_spacing, self.position - self._key_position)


def tolerance(fps: float) -> float:
    """How far a frame may be from its time: enough for rounding, and never for its neighbour."""
    return min(SECOND / 1000, SECOND / fps / 4)


class _Pool:
    """Decoders that no thread is using, from the least recently used."""

    def __init__(self) -> None:
        self._idle: list[Decoder] = []
        self._most_idle = 24 + 2 * cores()
        self._lock = threading.Lock()

    def take(self, file: StoredFile, time: int) -> Decoder | None:
        """One that is elsewhere in the file, and was used lately, is left to its own reader."""
        with self._lock:
            near = [one for one in self._idle if one.file is file and one.is_near(time)]
            spare = [one for one in self._idle[: -self._most_idle // 2] if one.file is file]
            if near:
                best = max(near, key=lambda decoder: decoder.position)
            elif spare:
                best = spare[0]
            else:
                return None
            self._idle.remove(best)
            return best

    def give(self, decoder: Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)
            if len(self._idle) > self._most_idle:
                self._idle.pop(0).close()


@functools.cache
def _pool(process: int) -> _Pool:
    """By process, because a fork would share its files' positions."""
    return _Pool()


@contextlib.contextmanager
def borrowed(file: StoredFile, fps: float, time: int) -> Iterator[Decoder]:
    """The decoder that is best placed for this time. One that fails is not used again."""
    file.check()
    pool = _pool(os.getpid())
    decoder = pool.take(file, time) or Decoder(file, fps)
    try:
        yield decoder
    except BaseException:
        decoder.close()
        raise
    pool.give(decoder)
