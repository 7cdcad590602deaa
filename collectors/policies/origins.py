"""What a model's output is, by the operation that made it and never by its values."""

import enum
from typing import Any

import tensorflow as tf


class Origin(enum.Enum):
    UNKNOWN = enum.auto()
    LINEAR = enum.auto()  # A layer with no activation, or a logarithm.
    SOFTMAX = enum.auto()
    SIGMOID = enum.auto()
    POSITIVE = enum.auto()  # A softplus or an exponential.
    CONSTANT = enum.auto()


_BY_OPERATION = {
    **dict.fromkeys(["MatMul", "BatchMatMulV2", "Einsum", "Conv2D"], Origin.LINEAR),
    **dict.fromkeys(["Log", "LogSoftmax"], Origin.LINEAR),
    **dict.fromkeys(["Softplus", "Exp"], Origin.POSITIVE),
    "Softmax": Origin.SOFTMAX,
    "Sigmoid": Origin.SIGMOID,
    "Const": Origin.CONSTANT,
}
_BY_ACTIVATION = {
    "linear": Origin.LINEAR,
    "log_softmax": Origin.LINEAR,
    "softmax": Origin.SOFTMAX,
    "sigmoid": Origin.SIGMOID,
}
_REARRANGING = {"Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}
_REARRANGING |= {"StridedSlice", "Slice", "SplitV", "Unpack", "Tile", "BroadcastTo", "EnsureShape"}
_ARITHMETIC = {"BiasAdd", "Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
_MOST_DEPTH = 12


def origin_of(output: Any, model: Any) -> Origin:
    """Only a tensor that is being traced knows what made it."""
    return _of_tensor(output, 0) if tf.is_symbolic_tensor(output) else _of_last_layer(model)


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
    if kind in _ARITHMETIC or kind in ("Select", "SelectV2"):
        operands = {_of_tensor(operand, depth + 1) for operand in inputs[-2:]} - {Origin.CONSTANT}
        if operands - {Origin.UNKNOWN} == {Origin.LINEAR}:  # With a bias, a mask or a temperature.
            return Origin.LINEAR
        if operands == {Origin.POSITIVE} and kind != "Sub":
            return Origin.POSITIVE
    return _BY_OPERATION.get(kind, Origin.UNKNOWN)


def _of_last_layer(model: Any) -> Origin:
    """For a Keras model of one output that is not traced, as on another backend."""
    if len(getattr(model, "outputs", None) or ()) != 1:
        return Origin.UNKNOWN
    for layer in reversed(model.layers):
        kind = type(layer).__name__
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        if kind == "Softmax":
            return Origin.SOFTMAX
        if kind == "Dense" or (kind == "Activation" and activation != "linear"):
            return _BY_ACTIVATION.get(activation, Origin.UNKNOWN)
        if kind not in ("Activation", "Reshape", "Flatten", "Identity"):
            break
    return Origin.UNKNOWN


def _common(origins: list[Origin]) -> Origin:
    return origins[0] if len(set(origins)) == 1 else Origin.UNKNOWN
