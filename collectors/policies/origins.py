"""What a model's output is, by the operation that made it and never by its values."""

import enum
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trajectory_tools.collectors.policies.contents import is_module
from trajectory_tools.schema import nests


class Origin(enum.Enum):
    UNKNOWN = enum.auto()
    LINEAR = enum.auto()  # A layer with no activation, or a logarithm.
    SOFTMAX = enum.auto()
    SIGMOID = enum.auto()
    POSITIVE = enum.auto()  # A softplus or an exponential.
    CONSTANT = enum.auto()


_BY_OPERATION = {
    **dict.fromkeys(["Log", "LogSoftmax"], Origin.LINEAR),
    **dict.fromkeys(["Softplus", "Exp"], Origin.POSITIVE),
    "Softmax": Origin.SOFTMAX,
    "Sigmoid": Origin.SIGMOID,
    **dict.fromkeys(["Const", "ReadVariableOp"], Origin.CONSTANT),
}
_BY_ACTIVATION = {
    "linear": Origin.LINEAR,
    "log_softmax": Origin.LINEAR,
    "softmax": Origin.SOFTMAX,
    "sigmoid": Origin.SIGMOID,
    **dict.fromkeys(["softplus", "exponential"], Origin.POSITIVE),
}
_REARRANGING = {"Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}
_REARRANGING |= {"StridedSlice", "Slice", "SplitV", "Unpack", "Tile", "BroadcastTo", "EnsureShape"}
_REARRANGING |= {"Transpose"}
_PRODUCTS = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D"}
_SUMS = {"BiasAdd", "Add", "AddV2", "Sub", "Select", "SelectV2"}
_SCALINGS = {"Mul", "RealDiv", "Maximum", "Minimum"}
_PRODUCT_DEPTH = 3  # A layer counts for more, as little before it matters.
_MOST_DEPTH = 12


def finder(result: Any, model: Any) -> Callable[[Any], Origin]:
    """A traced tensor knows what made it. For other outputs, a functional Keras model does."""
    by_id: dict[int, Origin] = {}
    leaves, symbols = [leaf for _, leaf in nests.walk(result)], symbolic_outputs(model)
    if len(leaves) == len(symbols) and not any(map(tf.is_symbolic_tensor, leaves)):
        by_id = {id(leaf): _of_keras_tensor(symbol) for leaf, symbol in zip(leaves, symbols)}

    def origin(output: Any) -> Origin:
        if tf.is_symbolic_tensor(output):
            return _of_tensor(output, 0)
        if isinstance(output, list | tuple):
            return _common([*map(origin, output)])
        return by_id.get(id(output), Origin.UNKNOWN)

    return origin


def symbolic_outputs(model: Any) -> list[Any]:
    """Those of a functional or sequential Keras model."""
    outputs = getattr(model, "outputs", None) if is_module(model) else None
    return [output for output in outputs or () if hasattr(output, "_keras_history")]


def operation_of(symbol: Any) -> Any:
    """The layer or operation that made a Keras tensor. Keras has no public way to ask."""
    return symbol._keras_history[0]


def _of_tensor(tensor: Any, depth: int) -> Origin:
    if depth > _MOST_DEPTH:
        return Origin.UNKNOWN
    kind, inputs = tensor.op.type, list(tensor.op.inputs)
    if kind in _REARRANGING:
        return _of_tensor(inputs[0], depth + 1)
    if kind == "Split":
        return _of_tensor(inputs[1], depth + 1)
    if kind in ("ConcatV2", "Pack"):
        joined = inputs[:-1] if kind == "ConcatV2" else inputs
        return _common([_of_tensor(part, depth + 1) for part in joined])
    if kind in _PRODUCTS:  # A mixture of distributions is no linear layer.
        operands = {_of_tensor(operand, depth + _PRODUCT_DEPTH) for operand in inputs}
        return Origin.UNKNOWN if Origin.SOFTMAX in operands else Origin.LINEAR
    if kind in _SUMS or kind in _SCALINGS:
        operands = {_of_tensor(operand, depth + 1) for operand in inputs[-2:]} - {Origin.CONSTANT}
        if not operands:
            return Origin.CONSTANT
        if operands == {Origin.LINEAR} or (operands == {Origin.POSITIVE} and kind != "Sub"):
            return operands.pop()
        if kind in _SUMS and operands == {Origin.LINEAR, Origin.UNKNOWN}:  # As with a mask.
            return Origin.LINEAR
    return _BY_OPERATION.get(kind, Origin.UNKNOWN)


def _of_keras_tensor(symbol: Any) -> Origin:
    operation = operation_of(symbol)
    kind = type(operation).__name__
    activation = getattr(getattr(operation, "activation", None), "__name__", "")
    if kind in ("Reshape", "Flatten", "Identity") or (kind, activation) == ("Activation", "linear"):
        return _of_keras_tensor(operation.input)
    if kind in ("Dense", "Activation"):
        return _BY_ACTIVATION.get(activation, Origin.UNKNOWN)
    return _BY_OPERATION.get(kind, Origin.UNKNOWN)


def _common(origins: list[Origin]) -> Origin:
    return origins[0] if len(set(origins)) == 1 else Origin.UNKNOWN
