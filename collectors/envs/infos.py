"""The values of an environment's `info` that are stored beside each observation."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.values import fits
from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import label
from trajectory_tools.schema.specs import Spec

_NUMBER = Spec((), np.dtype(np.float64))  # Holds flags, counts and fractions alike.


class KeptInfo:
    """What `make_env(info=...)` asks for: names, or a dict of examples."""

    def __init__(self, asked: Sequence[str] | Mapping[str, Any]) -> None:
        self._specs: dict[str, Spec | None]
        if isinstance(asked, Mapping):
            self._specs = dict(_example_specs(asked))
        else:
            self._specs = dict.fromkeys([asked] if isinstance(asked, str) else asked)
        if not all(isinstance(name, str) for name in self._specs):
            raise TypeError(f"info must be names, or a dict of examples, found {asked!r}")
        # The keys of an info under which a name may be found.
        self.keys = {key for name in self._specs for key in (name, name.split("/")[0])}

    def extras(self, first_infos: Sequence[Any]) -> dict[str, Any]:
        """The specs for an agent, given the infos of a reset, with its own first."""
        specs = {name: spec or _seen_spec(name, first_infos) for name, spec in self._specs.items()}
        return {"info": specs, "has_info": dict.fromkeys(specs, Spec((), np.dtype(bool)))}


def kept_values(agent: Hashable, specs: dict[str, Spec], info: Any) -> dict[str, Any]:
    """The values for those `extras`. Where the info lacks one, it is zeros."""
    values, present = {}, {}
    for name, spec in specs.items():
        value = _value_at(info, name)
        present[name] = value is not None
        values[name] = spec.zeros(()) if value is None else _checked(agent, name, spec, value)
    return {"info": values, "has_info": present}


def _example_specs(examples: Mapping[str, Any]) -> Iterable[tuple[str, Spec]]:
    for key, example in examples.items():
        if isinstance(example, Mapping):
            yield from ((f"{key}/{name}", spec) for name, spec in _example_specs(example))
            continue
        array = np.asarray(example, np.float32 if type(example) is float else None)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"info {key!r}: expected numbers as its example, found {example!r}")
        yield key, Spec(array.shape, array.dtype)


def _seen_spec(name: str, infos: Sequence[Any]) -> Spec:
    """A value at reset tells the shape. Whole numbers there may well be fractions later."""
    for info in infos:
        value = _value_at(info, name)
        if isinstance(value, np.ndarray) and value.ndim:
            if value.dtype.kind in "bf" or value.dtype == np.uint8:
                return Spec(value.shape, value.dtype)
        if value is not None:
            return Spec(_as_array(value).shape, _NUMBER.dtype)
    return _NUMBER


def _value_at(info: Any, name: str) -> Any:
    """None if it is absent. A name is a key, or else keys joined by slashes."""
    if hasattr(info, "_asdict"):
        info = info._asdict()
    if not isinstance(info, Mapping):
        return None
    if name in info:
        return info[name]
    key, slash, rest = name.partition("/")
    return _value_at(info.get(key), rest) if slash else None


def _as_array(value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:  # It is ragged.
        return np.asarray(None)


def _checked(agent: Hashable, name: str, spec: Spec, value: Any) -> Any:
    array = _as_array(value)
    if array.size == spec.size == 1:
        array = array.reshape(spec.shape)
    if array.shape == spec.shape and fits(array, spec.dtype):
        return array
    if isinstance(value, Mapping):
        names = [nests.path_name((name, key)) for key in value]
        fix = f"Name its entries, as in info={names}."
    elif array.dtype.kind in "biuf":
        fix = f"Give an example, as in info={{{name!r}: np.zeros({array.shape}, '{array.dtype}')}}."
    else:
        fix = "Only numbers and arrays can be kept; encode it in a wrapper."
    raise ValueError(f"{label(agent)}info {name!r}: expected {spec}, found {value!r}. {fix}")
