"""Sorts what a model returns by meaning, from `outputs=` or from the outputs' names."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from trajectory_tools.collectors.policies import origins
from trajectory_tools.collectors.policies.origins import Origin
from trajectory_tools.schema import nests
from trajectory_tools.schema.specs import Layout

Meanings: TypeAlias = str | Sequence[str | None] | Mapping[str, str]
"""What each output is: in order, with None for one to ignore, or by its key in a dict."""

ASIDE = ("value", "log_prob", "state")  # They do not decide the action.
GAUSSIAN = ("mean", "std", "log_std")
_SYNONYMS = {
    "logits": ["logit", "action_logits", "policy_logits", "log_probabilities"],
    "probabilities": ["probs", "action_probs", "action_probabilities"],
    "mean": ["means", "mu", "loc", "action_mean"],
    "std": ["stddev", "sigma", "scale", "action_std"],
    "log_std": ["logstd", "log_stddev", "log_sigma", "log_scale", "action_log_std"],
    "value": ["values", "state_value", "v", "vf", "critic"],
    "log_prob": ["logp", "log_probability"],
    "state": ["next_state", "new_state", "hidden", "memory", "carry"],
    "q_values": ["q", "q_value", "action_values"],
}
_BY_NAME = {name: meaning for meaning, names in _SYNONYMS.items() for name in [meaning, *names]}
_FOR_ACTING = ("action", "actions", "policy", "pi", "actor", "distribution")
"""Names that say what an output is for, and not what it is."""


class Sorted(NamedTuple):
    named: dict[str, Any]  # By meaning. Outputs that share one are in a list.
    unnamed: list[Any]
    is_declared: bool  # Whether the meanings are the user's word.
    origin: Callable[[Any], Origin]
    strange: Collection[int] = ()  # The ids of unnamed outputs whose names may mean anything.


def check_meanings(outputs: Meanings | None, allowed: Collection[str]) -> None:
    if outputs is None:
        return
    listed = outputs.values() if isinstance(outputs, Mapping) else _in_order(outputs)
    for meaning in listed:
        if meaning is not None and meaning not in allowed:
            raise ValueError(f"outputs= takes the meanings {list(allowed)}, found {meaning!r}")


def _in_order(outputs: str | Sequence[str | None]) -> list[str | None]:
    return [outputs] if isinstance(outputs, str) else list(outputs)


def width(output: Any) -> int | None:
    """How many numbers an array holds for each stream. None for anything else."""
    if not hasattr(output, "shape") or None in tuple(output.shape)[1:]:
        return None
    return math.prod(tuple(output.shape)[1:])


def describe(result: Any) -> str:
    shapes = nests.map_leaves(lambda leaf: str(list(getattr(leaf, "shape", ()))), result)
    return str(shapes).replace("'[", "[").replace("]'", "]")


def by_meaning(
    result: Any, declared: Meanings | None, model: Any, action: Layout, state: Layout
) -> Sorted:
    origin, entries = origins.finder(result, model), nests.children(result)
    outputs = [result] if entries is None else list(entries.values())
    is_keyed = isinstance(result, Mapping) or hasattr(result, "_fields")
    names = list(entries or ()) if is_keyed else _layer_names(model, len(outputs))
    if isinstance(declared, Mapping):
        return Sorted(_by_declared_keys(dict(zip(names, outputs)), declared), [], True, origin)
    if declared is not None:
        return Sorted(_as_declared(result, declared, bool(state.specs)), [], True, origin)
    if entries is not None and not state.specs and _is_shaped_like(result, action):
        return Sorted({}, [result], False, origin)
    stems = [_stem(name) for name in names]
    meanings = [_BY_NAME.get(stem) for stem in stems]
    if not is_keyed and len(outputs) == 1 and meanings[0] not in ("logits", "probabilities"):
        return Sorted({}, outputs, False, origin)
    if not is_keyed and state.specs and "state" not in meanings:
        count = _state_outputs(outputs, state)
        meanings[-count:] = ["state"] * count
    unnamed = [
        (output, stem) for output, stem, meaning in zip(outputs, stems, meanings) if not meaning
    ]
    strange = {id(output): stem for output, stem in unnamed if stem not in ("", *_FOR_ACTING)}
    if is_keyed and strange:
        name = names[stems.index(next(iter(strange.values())))]
        raise ValueError(
            f"the model's output {name!r} has no meaning that is known. Say what those that "
            f'matter are, as in outputs={{{name!r}: "logits"}}.'
        )
    are_heads = len(unnamed) > 1 and len({stem for _, stem in unnamed}) == 1
    rest = [output for output, _ in unnamed]
    return Sorted(_grouped(meanings, outputs), rest, False, origin, () if are_heads else strange)


def _layer_names(model: Any, count: int) -> list[str]:
    """Of a Keras model's output layers. Empty where Keras made the name up."""
    layers = [origins.operation_of(symbol) for symbol in origins.symbolic_outputs(model)]
    if len(layers) != count:
        return [""] * count
    names = []
    for layer in layers:
        letters = re.sub("[^a-z]", "", layer.name.lower())
        kind = re.sub("[^a-z]", "", type(layer).__name__.lower())
        names.append("" if letters == kind or layer.name.startswith("tf.") else layer.name)
    return names


