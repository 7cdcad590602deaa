"""Which source of a mixture gives each item. That depends only on the seed and its position."""

from collections.abc import Sequence

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import states_at
from trajectory_tools.views.feeds import Start

_BITS = 30  # Exact shares are counted in fractions of an item, with this many bits.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread most evenly.


def at_random(shares: Sequence[float], at: Start, positions: Array) -> Array:
    edges = np.cumsum(shares[:-1]) * 2.0**64
    return np.digitize(states_at(at.seed, positions).astype(np.float64), edges)


def exactly(shares: Sequence[float], at: Start, positions: Array) -> Array:
    """The shares lie end to end on a line as long as a batch, whose items are points 1 apart.

    So each source gets its share, rounded up or down. The points move from batch to batch, which
    evens out the rounding. They are shuffled, so that any slice of a batch is mixed too.
    """
    size = at.batch_size
    widths = np.rint(np.array(shares) * (size << _BITS)).astype(np.int64)
    widths[np.argmax(widths % (1 << _BITS))] += (size << _BITS) - widths.sum()
    batches = np.arange(positions[0] // size, positions[-1] // size + 1)
    first_offset = states_at(at.seed, np.array([-1]))
    offsets = (first_offset + batches.astype(np.uint64) * _GOLDEN_STEP) >> np.uint64(64 - _BITS)
    every = np.arange(batches[0] * size, (batches[-1] + 1) * size)
    places = states_at(at.seed, every).reshape(-1, size).argsort(axis=1)
    points = (places << _BITS) + offsets.astype(np.int64)[:, None]
    sources: Array = np.digitize(points.take(positions - every[0]), np.cumsum(widths))
    return sources
