"""Histories of frames, as both learners and policies see them."""

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import long_kernel


def join_channels(frames: Array) -> Array:
    """Moves the history axis of `[B, h, ...]` into the last axis, oldest frame first.

    `[B, h, H, W, C]` becomes `[B, H, W, h * C]`. A frame `[H, W]` counts as one channel, a vector
    `[D]` becomes `[h * D]`, and a scalar `[h]`.
    """
    count, history, *shape = frames.shape
    *outer, channels = [*shape, 1] if len(shape) in (0, 2) else shape
    joined = (count, *outer, history * channels)
    if not outer:
        return frames.reshape(joined)
    pixels = int(np.prod(outer))
    if frames.dtype.hasobject:
        return frames.reshape(count, history, pixels, channels).swapaxes(1, 2).reshape(joined)
    size = channels * frames.itemsize
    unit = next(unit for unit in (8, 4, 2, 1) if size % unit == 0)
    source = np.ascontiguousarray(frames).reshape(count, history, pixels, channels).view(f"u{unit}")
    if history == 4 and size == 1:
        return _interleave_four(source[..., 0]).view(frames.dtype).reshape(joined)
    return _interleave(source).view(frames.dtype).reshape(joined)


@long_kernel
def _interleave(source: Array) -> Array:
    count, history, pixels, channels = source.shape
    target = np.empty((count, pixels, history * channels), source.dtype)
    for item in range(count):
        for frame in range(history):
            for channel in range(channels):
                for pixel in range(pixels):
                    value = source[item, frame, pixel, channel]
                    target[item, pixel, np.uintp(frame * channels + channel)] = value
    return target


@long_kernel
def _interleave_four(source: Array) -> Array:
    """The Atari case, four one-byte frames, as whole words: this form vectorises."""
    count, _, pixels = source.shape
    target = np.empty((count, pixels), np.uint32)
    for item in range(count):
        a, b, c, d = source[item, 0], source[item, 1], source[item, 2], source[item, 3]
        for pixel in range(pixels):
            target[item, pixel] = a[pixel] | b[pixel] << 8 | c[pixel] << 16 | d[pixel] << 24
    return target
