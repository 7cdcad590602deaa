"""What a twin needs: environment objects of its own, and the running statistics of the original."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from trajectory_tools.collectors.ancestry import class_names

# Where Gymnasium's, PettingZoo's and TF-Agents' wrappers and batches keep what they hold.
_INNER = ("env", "aec_env", "_env", "_gym_env", "envs", "_envs")
_STATISTICS = ("obs_rms", "return_rms")  # Of NormalizeObservation and NormalizeReward.
_UNCOPYABLE = {
    "EzPickle": "a copy of it is made from its first arguments, and forgets any change since",
    "AsyncVectorEnv": "it runs in other processes",
    "ParallelPyEnvironment": "it runs in other processes",
    "TFEnvironment": "it is made of TensorFlow's variables and functions",
}


def _attributes(instance: Any) -> dict[str, Any]:
    """Its own: many wrappers would answer `getattr` for what they hold."""
    return getattr(instance, "__dict__", {})


def layers(env: Any) -> Iterator[Any]:
    """An environment, and all those inside it that are in this process."""
    yield env
    for name in _INNER:
        held = _attributes(env).get(name)
        for inner in held if isinstance(held, list | tuple) else [held]:
            if inner is not env and hasattr(type(inner), "step"):
                yield from layers(inner)


def apart_from(in_use: Sequence[Any], env: Any) -> Any:
    """The environment, or a deep copy if any part of it is in use."""
    used = {id(layer) for other in in_use for layer in layers(other)}
    if not any(id(layer) in used for layer in layers(env)):
        return env
    reason = _why_uncopyable(env)
    if reason is None:
        try:
            return copy.deepcopy(env)
        except Exception as error:
            reason = f"copying it fails with {error!r}"
    raise ValueError(
        f"evaluation needs an environment of its own, and this one cannot be copied: {reason}. "
        "Give make_env a factory that makes a new one each time, or pass evaluate(env=...)."
    )


def _why_uncopyable(env: Any) -> str | None:
    own = {id(layer) for layer in layers(env)}
    for layer in layers(env):
        for kind, reason in _UNCOPYABLE.items():
            if kind in class_names(layer):
                return reason
        for name, value in _attributes(layer).items():
            if any(id(captured) in own for captured in _captured(value)):
                return f"its function {name!r} would go on using the original"
    return None


def _captured(function: Any) -> list[Any]:
    """The objects that a plain function names. A deep copy shares them with the original."""
    if type(function).__name__ != "function":
        return []
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    names = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [*cells, *names, *(function.__defaults__ or ())]


def _holders(env: Any) -> Iterator[tuple[Any, str]]:
    """The layers that keep running statistics, each with the name of those."""
    for layer in layers(env):
        for name in _STATISTICS:
            if name in _attributes(layer):
                yield layer, name
        if "AsyncVectorEnv" in class_names(layer):
            for name in _STATISTICS:
                if any(layer.call("has_wrapper_attr", name)):
                    yield _Members(layer), name


class _Members:
    """The members of an AsyncVectorEnv, as one holder of statistics."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def freeze(self, name: str, statistics: Sequence[Any]) -> None:
        self.env.set_attr(name, [_Frozen(one) for one in statistics])


class _Frozen:
    """Running statistics that take no update, whichever wrapper holds them."""

    def __init__(self, statistics: Any) -> None:
        vars(self).update(copy.deepcopy(vars(statistics)))

    def update(self, *_: Any) -> None:
        pass


def statistics(env: Any) -> list[tuple[str, Any]]:
    return [
        (name, holder.env.get_attr(name) if isinstance(holder, _Members) else getattr(holder, name))
        for holder, name in _holders(env)
    ]


def freeze_statistics(env: Any, given: list[tuple[str, Any]]) -> None:
    """Replaces the environment's running statistics with another's, which it then leaves alone."""
    holders = list(_holders(env))
    if all(name != "return_rms" for _, name in holders):  # It may report the raw rewards.
        given = [(name, values) for name, values in given if name != "return_rms"]
    if [name for _, name in holders] != [name for name, _ in given]:
        raise ValueError(
            f"the environment for evaluation keeps {len(holders)} running statistics, and the one "
            f"for training {len(given)}. Give both the same normalising wrappers."
        )
    for (holder, name), (_, values) in zip(holders, given):
        if isinstance(holder, _Members):
            holder.freeze(name, values)
        elif "RunningMeanStd" in class_names(values) or isinstance(values, _Frozen):
            setattr(holder, name, _Frozen(values))
        else:
            raise ValueError(
                f"the {name} of {type(holder).__name__} is not a RunningMeanStd, so it cannot be "
                "frozen for evaluation. Evaluate with a driver of its own, with it frozen."
            )
