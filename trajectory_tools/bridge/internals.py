"""The one file that uses TensorFlow's private names.

Each gives what no public call does, or is measurably faster. `setup.cfg` stops at the releases on
which `tests/bridge/test_internals.py` has passed.
"""

import abc
import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue as StructuredValue
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.data.ops.dataset_ops import UnaryUnchangedStructureDataset
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.constant_op import convert_to_eager_tensor
from tensorflow.python.framework.tensor import BoundedTensorSpec as BoundedTensorSpec
from tensorflow.python.saved_model import nested_structure_coder, registration
from tensorflow.python.trackable.base import Trackable


def encode_specs(specs: Any) -> bytes:
    """A nest of tensor specs as a `StructuredValue`, which is what TF-Agents' sidecars hold."""
    return bytes(nested_structure_coder.encode_structure(specs).SerializeToString())


def direct_call(function: Any, unwanted: Collection[str] = ()) -> Callable[[Any], tf.Tensor]:
    """Runs a concrete function of one input. The public call makes a tick 30% slower.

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

    def call(argument: Any, keep_alive: Any = function) -> tf.Tensor:
        eager = context.context()
        tensor = convert_to_eager_tensor(argument, eager)  # Quicker than `tf.constant`.
        (output,) = execute.execute(name, 1, [tensor, *captured], None, eager)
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