def _stem(name: object) -> str:
    return re.sub(r"(_(head|out|output|layer))?_?\d*$", "", str(name).lower())


def _is_shaped_like(result: Any, action: Layout) -> bool:
    """A continuous part may be a dict of its mean and deviation."""
    if action.paths == [()]:
        return False
    paths = [
        path[:-1] if path[-1] in GAUSSIAN and path not in action.paths else path
        for path, _ in nests.walk(result)
    ]
    return list(dict.fromkeys(paths)) == action.paths


def _grouped(meanings: Sequence[str | None], outputs: Sequence[Any]) -> dict[str, Any]:
    groups: dict[str, list[Any]] = {}
    for meaning, output in zip(meanings, outputs):
        if meaning is not None:
            groups.setdefault(meaning, []).append(output)
    return {meaning: group[0] if len(group) == 1 else group for meaning, group in groups.items()}


def _by_declared_keys(entries: dict[Any, Any], declared: Mapping[str, str]) -> dict[str, Any]:
    if not declared.keys() <= entries.keys():
        raise ValueError(
            f"outputs= names {list(declared)}, but the model's outputs are named {list(entries)}. "
            "Use those names, or list the meanings in order."
        )
    return _grouped([*declared.values()], [entries[key] for key in declared])


def _as_declared(
    result: Any, declared: str | Sequence[str | None], is_recurrent: bool
) -> dict[str, Any]:
    meanings = _in_order(declared)
    if is_recurrent and "state" not in meanings:
        meanings.append("state")
    if isinstance(result, Mapping) and set(meanings) <= result.keys():
        return {str(meaning): result[meaning] for meaning in meanings}
    if len(meanings) == 1:
        is_wrapped = isinstance(result, list) and len(result) == 1
        return _grouped(meanings, result if is_wrapped else [result])
    outputs = list(result) if isinstance(result, list | tuple) else []
    if meanings[-1] == "state":  # An LSTM gives its state as two outputs.
        meanings += ["state"] * (len(outputs) - len(meanings))
    if len(outputs) != len(meanings):
        raise ValueError(
            f"outputs= lists {meanings}, but the model returned {describe(result)}. Give one "
            "meaning for each output, or for a dict a meaning by key."
        )
    return _grouped(meanings, outputs)


def _state_outputs(outputs: list[Any], state: Layout) -> int:
    """How many of the last outputs are the state. It is a doubt if another could be too."""
    expected = [spec.shape for spec in state.specs]

    def shapes(some: Any) -> list[tuple[int, ...]]:
        return [tuple(getattr(leaf, "shape", ()))[1:] for _, leaf in nests.walk(some)]

    for count in range(1, len(outputs)):
        others = [shapes(output) for output in outputs[:-count]]
        if shapes(outputs[-count:]) == expected and expected not in others:
            return count
    raise ValueError(
        f"cannot tell which of the outputs {describe(outputs)} is the next state, shaped "
        f"{[['B', *shape] for shape in expected]}. Return it, and say where, as in "
        'outputs=("logits", "value", "state").'
    )
