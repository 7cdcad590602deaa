"""One agent's rows on disk, whatever the format."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import optree
import tensorflow as tf

from trajectory_tools.compat import tensor_specs
from trajectory_tools.rows import Block
from trajectory_tools.specs import Layout

Chain = Iterator[Block]
"""Consecutive rows of one stream, in lane 0. Nothing is read before it is iterated."""


class Series(abc.ABC):
    layout: Layout
    rows: int  # At most this many.

    @abc.abstractmethod
    def chains(self, whole_streams: bool, repair: bool = True) -> list[Chain]:
        """All rows, as chains that can be read in any order.

        No episode spans two chains and, with `whole_streams`, no stream does. Without `repair`,
        step types stay as they were written.
        """

    def dataset(self) -> Any:
        """All rows in order, as a dataset of blocks `[rows, ...]`."""

        def blocks() -> Iterable[Any]:
            return (tuple(block.leaves) for chain in self.chains(True) for block in chain)

        signature = tuple(
            tf.TensorSpec([None, *spec.shape], spec.dtype)
            for spec in optree.tree_leaves(tensor_specs(self.layout.spec))
        )
        made = tf.data.Dataset.from_generator(blocks, output_signature=signature)
        return made.map(
            tf.autograph.experimental.do_not_convert(lambda *x: self.layout.unflatten(x))
        )
