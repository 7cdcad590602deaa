"""Episode ids.

The low 32 bits of an id are a *number*, which counts up and can be reproduced. Splits and workers'
shares look at nothing else. The high bits name the buffer, run or file that did the counting, and
so make the id unique. A driver's ids are positive, and all others negative.
"""

import hashlib
import secrets
from typing import TypeVar

from trajectory_tools.schema.specs import Array

NUMBER_BITS = 32
NUMBER_MASK = (1 << NUMBER_BITS) - 1
_ORIGINS = (1 << 30) - 1
Ids = TypeVar("Ids", int, Array)


def digest(*parts: object) -> int:
    """A number from 1 to about a billion that these values decide."""
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return 1 + int.from_bytes(hashed, "little") % _ORIGINS


def first_id(origin: int | None = None, number: int = 0) -> int:
    """The id from which later ones count down. `origin` is a `digest`, and by default random."""
    if origin is None:
        origin = 1 + secrets.randbelow(_ORIGINS)
    return ~(origin << NUMBER_BITS | number)


def with_origin(ids: Array, origin: int | Array) -> Array:
    """Version 1 counted plain episodes from -1 in every run. This tells such runs apart."""
    has_none = (ids >> NUMBER_BITS) == -1
    return ids - has_none * (origin << NUMBER_BITS)  # type: ignore[no-any-return]


def moved(ids: Ids, key: int) -> Ids:
    """Ids with another origin and other numbers, which a `digest` decides. Neighbours stay so."""
    origins, numbers = (ids >> NUMBER_BITS) ^ key, (ids + key) & NUMBER_MASK
    result: Ids = origins << NUMBER_BITS | numbers
    return result
