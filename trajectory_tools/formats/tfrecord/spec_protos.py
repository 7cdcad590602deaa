"""Reads the protobuf in which TensorFlow saves a nest of specs, without importing TensorFlow."""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from trajectory_tools._lazy import tf
from trajectory_tools.schema.specs import TEXT, Array

# What we read of `StructuredValue`: each field's name, number, and type, which a star repeats.
_MESSAGES = {
    "Value": {
        "none_value": (1, "Values"),
        "tensor_spec_value": (33, "Spec"),
        "bounded_tensor_spec_value": (35, "Spec"),
        "list_value": (51, "Values"),
        "tuple_value": (52, "Values"),
        "dict_value": (53, "Dict"),
        "named_tuple_value": (54, "NamedTuple"),
    },
    "Values": {"values": (1, "*Value")},
    "Dict": {"fields": (1, "*Pair")},
    "NamedTuple": {"name": (1, "string"), "values": (2, "*Pair")},
    "Pair": {"key": (1, "string"), "value": (2, "Value")},
    "Spec": {
        "name": (1, "string"),
        "shape": (2, "Shape"),
        "dtype": (3, "int32"),
        "minimum": (4, "Tensor"),
        "maximum": (5, "Tensor"),
    },
    "Shape": {"dim": (2, "*Dimension"), "unknown_rank": (3, "bool")},
    "Dimension": {"size": (1, "int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "*float"),
        "double_val": (6, "*double"),
        "int_val": (7, "*int32"),
        "int64_val": (10, "*int64"),
    },
}
_DTYPES = {1: "f4", 2: "f8", 3: "i4", 4: "u1", 5: "i2", 6: "i1", 7: TEXT, 9: "i8", 10: "?"}
_DTYPES |= {17: "u2", 19: "f2", 22: "u4", 23: "u8"}
_LISTS = {1: "float_val", 2: "double_val", 9: "int64_val"}
_LISTS |= dict.fromkeys((3, 4, 5, 6, 17), "int_val")


@functools.cache
def _value_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="specs.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            field = message.field.add(name=key, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.removeprefix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if name == "Value":
                field.oneof_index = 0
    file.message_type[0].oneof_decl.add(name="kind")
    return message_factory.GetMessages([file])["Value"]


def parse(payload: bytes) -> Any:
    """A `StructuredValue`, in which a dict is a list of pairs."""
    return _value_class().FromString(payload)


def dtype_of(number: int) -> np.dtype[Any]:
    if number in _DTYPES:
        return np.dtype(_DTYPES[number])
    dtype = tf.as_dtype(number)
    if not dtype.is_numeric or dtype.is_quantized:
        raise ValueError(f"a field has the dtype {dtype.name}")
    found: np.dtype[Any] = np.dtype(dtype.as_numpy_dtype)
    return found


def array_of(tensor: Any, shape: tuple[int, ...]) -> Array:
    """As `tf.make_ndarray`, which is left the rare forms."""
    if tensor.dtype in _LISTS:
        dtype, listed = dtype_of(tensor.dtype), getattr(tensor, _LISTS[tensor.dtype])
        if tensor.tensor_content:
            return np.frombuffer(tensor.tensor_content, dtype).reshape(shape).copy()
        if len(listed) == np.prod(shape):
            return np.array(listed).astype(dtype).reshape(shape)
    array: Array = tf.make_ndarray(tf.make_tensor_proto(0).FromString(tensor.SerializeToString()))
    return array
