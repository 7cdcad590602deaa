"""What `publish` sends, under the same names in every process."""

import functools
import inspect
import numbers
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors import tf_agents_internals
from trajectory_tools.collectors.policies import contents, stock
from trajectory_tools.collectors.policies.bound import Policy
from trajectory_tools.collectors.policies.parameter_noise import ParameterNoise
from trajectory_tools.collectors.policies.watch import Watch, is_large
from trajectory_tools.schema.specs import Array

_DEPTH = 12
_STRENGTHS = ("epsilon", "temperature", "scale", "damping", "distance")


class _Value(NamedTuple):
    holder: Any  # A variable or an array; for a number, the policy that has it.
    read: Callable[[], Any]
    write: Callable[[Array], object]


class Published:
    """The weights and strengths of policies, and the `variables` that their functions use."""

    def __init__(self, policies: Any, variables: Sequence[object]) -> None:
        if not isinstance(variables, list | tuple):
            raise TypeError(f"variables takes a list, found {variables!r}")
        self._roots = {"policies": policies, "variables": variables}
        self._watch = Watch([])
        self._paths: set[str] | None = None

    def _values(self, seen: dict[int, Any] | None = None) -> dict[str, _Value]:
        seen = {} if seen is None else seen
        return {
            path: value
            for name, root in self._roots.items()
            for path, value in _find(root, name, seen, _DEPTH)
        }

    def watch_the_rest(self) -> None:
        """Call it when the actors' copy is made. They will never see another change."""
        for listed in self._roots["variables"]:
            if not any(_find(listed, "variables", {}, _DEPTH)):
                raise ValueError(f"expected a model, a variable or an array, found {listed!r}")
        seen: dict[int, Any] = {}
        values = self._values(seen)
        self._paths, holders = set(values), {id(value.holder) for value in values.values()}
        rest = []
        for part in contents.parts(self._roots["policies"], "policies"):
            is_unsent = any(id(variable) not in holders for variable in _variables_of(part.value))
            is_opaque = is_large(part.value) or _is_torch(part.value)
            if is_unsent or (
                is_opaque and id(part.value) not in seen and not _is_torch(part.owner)
            ):
                raise ValueError(
                    f"{part.path} would never be updated in the actors. List the models, variables "
                    "and arrays that the policies' functions use in RayDriver's variables=[...]."
                )
            if not (id(part.value) in holders or _is_a_strength(part) or _is_adapted(part.owner)):
                rest.append(part)
        self._watch = Watch(rest)

    def read(self) -> dict[str, Array]:
        """A copy of the current values."""
        values, changed = self._values(), [part.path for part in self._watch.changes()]
        if self._paths is not None:
            changed += sorted(self._paths ^ values.keys())
        if changed:
            raise ValueError(
                f"{changed[0]} has changed, and the actors have only its first value. Hold it in "
                "a variable or an array of a fixed shape, and list that in variables=[...]."
            )
        return {path: np.array(value.read()) for path, value in values.items()}

    def assign(self, values: Mapping[str, Array]) -> None:
        """Writes in place, so that traced functions see the new values."""
        found = {
            path: value
            for path, value in self._values().items()
            if path in values or not isinstance(value.holder, np.ndarray)  # The actor's own state.
        }
        for path in found | dict(values):
            ours = _shape(found[path]) if path in found else "nothing"
            theirs = values[path].shape if path in values else "nothing"
            if ours != theirs:
                raise ValueError(
                    f"at {path} the learner has {theirs} and the actor has {ours}. Both need "
                    "policies of the same structure, whose weights exist and keep their shapes."
                )
        parts = contents.parts(self._roots)
        layers = [
            (part.value, part.value.get_weights()) for part in parts if _is_adapted(part.value)
        ]
        for path, value in found.items():
            value.write(values[path])
        for layer, before in layers:
            if not all(map(np.array_equal, before, layer.get_weights())):
                layer.finalize_state()


def _shape(value: _Value) -> tuple[int, ...]:
    return tuple(getattr(value.holder, "shape", ()))


def _is_adapted(layer: object) -> bool:
    """Keras' `Normalization` computes with a copy of its weights, which `finalize_state` makes."""
    return hasattr(layer, "adapt_mean")


def _is_a_strength(part: contents.Part) -> bool:
    if isinstance(part.owner, Policy):
        return isinstance(part.value, numbers.Real)
    return part.path.endswith(f"/{tf_agents_internals.strength_attribute(part.owner)}")


def _is_torch(node: object) -> bool:
    return hasattr(type(node), "state_dict") and not contents.is_module(node)


def _variables_of(node: Any) -> list[Any]:
    if contents.is_variable(node):
        return [node]
    if not contents.is_module(node):
        return []
    if hasattr(node, "built"):  # A Keras model or a TF-Agents network.
        return list(node.weights) if node.built else []
    return list(node.variables() if callable(node.variables) else node.variables)


def _find(node: Any, path: str, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, _Value]]:
    if id(node) in seen or not depth or isinstance(node, type | types.ModuleType):
        return
    seen[id(node)] = node  # Kept alive, so that its id is not used again.
    if isinstance(node, np.ndarray):
        if node.dtype.kind in "biuf" and node.flags.writeable:
            yield path, _Value(node, node.view, functools.partial(np.copyto, node))
    elif contents.is_variable(node):
        yield path, _Value(node, node.numpy, node.assign)
    else:
        yield from _strengths(node, path)
        for name, child in _children(node, path).items():
            yield from _find(child, f"{path}/{name}", seen, depth - 1)


def _strengths(node: Any, path: str) -> Iterator[tuple[str, _Value]]:
    if stock.is_stock(node):
        for i, setting in enumerate(stock.strengths(node)):
            yield f"{path}/strength {i}", _Value(node, setting.read, setting.write)
    elif isinstance(node, Policy):
        for name in _STRENGTHS:
            is_adaptive = isinstance(node, ParameterNoise) and name == "scale"  # Each actor's own.
            if isinstance(getattr(node, name, None), numbers.Real) and not is_adaptive:
                read, write = (
                    functools.partial(getattr, node, name),
                    functools.partial(_set, node, name),
                )
                yield f"{path}/{name}", _Value(node, read, write)


def _set(policy: Policy, name: str, value: Array) -> None:
    setattr(policy, name, float(value))


def _children(node: Any, path: str) -> Mapping[Any, Any]:
    if type(node).__module__.startswith("trajectory_tools.") and not isinstance(node, Policy):
        return {}  # Buffers and environments hold arrays, but no weights.
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if hasattr(node, "apply_gradients") or hasattr(node, "param_groups"):
        return {}  # An optimizer.
    if _is_torch(node):  # These arrays share the memory of its tensors.
        return {name: tensor.numpy() for name, tensor in node.state_dict().items()}
    if contents.is_module(node) and not getattr(node, "built", True):
        raise ValueError(
            f"the model at {path} has no weights yet. Give it an Input, or call it once."
        )
    if contents.is_module(node):
        return dict(enumerate(_variables_of(node)))
    if hasattr(node, "variables"):  # A SavedModel.
        return dict(enumerate(node.variables() if callable(node.variables) else node.variables))
    if hasattr(node, "python_function"):
        return {"function": node.python_function}
    if isinstance(node, functools.partial):
        return {"function": node.func, "args": node.args, "keywords": node.keywords}
    if inspect.ismethod(node):
        return {"self": node.__self__}
    return getattr(node, "__dict__", {})
