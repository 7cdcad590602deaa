"""What tf.data should know of our datasets. Options would spread to every pipeline they join."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trajectory_tools.bridge import unbatching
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


def _kept(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of tf.data's, whose result is still one of our datasets."""

    def kept(self: "_Dataset", *args: Any, **keywords: Any) -> Any:
        return _Dataset(method(self, *args, **keywords), None)

    return kept


class _Dataset(DatasetWrapper):
    """The commonest transformations return one of these again."""

    # These may stand between a dataset and the `unbatch` of TF-Agents' `PPOLearner`.
    batch = _kept(tf.data.Dataset.batch)
    cache = _kept(tf.data.Dataset.cache)
    filter = _kept(tf.data.Dataset.filter)
    shuffle = _kept(tf.data.Dataset.shuffle)
    skip = _kept(tf.data.Dataset.skip)
    with_options = _kept(tf.data.Dataset.with_options)
    unbatch = _kept(unbatching.unbatch)

    def __init__(
        self,
        dataset: Any,
        length: Callable[[], int] | None,
        latest: Callable[[], Any] = lambda: None,
        repeated: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(dataset)
        self.length, self._latest, self._repeated = length, latest, repeated

    def __iter__(self) -> Any:
        latest = self._latest()
        return super().__iter__() if latest is None else iter(latest)

    def cardinality(self) -> Any:
        if self.length is None or not tf.executing_eagerly():
            return super().cardinality()
        return tf.constant(self.length(), tf.int64)

    def map(self, *args: Any, **keywords: Any) -> Any:
        return self._one_for_one(lambda source: tf.data.Dataset.map(source, *args, **keywords))

    def prefetch(self, *args: Any, **keywords: Any) -> Any:
        return self._one_for_one(lambda source: tf.data.Dataset.prefetch(source, *args, **keywords))

    def take(self, *args: Any, **keywords: Any) -> Any:
        def taken(source: Any) -> Any:
            return tf.data.Dataset.take(source, *args, **keywords).prefetch(0)

        return _Dataset(taken(self), None, self._latest_through(taken))

    def repeat(self, *args: Any, **keywords: Any) -> Any:
        """Goes before any look-ahead. Once that has passed an epoch's end, a checkpoint would hold
        no bookmark, and so lose count of the epochs."""
        return _Dataset((self._repeated or super().repeat)(*args, **keywords), None)

    def _one_for_one(self, transform: Callable[[Any], Any]) -> Any:
        def repeated(*args: Any, **keywords: Any) -> Any:
            return transform(self.repeat(*args, **keywords))

        return _Dataset(transform(self), self.length, self._latest_through(transform), repeated)

    def _latest_through(self, transform: Callable[[Any], Any]) -> Callable[[], Any]:
        def latest() -> Any:
            source = self._latest()
            return None if source is None else transform(source)

        return latest
