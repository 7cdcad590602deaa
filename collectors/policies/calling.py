"""How each kind of model is called."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.policies import contents
from trajectory_tools.collectors.policies.rewriting import inlined
from trajectory_tools.schema import nests

Model: TypeAlias = Callable[..., object]
"""A Keras model, a TF-Agents network, or a function of a batch of observations."""


def is_tensorflow(model: Any) -> bool:
    """A Keras model on TensorFlow, a `tf.Module` or a `tf.function`."""
    if "KerasSaveable" in class_names(model):
        return bool(sys.modules["keras"].backend.backend() == "tensorflow")
    return hasattr(model, "trainable_variables") or hasattr(model, "get_concrete_function")


def refuse_hidden_state(model: Any) -> None:
    if getattr(model, "state_spec", ()):
        raise ValueError("a recurrent network needs its state carried: pass the agent's policy")
    for part in contents.parts(model):
        if "RNN" in class_names(part.value) and getattr(part.value, "stateful", False):
            raise ValueError(
                f"the layer {part.value.name!r} is stateful, so it cannot be reset for one "
                "episode. Make its state an input and an output, and pass initial_state=."
            )


def call(model: Any, observation: Any, state: Any, is_traced: bool) -> Any:
    """`state` is None unless the model is recurrent."""
    if hasattr(model, "state_spec"):  # A TF-Agents network.
        return model(observation, step_type=None, network_state=())[0]
    if is_traced:
        model = inlined(model)
    if state is None:
        return model(observation)
    if "Functional" in class_names(model):
        return model(_as_inputs(model.input, observation, state))
    if contents.is_module(model) and hasattr(model, "call") and not _takes_state(model.call):
        return model([observation, state])
    return model(observation, state)


def _takes_state(call: Callable[..., object]) -> bool:
    parameters = list(inspect.signature(call).parameters)
    return len(parameters) > 1 and parameters[1] not in ("training", "mask", "kwargs")


def _as_inputs(inputs: Any, observation: Any, state: Any) -> Any:
    """A functional model takes both in one structure: the state last, or under "state"."""
    if isinstance(inputs, Mapping) and "state" in inputs:
        others = [key for key in inputs if key != "state"]
        if not isinstance(observation, Mapping) or not set(others) <= set(observation):
            observation = dict.fromkeys(others[:1], observation)
        return {key: state if key == "state" else observation.get(key) for key in inputs}
    leaves = [leaf for _, leaf in nests.walk((observation, state))]
    if not isinstance(inputs, list | tuple) or len(tf.nest.flatten(inputs)) != len(leaves):
        raise ValueError(
            "a recurrent Keras model needs the inputs [observation, state], or a dict with the "
            f'key "state". Those are {len(leaves)} arrays, and it takes {inputs}.'
        )
    return tf.nest.pack_sequence_as(inputs, leaves)


def as_arrays(result: Any) -> Any:
    """What a function returned, with NumPy arrays for lists of numbers and for tensors."""
    if isinstance(result, list) and result and not any(map(_is_an_output, result)):
        return np.asarray(result)
    if isinstance(result, list):
        return [as_arrays(output) for output in result]
    return nests.map_with_paths(_as_array, result, lists_are_leaves=True)


def _is_an_output(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0 or hasattr(value, "sample")


def _as_array(_: nests.Path, value: Any) -> Any:
    if isinstance(value, list):
        return as_arrays(value)
    if hasattr(value, "sample"):  # A distribution.
        return value
    if hasattr(value, "detach"):  # PyTorch's.
        value = value.detach().cpu()
    return np.asarray(value)


def widened(output: Any) -> Any:
    """Half precision as float32, which NumPy can compute with."""
    if output.dtype.name not in ("float16", "bfloat16"):
        return output
    return tf.cast(output, tf.float32) if tf.is_tensor(output) else output.astype(np.float32)
