"""Bilinear resizing with antialiasing, of 8-bit images.

It has Pillow's weights, and is several times as fast: each axis in turn is made the first, so that
whole lines are blended at once.
"""

import functools

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, kernel, long_kernel, memcpy


def resize(image: Array, target: Array) -> None:
    """Fills a target `[h, w, C]` from an image `[H, W, C]`."""
    if image.shape[2] != target.shape[2] or not image.size:
        raise ValueError(f"an image of {image.shape} cannot be resized to {target.shape}")
    rows, columns = (_weights(image.shape[axis], target.shape[axis]) for axis in (0, 1))
    image = np.ascontiguousarray(image).view()
    image.flags.writeable = False  # One kind of array is compiled for.
    is_direct = target.dtype == np.uint8 and target.flags.c_contiguous
    resized = target if is_direct else np.empty(target.shape, np.uint8)
    _resize(image, *rows, *columns, resized)
    if not is_direct:
        target[...] = resized


@functools.lru_cache(maxsize=64)
def _weights(before: int, after: int) -> tuple[Array, Array]:
    """For each new line, the old lines that it blends and their weights: both `[after, taps]`."""
    scale = before / after
    reach = max(scale, 1.0)
    centres = (np.arange(after)[:, None] + 0.5) * scale - 0.5
    lines = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(int(np.ceil(2 * reach)))
    weights = np.maximum(1 - np.abs(lines - centres) / reach, 0)
    weights[(lines < 0) | (lines >= before)] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    return lines.clip(0, before - 1), weights.astype(np.float32)


@long_kernel
def _resize(
    image: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    target: Array,
) -> None:
    turned = np.empty((image.shape[1], len(rows), image.shape[2]), np.uint8)
    _transpose(_blended(image, rows, row_weights), turned)
    _transpose(_blended(turned, columns, column_weights), target)


@kernel
def _blended(image: Array, lines: Array, weights: Array) -> Array:
    size = image.shape[1] * image.shape[2]
    old, new = image.reshape(len(image), size), np.empty((len(lines), size), np.uint8)
    total = np.empty(size, np.float32)
    for line in range(len(lines)):
        total[:] = 0.5  # So that it is rounded.
        for tap in range(lines.shape[1]):
            source, weight = lines[line, tap], weights[line, tap]
            if weight:
                for i in range(size):
                    total[i] += weight * np.float32(old[source, i])
        for i in range(size):
            new[line, i] = np.int32(total[i])
    return new.reshape(len(lines), image.shape[1], image.shape[2])


@kernel
def _transpose(image: Array, target: Array) -> None:
    height, width, channels = image.shape
    for column in range(width):
        source = address(image) + column * channels
        place = address(target) + column * height * channels
        if channels == 3:  # A size that is known when compiling needs no call.
            for row in range(height):
                memcpy(place + 3 * row, source + 3 * row * width, 3)
        else:
            for channel in range(channels):
                for row in range(height):
                    target[column, row, channel] = image[row, column, channel]
