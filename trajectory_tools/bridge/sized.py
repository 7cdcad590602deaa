"""What tf.data should know of our datasets. Options would spread to every pipeline they join."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trajectory_tools.bridge import internals, look_ahead, unbatching
from trajectory_tools.bridge.callbacks import OpenAt
from trajectory_tools.bridge.direct import DirectIterator, Route

Length = int | Callable[[], int] | None
"""A function if it may change or is dear to find, and None if it is unknown."""


def finished(dataset: Any, length: Length, is_live: bool) -> tf.data.Dataset:
    """A dataset `is_live` if its source may change while it is read."""
    return _Dataset(_ended(dataset, length), length if callable(length) else None, is_live)


def direct(route: Route, length: Length, is_live: bool) -> tf.data.Dataset:
    """The same as `finished`, but nothing is traced while only Python reads it."""
    if tf.executing_eagerly():
        return _DirectDataset(route, length, is_live)
    return finished(route.traced(route.open_at), length, is_live)


def _ended(dataset: Any, length: Length) -> Any:
    if isinstance(length, int):
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    # Our cursors draw ahead themselves. This spares them the thread that tf.data would add.
    return dataset.prefetch(0)


def _to_iterate(dataset: Any, is_live: bool) -> Any:
    return look_ahead.turned_off(dataset) if is_live else dataset


class Untuned(internals.DatasetWrapper):
    """Python reads it without autotuning, which times every record."""

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        options = tf.data.Options()
        options.autotune.enabled = False
        return internals.QuickIterator(self.with_options(options))


def renewed(dataset: Any, latest: Callable[[], Any]) -> tf.data.Dataset:
    """Makes it iterate over the `latest` dataset instead, whenever there is one."""
    dataset.latest = latest
    return dataset


def _kept(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of tf.data's, whose result is still one of our datasets."""

    def kept(self: "_Dataset", *args: Any, **keywords: Any) -> Any:
        return _Dataset(method(self, *args, **keywords), None, self.is_live)

    return kept


class _Dataset(internals.DatasetWrapper):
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
        is_live: bool,
        latest: Callable[[], Any] = lambda: None,
        repeated: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(dataset)
        self.length, self.is_live = length, is_live
        self.latest, self._repeated = latest, repeated
        if is_live:
            look_ahead.note_buffer_dataset()

    def __iter__(self) -> Any:
        latest = self.latest()
        if latest is not None:
            return iter(latest)
        if tf.executing_eagerly():
            return self._eager_iterator()
        return tf.data.Dataset.__iter__(_to_iterate(self, self.is_live))

    def _eager_iterator(self) -> Any:
        return internals.QuickIterator(_to_iterate(self, self.is_live))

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

        return _Dataset(taken(self), None, self.is_live, self._latest_through(taken))

    def repeat(self, *args: Any, **keywords: Any) -> Any:
        """Goes before any look-ahead. Once that has passed an epoch's end, a checkpoint would hold
        no bookmark, and so lose count of the epochs."""
        return _Dataset((self._repeated or super().repeat)(*args, **keywords), None, self.is_live)

    def _one_for_one(self, transform: Callable[[Any], Any]) -> Any:
        def repeated(*args: Any, **keywords: Any) -> Any:
            return transform(self.repeat(*args, **keywords))

        latest = self._latest_through(transform)
        return _Dataset(transform(self), self.length, self.is_live, latest, repeated)

    def _latest_through(self, transform: Callable[[Any], Any]) -> Callable[[], Any]:
        def latest() -> Any:
            source = self.latest()
            return None if source is None else transform(source)

        return latest


class _DirectDataset(internals.Deferred, _Dataset):
    def __init__(self, route: Route, length: Length, is_live: bool) -> None:
        self._count, self._turn, self.is_live = length, threading.RLock(), is_live
        self.length = length if callable(length) else None
        self.latest, self._repeated = lambda: None, None
        usual = self._traced = functools.cache(lambda: route.traced(route.open_at))

        def for_iterator(open_at: OpenAt) -> Any:
            """It may start part of the way through, so it has no length to assert."""
            made = usual() if open_at is route.open_at else route.traced(open_at)
            return _to_iterate(_ended(made, None), is_live)

        self._route = route._replace(traced=for_iterator)

    def _make(self) -> Any:
        return internals.DatasetWrapper(_ended(self._traced(), self._count))

    def _eager_iterator(self) -> Any:
        return DirectIterator(self._route)

    @property
    def element_spec(self) -> Any:
        return self._route.element_spec

    def cardinality(self) -> Any:
        if isinstance(self._count, int):
            return tf.constant(self._count, tf.int64)
        return super().cardinality()

    def as_numpy_iterator(self) -> Any:
        if not tf.executing_eagerly():
            return super().as_numpy_iterator()
        return internals.QuickNumpyIterator(self)
