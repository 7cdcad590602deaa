"""Gives an actor's unnamed outputs the only meanings that they can have, or asks for them."""

from typing import Any

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies.origins import Origin
from trajectory_tools.collectors.policies.outputs import ASIDE, GAUSSIAN, Sorted, describe, width

_UNTOLD = "untold"  # It decides the action, in a way that `meaning_of` finds for each leaf.
_SCORES = ("logits", "probabilities")
COMPLETE = [
    *({meaning} for meaning in (_UNTOLD, "actions", "mean", *_SCORES)),
    {"mean", "std"},
    {"mean", "log_std"},
]
"""The sets of outputs that make an action."""


def all_named(result: Sorted, spec: AgentSpec, is_recorded: bool) -> dict[str, Any]:
    named, rest = dict(result.named), list(result.unnamed)
    if "q_values" in named or (set(named) == {"value"} and not rest and not result.is_declared):
        rest.insert(0, named.pop("q_values" if "q_values" in named else "value"))
    counts = spec.value_counts[0] if spec.action.paths == [()] else []
    if rest and not named.keys() & {"actions", "mean", *_SCORES}:
        if len(counts) > 1 and [*map(width, rest[: len(counts)])] == counts:
            rest[: len(counts)] = [rest[: len(counts)]]  # A head for each integer.
        elif len(rest) == 2 and _is_a_number(rest[0]) and width(rest[1]) == sum(counts) > 1:
            rest.reverse()
        has_deviation = named.keys() & {"std", "log_std"}
        if has_deviation or (len(rest) > 1 and _are_mean_and_std(rest[0], rest[1], result)):
            named["mean"] = rest.pop(0)
        else:
            named[_UNTOLD] = rest.pop(0)
    if rest and "mean" in named and not named.keys() & {"std", "log_std"}:
        if _are_mean_and_std(named["mean"], rest[0], result):
            named["std"] = rest.pop(0)
    if len(rest) == 1 and _is_a_number(rest[0]) and _is_a_whole_distribution(named, counts):
        if not (is_recorded and id(rest[0]) in result.strange):
            named.setdefault("value", rest.pop())
    if rest or set(named) - set(ASIDE) not in COMPLETE:
        raise ValueError(
            "cannot tell how to act on the model's outputs, "
            f"{describe([*result.unnamed, *result.named.values()])}. Say what each is, as in "
            'Actor(model, outputs=("mean", "log_std")) or ("actions", "value").'
        )
    return named


def _is_a_number(output: Any) -> bool:
    return width(output) == 1 and "float" in output.dtype.name


def _are_mean_and_std(first: Any, second: Any, result: Sorted) -> bool:
    if width(first) is None or width(second) is None or id(second) in result.strange:
        return False
    shape = tuple(first.shape)
    is_pair = tuple(second.shape) in (shape, shape[1:], (1, *shape[1:]))
    is_positive = [result.origin(output) == Origin.POSITIVE for output in (first, second)]
    return is_pair and is_positive == [False, True]


def _is_a_whole_distribution(named: dict[str, Any], counts: list[int]) -> bool:
    """If so, one more number is a value. Beside an action it could be its log-probability."""
    if _UNTOLD in named and not hasattr(named[_UNTOLD], "sample"):
        first = named[_UNTOLD]
        return isinstance(first, list) or (bool(counts) and (width(first) or 0) > 1)
    return bool(named.keys() & {_UNTOLD, "std", "log_std", *_SCORES})


def meaning_of(
    output: Any, meaning: str, counts: list[int], result: Sorted, needs_chances: bool
) -> str:
    """What an output is for one leaf of the action, whose integers have these `counts`."""
    if meaning in (*GAUSSIAN, *_SCORES) and bool(counts) != (meaning in _SCORES):
        kind = "discrete" if counts else "continuous"
        raise ValueError(
            f"the model returns {meaning!r}, but the action is {kind}. Say what it returns with "
            'outputs=, such as "actions".'
        )
    heads = output if isinstance(output, list | tuple) else [output]
    size = sum(width(head) or 0 for head in heads)
    is_binary = set(counts) == {2} and size == len(counts)
    has_scores = bool(counts) and (is_binary or size == sum(counts))
    if meaning == _UNTOLD and len(counts) == 1 and size > 1 and not has_scores:
        raise ValueError(
            f"expected one action or {counts[0]} scores for each observation, found the shape "
            f"{describe(output)}"
        )
    if result.is_declared or not has_scores or "float" not in heads[0].dtype.name:
        return "actions" if meaning == _UNTOLD else meaning
    origin = result.origin(output)
    if origin == (Origin.SIGMOID if is_binary else Origin.SOFTMAX):
        if meaning == "logits" and needs_chances:
            raise ValueError(
                "the output that is named for logits ends in a softmax or a sigmoid. Pass "
                'outputs="probabilities", or remove the activation.'
            )
        return "probabilities"
    if meaning != _UNTOLD:
        return meaning
    if origin == Origin.LINEAR:
        return "logits"
    if is_binary or set(counts) == {1}:
        return "actions"
    if needs_chances:
        raise ValueError(
            f"cannot tell whether the output {describe(output)} is logits or probabilities. Pass "
            'outputs="logits" or outputs="probabilities" to Actor.'
        )
    return "ranking"  # The highest is the best of either.
