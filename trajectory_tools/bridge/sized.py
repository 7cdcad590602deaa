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


def renewed(dataset: Any, latest: Callable[[], Any]) -> tf.data.Dataset:
    """Iterates over the `latest` dataset instead, whenever there is one."""
    return _Dataset(dataset, dataset.length, latest)


class _Dataset(DatasetWrapper):
    def __init__(
        self,
        dataset: Any,
        length: Callable[[], int] | None,
        latest: Callable[[], Any] = lambda: None,
    ) -> None:
        super().__init__(dataset)
        self.length, self._latest = length, latest

    def __iter__(self) -> Any:
        latest = self._latest()
        return super().__iter__() if latest is None else iter(latest)

    def cardinality(self) -> Any:
        if self.length is None or not tf.executing_eagerly():
            return super().cardinality()
        return tf.constant(self.length(), tf.int64)

    def map(self, *args: Any, **keywords: Any) -> Any:
        return self._then(
            lambda dataset: tf.data.Dataset.map(dataset, *args, **keywords), self.length
        )

    def prefetch(self, *args: Any, **keywords: Any) -> Any:
        return self._then(
            lambda dataset: tf.data.Dataset.prefetch(dataset, *args, **keywords), self.length
        )

    def take(self, *args: Any, **keywords: Any) -> Any:
        return self._then(
            lambda dataset: tf.data.Dataset.take(dataset, *args, **keywords).prefetch(0), None
        )

    def _then(self, transform: Callable[[Any], Any], length: Callable[[], int] | None) -> Any:
        def latest() -> Any:
            source = self._latest()
            return None if source is None else transform(source)

        return _Dataset(transform(self), length, latest)
