"""Decodes the usual PNG images: 8 bits, no palette, no interlacing.

Decoders that are built on zlib spend most of their time in it, and ISA-L takes under half as long.
All that is then left to do is to undo each line's filter.
"""

import struct

import numpy as np
from isal import isal_zlib

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import inline, long_kernel

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER = struct.Struct(">IIBB3s")  # Width, height, bits, colour type and three methods.
_FIRST_CHUNK = 8
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels.
_NONE, _LEFT, _UP, _AVERAGE, _PAETH = range(5)


def plain_size(encoded: bytes, channels: int) -> tuple[int, int] | None:
    """The height and width, if this is such an image and has these channels."""
    if not encoded.startswith(_START) or len(encoded) < len(_START) + _HEADER.size:
        return None
    width, height, *kind = _HEADER.unpack_from(encoded, len(_START))
    is_plain = kind == [8, _COLOUR_TYPES.get(channels), bytes(3)]
    return (height, width) if is_plain and height and width else None


def decode(encoded: bytes, image: Array) -> bool:
    """Fills a contiguous array of its `plain_size`. False if anything is unusual or damaged."""
    height, width, channels = image.shape
    size, stream = height * (width * channels + 1), _stream(encoded)
    inflater = isal_zlib.decompressobj()
    try:
        lines = inflater.decompress(stream, size + 1)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return False
    if len(lines) != size or not inflater.eof:
        return False
    filtered = np.frombuffer(lines, np.uint8).reshape(height, -1)
    return _unfilter(filtered, image.reshape(height, -1), channels)


def _stream(encoded: bytes) -> bytes:
    """The compressed lines, or nothing unless every chunk is sound and can be ignored."""
    data, at, parts = memoryview(encoded), _FIRST_CHUNK, list[memoryview]()
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if isal_zlib.crc32(data[at + 4 : end]).to_bytes(4) != data[end : end + 4]:
            break
        if name == b"IEND":
            return b"".join(parts)
        if name == b"IDAT":
            parts.append(data[at + 8 : end])
        elif at != _FIRST_CHUNK and (name[:1].isupper() or name == b"tRNS"):
            break
        at = end + 4
    return b""


@long_kernel
def _unfilter(filtered: Array, image: Array, channels: int) -> bool:
    above = np.zeros(image.shape[1], np.uint8)
    for row in range(len(image)):
        kind, stored, line = filtered[row, 0], filtered[row, 1:], image[row]
        if kind == _NONE:
            for i in range(len(line)):
                line[i] = stored[i]
        elif kind == _UP:
            for i in range(len(line)):
                line[i] = stored[i] + above[i]
        elif kind > _PAETH:
            return False
        elif channels == 3:
            _unfilter_colours(kind, stored, above, line)
        else:
            for channel in range(channels):
                left = corner = 0
                for i in range(channel, len(line), channels):
                    left, corner = _restore(kind, stored, above, line, i, left, corner)
        above = line
    return True


@inline
def _unfilter_colours(kind: int, stored: Array, above: Array, line: Array) -> None:
    """Each value waits for the one to its left, so the three channels go side by side."""
    red = green = blue = (0, 0)
    for i in range(0, len(line), 3):
        red = _restore(kind, stored, above, line, i, red[0], red[1])
        green = _restore(kind, stored, above, line, i + 1, green[0], green[1])
        blue = _restore(kind, stored, above, line, i + 2, blue[0], blue[1])


@inline
def _restore(
    kind: int, stored: Array, above: Array, line: Array, index: int, left: int, corner: int
) -> tuple[int, int]:
    """Restores one value. Returns it and the one above it."""
    at = np.uintp(index)
    up = int(np.int64(above[at]))
    if kind == _LEFT:
        guess = left
    elif kind == _AVERAGE:
        guess = (left + up) >> 1
    else:  # Whichever of the three is nearest to left + up - corner.
        from_left, from_up = abs(up - corner), abs(left - corner)
        guess = left if from_left <= from_up else up
        guess = guess if min(from_left, from_up) <= abs(left + up - 2 * corner) else corner
    value = (int(np.int64(stored[at])) + guess) & 255
    line[at] = value
    return value, up
