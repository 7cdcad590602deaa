"""TF-Agents' classes when it is installed, and otherwise namedtuples with the same fields."""

import collections
import contextlib
import functools
import io
import warnings
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor import BoundedTensorSpec

from trajectory_tools import _legacy_keras
from trajectory_tools.specs import Spec, map_leaves

_FIELDS = {
    "TimeStep": "step_type reward discount observation",
    "PolicyStep": "action state info",
    "Trajectory": "step_type observation action policy_info next_step_type reward discount",
    "Transition": "time_step action_step next_time_step",
}

tf_agents: Any = None
if _legacy_keras.wanted():
    try:
        # Importing it prints gym's notice of retirement.
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            import tf_agents as _installed
    except ImportError as error:
        raise ImportError(
            f"TF-Agents is installed but cannot be imported ({error}). Install what it needs with "
            "the `agents` extra of trajectory-tools, or uninstall it."
        ) from error
    tf_agents = _installed


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The one class with this name and these fields: TF-Agents' own where it has one."""
    known = getattr(tf_agents.trajectories, name, None) if tf_agents else None
    if getattr(known, "_fields", None) == fields:
        return known
    return collections.namedtuple(name, fields)


TimeStep, PolicyStep, Trajectory, Transition = (
    named_tuple(name, tuple(fields.split())) for name, fields in _FIELDS.items()
)


def tensor_specs(specs: Any) -> Any:
    """A nest of `Spec` as the tensor specs that TF-Agents takes."""

    def convert(spec: Spec) -> Any:
        dtype = tf.string if spec.is_text else tf.as_dtype(spec.dtype)
        if spec.minimum is None:
            return tf.TensorSpec(spec.shape, dtype, spec.name)
        return BoundedTensorSpec(spec.shape, dtype, spec.minimum, spec.maximum, spec.name)

    return map_leaves(convert, specs)


def is_python_metric(observer: Any) -> bool:
    return tf_agents is not None and isinstance(observer, tf_agents.metrics.py_metric.PyMetric)


def is_metric(observer: Any) -> bool:
    """Whether this is a stock TF-Agents metric."""
    return is_python_metric(observer) or (
        tf_agents is not None and isinstance(observer, tf_agents.metrics.tf_metric.TFStepMetric)
    )
