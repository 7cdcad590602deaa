"""Zstandard for values of one size. Each is a frame of its own, and many share a dictionary."""

import collections

import zstandard

from trajectory_tools.schema.specs import Array

MOST_COMPRESSION = 1 << 15  # The format takes 4 bytes for a block of 128 KiB.
LONG_BYTES = 32 << 10
"""A value of this size takes long enough to decompress that threads gain by sharing a batch."""


def longest_frame(size: int) -> int:
    """For a value of `size` bytes that does not compress."""
    return size + size // 256 + 64


class Codec:
    """For values of `size` bytes. The dictionary is some earlier ones, and may be empty."""

    def __init__(self, size: int, dictionary: bytes = b"") -> None:
        self._size = size
        self._dictionary = zstandard.ZstdCompressionDict(dictionary, zstandard.DICT_TYPE_RAWCONTENT)
        self.nbytes = len(dictionary)
        # A decompressor serves one thread at a time.
        self._idle = collections.deque([zstandard.ZstdDecompressor(self._dictionary)])

    def dictionary(self) -> bytes:
        return self._dictionary.as_bytes()

    def compressor(self) -> zstandard.ZstdCompressor:
        """A new one, which takes more memory than the dictionary does."""
        # Level 5 makes short frames smaller and quicker to decode. On long ones it only takes time.
        return zstandard.ZstdCompressor(5 if self._size < LONG_BYTES else 3, self._dictionary)

    def decompress(self, frames: Array, memory: Array, spans: Array) -> None:
        """Fills in `memory[start:stop]` for each span in turn, from our own frames, joined."""
        try:
            decompressor = self._idle.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor(self._dictionary)
        target = memory.data
        read_into = decompressor.stream_reader(frames.data, read_across_frames=True).readinto
        for start, stop in spans.tolist():
            if read_into(target[start:stop]) != stop - start:
                raise RuntimeError(f"a compressed value has fewer than its {self._size:,} bytes")
        self._idle.append(decompressor)

    def decompress_foreign(self, frame: bytes) -> bytes:
        """Refuses anything but one whole frame of the right size, and never makes more bytes."""
        try:
            if (claimed := zstandard.frame_content_size(frame)) != self._size:
                raise ValueError(f"a compressed value claims {claimed:,} bytes, not {self._size:,}")
            return self._idle[0].decompress(frame, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
