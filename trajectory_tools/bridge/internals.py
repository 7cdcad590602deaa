"""The one file that uses TensorFlow's private names.

Each gives what no public call does, or is measurably faster. `setup.cfg` stops at the releases on
which `tests/bridge/test_internals.py` has passed.
"""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue as StructuredValue
from tensorflow.python.framework.tensor import BoundedTensorSpec as BoundedTensorSpec
from tensorflow.python.saved_model import nested_structure_coder, registration
from tensorflow.python.trackable.base import Trackable


def encode_specs(specs: Any) -> bytes:
    """A nest of tensor specs as a `StructuredValue`, which is what TF-Agents' sidecars hold."""
    return bytes(nested_structure_coder.encode_structure(specs).SerializeToString())


class Checkpointed(Trackable, abc.ABC):  # type: ignore[misc]
    """An object that the functions given to `register_saver` write to checkpoints.

    TensorFlow passes over an object for which a checkpoint has no values. To restore an object it
    reads `_update_uid`, asks for its saveables only if there are values, and sets `_update_uid`.
    """

    _is_in_checkpoint = False

    @abc.abstractmethod
    def _refuse_other_object(self) -> None:
        """Raises the error for a checkpoint that has something else under this object's name."""

    @property
    def _update_uid(self) -> int:
        self._is_in_checkpoint = False
        return int(self._self_update_uid)

    @_update_uid.setter
    def _update_uid(self, restore: int) -> None:
        if not self._is_in_checkpoint:
            self._refuse_other_object()
        self._self_update_uid = restore

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        """Never used, as we have a saver. But with none, `assert_consumed` would overlook us."""
        self._is_in_checkpoint = True
        return {"rows": None}


def register_saver(
    name: str,
    owner: type[Checkpointed],
    save: Callable[..., list[tf.Tensor]],
    restore: Callable[..., None],
) -> None:
    """Lets a class write a checkpoint's files itself. The public way holds all bytes at once."""
    registration.register_checkpoint_saver(
        package="trajectory_tools",
        name=name,
        predicate=lambda candidate: isinstance(candidate, owner),
        save_fn=save,
        restore_fn=restore,
    )
