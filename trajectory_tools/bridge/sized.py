"""What tf.data should know of our datasets. Options would spread to every pipeline they join."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trajectory_tools.bridge.internals import DatasetWrapper


def finished(dataset: Any, length: int | Callable[[], int] | None) -> tf.data.Dataset:
    """`length` is a function if it may change or is dear to find, and None if it is unknown."""
    if isinstance(length, int):
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    # tf.data adds a prefetch to any pipeline that ends without one, and its batches would go stale.
    return _Dataset(dataset.prefetch(0), length if callable(length) else None)


class _Dataset(DatasetWrapper):
    def __init__(self, dataset: Any, length: Callable[[], int] | None) -> None:
        super().__init__(dataset)
        self._length = length

    def cardinality(self) -> Any:
        if self._length is None or not tf.executing_eagerly():
            return super().cardinality()
        return tf.constant(self._length(), tf.int64)

    def map(self, *args: Any, **keywords: Any) -> Any:
        return _Dataset(super().map(*args, **keywords), self._length)

    def prefetch(self, *args: Any, **keywords: Any) -> Any:
        return _Dataset(super().prefetch(*args, **keywords), self._length)

    def take(self, *args: Any, **keywords: Any) -> Any:
        return super().take(*args, **keywords).prefetch(0)
