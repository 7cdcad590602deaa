"""The one file that uses TensorFlow's private names.

Each gives what no public call does, or is measurably faster. `setup.cfg` stops at the releases on
which `tests/bridge/test_internals.py` has passed.
"""

import abc
import contextlib
import copy
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import numpy as np
import optree
import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue as StructuredValue
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.data.ops.dataset_ops import NumpyIterator, UnaryUnchangedStructureDataset
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import nest
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.framework.tensor import BoundedTensorSpec as BoundedTensorSpec
from tensorflow.python.ops.gen_dataset_ops import iterator_get_next
from tensorflow.python.saved_model import nested_structure_coder, registration
from tensorflow.python.trackable.base import Trackable

from trajectory_tools.schema.specs import Array


def encode_specs(specs: Any) -> bytes:
    """A nest of tensor specs as a `StructuredValue`, which is what TF-Agents' sidecars hold."""
    return bytes(nested_structure_coder.encode_structure(specs).SerializeToString())


def direct_call(function: Any, unwanted: Collection[str] = ()) -> Callable[[tf.Tensor], tf.Tensor]:
    """Runs a concrete function of one tensor. The public call makes a tick 30% slower.

    Ops of the `unwanted` types are dropped if nothing reads them. XLA would still run random ones,
    which makes a tick of exploring policies over a tenth slower.
    """
    definition = copy.deepcopy(function.function_def)
    definition.signature.name += "_direct"
    inputs = [name for node in definition.node_def for name in node.input]
    used = {name.lstrip("^").split(":")[0] for name in [*inputs, *definition.control_ret.values()]}
    kept = [node for node in definition.node_def if node.op not in unwanted or node.name in used]
    del definition.node_def[:]
    definition.node_def.extend(kept)
    name, captured = definition.signature.name, function.captured_inputs
    context.context().add_function_def(definition)

    def call(argument: tf.Tensor, keep_alive: Any = function) -> tf.Tensor:
        (output,) = execute.execute(name, 1, [argument, *captured], None, context.context())
        return output

    weakref.finalize(call, context.remove_function, name).atexit = False
    return call


@contextlib.contextmanager
def op_callback(callback: Callable[..., Any]) -> Iterator[None]:
    """Lets `callback` replace the outputs of each op that is made. No public hook does."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def traceable_body(function: Any) -> Any:
    """A `tf.function`'s body as it would trace it. Its `autograph` setting is not public."""
    if not getattr(function, "_autograph", False):
        return function.python_function
    enabled = ControlStatusCtx(Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function.python_function, enabled)


class DatasetWrapper(UnaryUnchangedStructureDataset):  # type: ignore[misc]
    """The same dataset, as an object whose methods a subclass can change."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, dataset._variant_tensor)


def as_tensors(arrays: list[Array]) -> list[tf.Tensor]:
    """They share aligned arrays' memory. The public call copies, and is ten times as slow."""
    context.ensure_initialized()
    return [EagerTensor(array, None) for array in arrays]


class QuickIterator(OwnedIterator):  # type: ignore[misc]
    """tf.data's spends three quarters of a small batch's time on putting its nest together."""

    @functools.cached_property
    def _packing(self) -> tuple[list[int], Any] | None:
        """Each leaf's place among the tensors, and the nest's structure, if both are plain."""
        specs = nest.flatten(self.element_spec)
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return None
        numbered = nest.pack_sequence_as(self.element_spec, range(len(specs)))
        places, tree = optree.tree_flatten(numbered)
        return (places, tree) if all(type(place) is int for place in places) else None

    def _next_internal(self) -> Any:
        return self._next_element()

    def _next_element(self) -> Any:
        if not tf.executing_eagerly() or context.is_async() or self._packing is None:
            return super()._next_internal()
        places, tree = self._packing
        types, shapes = self._flat_output_types, self._flat_output_shapes
        tensors = iterator_get_next(self._iterator_resource, types, shapes)
        return tree.unflatten([tensors[place] for place in places])


class QuickNumpyIterator(NumpyIterator):  # type: ignore[misc]
    """The same saving, for nests of plain tensors."""

    def __next__(self) -> Any:
        return optree.tree_map(_read_only, next(self._iterator))


def _read_only(tensor: Any) -> Any:
    array = tensor._numpy()
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array


_DATASET_STATE = "_variant_tensor_attr", "_input_dataset", "_graph_attr", "_options_attr"
_ITERATOR_STATE = (
    "_iterator_resource",
    "_dataset",
    "_element_spec",
    "_flat_output_types",
    "_flat_output_shapes",
    "_get_next_call_count",
)


class Deferred:
    """A dataset or iterator that takes on the state of `_make()` when TensorFlow first reads it."""

    _turn: threading.RLock
    _is_made = False

    def _make(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name not in _DATASET_STATE + _ITERATOR_STATE:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with self._turn, tf.init_scope():
            if not self._is_made:
                vars(self).update(vars(self._make()), _is_made=True)
        return object.__getattribute__(self, name)


class ReadVariable(Protocol):
    def __call__(self, *attributes: str) -> Any:
        """The value of the variable that these lead to from a saved object, or None."""


def _reader(position: Any) -> ReadVariable:
    nodes = position.checkpoint.object_graph_proto.nodes
    values = tf.train.load_checkpoint(position.checkpoint.save_path_string)

    def read(*attributes: str) -> Any:
        node = nodes[position.proto_id]
        for name in attributes:
            children = {child.local_name: child.node_id for child in node.children}
            if name not in children:
                return None
            node = nodes[children[name]]
        return values.get_tensor(node.attributes[0].checkpoint_key) if node.attributes else None

    return read


class Checkpointed(Trackable, abc.ABC):  # type: ignore[misc]
    """An object that the functions given to `register_saver` write to checkpoints.

    TensorFlow passes over an object for which a checkpoint has no values. To restore an object it
    reads `_update_uid`, asks for its saveables only if there are values, and sets `_update_uid`.
    """

    _is_in_checkpoint = False

    @abc.abstractmethod
    def _restore_other_object(self, read: ReadVariable) -> None:
        """For a checkpoint that has something else under this object's name. It may raise."""

    @property
    def _update_uid(self) -> int:
        self._is_in_checkpoint = False
        return int(self._self_update_uid)

    @_update_uid.setter
    def _update_uid(self, restore: int) -> None:
        if not self._is_in_checkpoint:
            # Only the caller knows which checkpoint this is, and which of its objects.
            self._restore_other_object(_reader(sys._getframe(1).f_locals["self"]))
        self._self_update_uid = restore

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        """Never used, as we have a saver. But with none, `assert_consumed` would overlook us."""
        self._is_in_checkpoint = True
        return {"rows": None}


def register_saver(
    name: str,
    owner: type,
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
