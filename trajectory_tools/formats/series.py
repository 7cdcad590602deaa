"""One agent's rows on disk, whatever the format."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from trajectory_tools.bridge import callbacks
from trajectory_tools.bridge.tensors import tensor_specs
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Layout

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

    def dataset(self, check: Callable[[], None]) -> Any:
        """All rows in order, as blocks `[rows, ...]`. `check` runs before they are read."""

        def start() -> callbacks.Advance:
            check()
            blocks = ([np.array(True), *b.leaves] for chain in self.chains(True) for b in chain)
            end = [np.array(False), *(np.empty((0, *s.shape), s.dtype) for s in self.layout.specs)]
            return lambda: next(blocks, end)

        specs = optree.tree_leaves(tensor_specs(self.layout.spec))
        signature = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs]
        pack = callbacks.plain(lambda _, *leaves: self.layout.unflatten(leaves))
        return callbacks.dataset(
            start,
            [tf.TensorSpec([], tf.bool), *signature],
            lambda blocks: blocks.take_while(callbacks.first).map(pack),
        )
