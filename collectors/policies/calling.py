"""How each kind of model is called."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.policies import contents
from trajectory_tools.collectors.policies.outputs import describe
from trajectory_tools.collectors.policies.rewriting import inlined
from trajectory_tools.schema import nests

Model: TypeAlias = Callable[..., object]
"""A Keras model, a TF-Agents network, or a function of a batch of observations."""


def is_tensorflow(model: Any) -> bool:
    """A Keras model on TensorFlow, a `tf.Module` or a `tf.function`."""
    if "KerasSaveable" in class_names(model):
        return bool(sys.modules["keras"].backend.backend() == "tensorflow")
    return (
        contents.is_module(model)
        or hasattr(model, "trainable_variables")
        or hasattr(model, "get_concrete_function")
    )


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
    if not (contents.is_module(model) and hasattr(model, "call")):
        return model(observation, state)
    _, *parameters = inspect.signature(model.call).parameters
    if "state" in parameters:
        return model(observation, state=state)
    if parameters and parameters[0] not in ("training", "mask", "kwargs"):
        return model(observation, state)
    return model([observation, state])


def what_was_given(observation: Any, state: Any) -> str:
    """For the error of a model that does not take it."""
    given = f"The policy was given one step of each observation, {describe(observation)}"
    if state is None:
        return f"{given}. A recurrent model also needs initial_state=."
    return f"{given}, and the state {describe(state)}. initial_state has no batch axis."


def _as_inputs(inputs: Any, observation: Any, state: Any) -> Any:
    """A functional model takes both in one structure: the state last, or under "state"."""
    if isinstance(inputs, Mapping) and "state" in inputs:
        others = {key: symbol for key, symbol in inputs.items() if key != "state"}
        return {**_observed(others, observation), "state": state}
    symbols = tf.nest.flatten(inputs) if isinstance(inputs, list | tuple) else []
    states = [leaf for _, leaf in nests.walk(state)]
    seen, carried = symbols[: -len(states)], [symbol.name for symbol in symbols[-len(states) :]]
    keys = observation if isinstance(observation, Mapping) else ()
    if not seen or any(name.startswith("obs") or name in keys for name in carried):
        raise ValueError(
            "a recurrent Keras model needs the inputs [observation, state], in that order, or a "
            f'dict with the key "state". The state has {len(states)} arrays, and it takes {inputs}.'
        )
    if isinstance(inputs[0], Mapping):
        leaves = tf.nest.flatten(_observed(inputs[0], observation))
    elif isinstance(observation, Mapping):
        by_name = _observed({symbol.name: symbol for symbol in seen}, observation)
        leaves = tf.nest.flatten(list(by_name.values()))
    else:
        leaves = tf.nest.flatten(observation)
    return tf.nest.pack_sequence_as(inputs, leaves + states)


def _observed(inputs: Mapping[str, Any], observation: Any) -> dict[str, Any]:
    """The part of the observation for each input, by name."""
    if isinstance(observation, Mapping) and inputs.keys() <= observation.keys():
        return {name: observation[name] for name in inputs}
    (name, symbol), *others = inputs.items()
    if others or len(tf.nest.flatten(symbol)) != len(tf.nest.flatten(observation)):
        found = list(observation) if isinstance(observation, Mapping) else "one array"
        raise ValueError(
            f"the model's inputs are {list(inputs)}, and the observation has {found}. Name each "
            "input after the field that it takes."
        )
    return {name: observation}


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
        if not isinstance(getattr(value, "dtype", None), tf.DType):
            raise ValueError("only TensorFlow's distributions are known. Return its parameters.")
        return value
    if hasattr(value, "detach"):  # PyTorch's.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def widened(output: Any) -> Any:
    """Half precision as float32, which NumPy can compute with."""
    if output.dtype.name not in ("float16", "bfloat16"):
        return output
    return tf.cast(output, tf.float32) if tf.is_tensor(output) else output.astype(np.float32)
