"""Decodes images and resizes them."""

import functools

import numpy as np
import simplejpeg
from PIL import Image

from trajectory_tools._lazy import tf
from trajectory_tools.schema.specs import Array, Spec

_JPEG_START = b"\xff\xd8\xff"
_COLOURS = {1: "GRAY", 3: "RGB"}
MOST_PIXELS = 1 << 28


def is_image(spec: Spec) -> bool:
    """For fields that their format does not describe further."""
    return spec.dtype == np.uint8 and len(spec.shape) == 3 and spec.shape[2] in (1, 3, 4)


def decode(encoded: bytes, target: Array, size: tuple[int | None, ...]) -> None:
    """Decodes a JPEG or PNG image whose height and width should be `size`, as TFDS does.

    A JPEG image that is to be shrunk is decoded at a fraction of its size, which is faster.
    """
    height, width, channels = target.shape
    if channels in _COLOURS and encoded.startswith(_JPEG_START) and target.itemsize == 1:
        found = simplejpeg.decode_jpeg_header(encoded)[:2]
        is_exact = _is_exact(found, size, height, width)
        image = simplejpeg.decode_jpeg(
            encoded,
            _COLOURS[channels],
            fastdct=True,
            min_height=height,
            min_width=width,
            buffer=target if is_exact else None,
        )
        if is_exact and image.shape == target.shape:
            return
    else:
        image = _decoded_by_tensorflow(encoded, channels, target.dtype)
        _check_size(image.shape[:2], size)
    put(image, target)


@functools.lru_cache(maxsize=64)
def _is_exact(
    found: tuple[int, ...], size: tuple[int | None, ...], height: int, width: int
) -> bool:
    """Whether a JPEG image of a sound size can be decoded straight to this height and width."""
    _check_size(found, size)
    return found in [(height * factor, width * factor) for factor in (1, 2, 4, 8)]


def _check_size(found: tuple[int, ...], size: tuple[int | None, ...]) -> None:
    if found != size and any(one not in (None, other) for one, other in zip(size, found)):
        raise ValueError(f"an image has the height and width {found}, and should have {size}")
    if found[0] * found[1] > MOST_PIXELS:
        raise ValueError(f"an image of {found} is over the limit of {MOST_PIXELS:,} pixels")


def _decoded_by_tensorflow(encoded: bytes, channels: int, dtype: np.dtype[np.generic]) -> Array:
    is_float = dtype == np.float32  # TFDS stores its four bytes as four channels.
    try:
        with tf.init_scope(), tf.device("CPU"):
            image: Array = tf.raw_ops.DecodeImage(
                contents=encoded,
                channels=4 if is_float else channels,
                dtype=tf.uint8 if is_float else dtype,
                expand_animations=False,
            ).numpy()
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(f"an image cannot be decoded: {error.message}") from None
    return image.view(dtype)


def put(image: Array, target: Array) -> None:
    """Copies `[H, W, C]` into a target, at the target's height and width.

    8-bit images are filtered bilinearly, with antialiasing. Others hold depths or labels, which
    must not be blended, so each pixel takes its nearest.
    """
    height, width, channels = target.shape
    if image.shape[:2] == (height, width):
        target[...] = image
    elif image.dtype != np.uint8:
        rows = (2 * np.arange(height) + 1) * image.shape[0] // (2 * height)
        columns = (2 * np.arange(width) + 1) * image.shape[1] // (2 * width)
        target[...] = image[rows[:, None], columns]
    elif channels == 3:
        target[...] = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    else:  # Pillow would take a fourth channel for opacity, and weigh the others by it.
        for channel in range(channels):
            plane = Image.fromarray(image[..., channel])
            target[..., channel] = plane.resize((width, height), Image.Resampling.BILINEAR)
