"""Large values, such as frames, as files hold them. Only those that are wanted get decoded."""

import abc
import functools
import operator
from collections.abc import Sequence

import numpy as np

from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.helper import on_all_cores
from trajectory_tools.store.targets import Targets

LARGE_BYTES = 1024
"""From this size, a value is worth a read of its own."""

PLACE = np.dtype(
    [
        ("offset", np.int64),  # Where it is, in whatever its container counts: bytes or frames.
        ("container", np.uint32),  # Its number among the field's containers.
        ("length", np.uint32),  # These two are of its bytes. Building an index fills them in.
        ("checksum", np.uint32),
    ]
)
ENCODED = np.dtype([*PLACE.descr, ("bytes", object)])
"""Stands in a block for one value. `bytes` is None unless the format has read them already."""

_PIECE_BYTES = 2 << 20


class Container(abc.ABC):
    """One field's values in one file."""

    path: str
    can_seek = True  # If not, each value comes with its bytes.
    holds_images = False  # Whether its format says that the values are images `[H, W, C]`.
    is_slow_to_load = False  # Whether decoding all at once would be a long wait for little gain.

    @abc.abstractmethod
    def decode(self, values: Array, targets: Targets) -> None:
        """Fills in one target for each value, on any thread. Offsets ascend.

        The values are `ENCODED`. An image's target may have another height and width than the
        image, which `images.put` allows for.
        """

    def pieces(self, values: Array, spec: Spec) -> list[slice]:
        """Divides the work of decoding among threads."""
        size = max(_PIECE_BYTES // max(spec.nbytes, 1), 1)
        return [slice(start, start + size) for start in range(0, len(values), size)]


Containers = Sequence[Container]


def is_large(spec: Spec) -> bool:
    return not spec.is_text and spec.nbytes >= LARGE_BYTES


def located(container: int, offsets: Array, held: list[bytes] | None = None) -> Array:
    """The leaf of a block for these values of one container."""
    leaf = np.zeros(len(offsets), ENCODED)
    leaf["container"], leaf["offset"], leaf["bytes"] = container, offsets, None
    if held is not None:
        leaf["bytes"] = np.fromiter(held, object, len(held))
    return leaf


def decode(containers: Containers, values: Array, targets: Targets) -> None:
    """On all cores."""
    order = np.lexsort((values["offset"], values["container"]))
    values, (spec, memory, starts) = values[order], targets.take(order)
    numbers, firsts = np.unique(values["container"], return_index=True)
    edges, pieces = [*firsts.tolist(), len(values)], []
    for number, first, last in zip(numbers.tolist(), edges, edges[1:]):
        for piece in containers[number].pieces(values[first:last], spec):
            start, stop, _ = piece.indices(last - first)
            pieces.append((stop - start, number, slice(first + start, first + stop)))
    pieces.sort(key=operator.itemgetter(0), reverse=True)  # So that all cores finish together.
    on_all_cores(
        functools.partial(
            containers[number].decode, values[part], Targets(spec, memory, starts[part])
        )
        for _, number, part in pieces
    )


def decoded(containers: Containers, values: Array, spec: Spec) -> Array:
    array = np.empty((len(values), *spec.shape), spec.dtype)
    decode(containers, values, Targets.of(array))
    return array
