"""Lets `(items, info)` be unbatched into rows once their batch and time axes have been merged.

TF-Agents' `PPOLearner` makes minibatches in that way. It reshapes every tensor from `[B, T, ...]`
to `[B * T, ...]`, which leaves the info's fields of shape `[B]` too short for `unbatch`.
"""

from typing import Any

import tensorflow as tf

from trajectory_tools.bridge.callbacks import plain

_OF_WHOLE_ITEMS = ("probabilities", "weights", "present")


def unbatch(dataset: Any, name: str | None = None) -> Any:
    """tf.data's, but each row of a merged batch gets the values of its item."""
    spec = dataset.element_spec
    if type(spec) is tuple and len(spec) == 2 and _may_be_merged(spec[1]):
        dataset = dataset.map(plain(lambda items, info: (items, _for_each_row(info))))
    return tf.data.Dataset.unbatch(dataset, name)


def _may_be_merged(info: Any) -> bool:
    if not {"ids", "probabilities", "mask"} <= set(getattr(info, "_fields", ())):
        return False
    if not all(isinstance(spec, tf.TensorSpec) for spec in (info.ids, info.probabilities)):
        return False
    rows, items = info.ids.shape, info.probabilities.shape
    return bool(rows.rank == items.rank == 1 and (rows[0] is None or rows[0] != items[0]))


def _for_each_row(info: Any) -> Any:
    def repeated(values: tf.Tensor) -> tf.Tensor:
        return tf.repeat(values, tf.size(info.ids) // tf.maximum(tf.size(values), 1))

    names = [name for name in _OF_WHOLE_ITEMS if name in info._fields]
    return info._replace(**{name: repeated(getattr(info, name)) for name in names})
