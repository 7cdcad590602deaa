"""The settings of a run, checked in one place whether they come from options or from a file."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from trajectory_tools.schema.arguments import whole_number

_MOST_SEED = 2**63 - 1


def _refusal(key: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{key} must be {expected}, found {value!r}")


def _number(value: Any) -> Any:
    """Options and variables come as text. What is not a number is returned as it is."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    return value


def _whole(key: str, value: Any, least: int = 1, most: int | None = None) -> int:
    return whole_number(key, _number(value), least=least, most=most)


def _probability(key: str, value: Any) -> float:
    number = _number(value)
    if type(number) not in (int, float) or not 0 <= number <= 1:
        raise _refusal(key, "a number from 0 to 1", value)
    return float(number)


def _flag(key: str, value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise _refusal(key, "true or false", value)
    return text in ("true", "1", "yes")


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise _refusal(key, "text that is not empty", value)
    return value


def _compression(key: str, value: Any) -> str | None:
    if value not in ("gzip", "none"):
        raise _refusal(key, "gzip or none", value)
    return None if value == "none" else "gzip"


def _mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _refusal(key, "a mapping of names to values", value)
    return {str(name): item for name, item in value.items()}


def _texts(key: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise _refusal(key, "a mapping of agents to policies", value)
    return _mapping(key, value)


def _setting(default: Any, convert: Callable[[str, Any], Any]) -> Any:
    return dataclasses.field(default_factory=lambda: default, metadata={"convert": convert})


@dataclasses.dataclass(frozen=True)
class Settings:
    env: str = _setting("", _text)
    env_args: Mapping[str, Any] = _setting({}, _mapping)
    out: str = _setting("", _text)
    steps: int | None = _setting(None, _whole)
    episodes: int | None = _setting(None, _whole)
    num_envs: int = _setting(1, _whole)
    workers: int = _setting(0, functools.partial(_whole, least=0))
    seed: int | None = _setting(None, functools.partial(_whole, least=0, most=_MOST_SEED))
    policy: str = _setting("random", _text)
    policies: Mapping[str, str] = _setting({}, _texts)
    epsilon: float = _setting(0.0, _probability)
    deterministic: bool = _setting(False, _flag)
    compression: str | None = _setting(None, _compression)
    overwrite: bool = _setting(False, _flag)
    append: bool = _setting(False, _flag)


def checked(values: Mapping[Any, Any]) -> Settings:
    """None stands for the default, except that an empty policy must not mean random actions."""
    fields = {field.name: field for field in dataclasses.fields(Settings)}
    converted = {}
    for key, value in values.items():
        if key not in fields:
            close = difflib.get_close_matches(str(key).lower(), fields, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(fields)}."
            raise ValueError(f"unknown key {key!r}. {hint}")
        if value is not None or key == "policy":
            converted[key] = fields[key].metadata["convert"](key, value)
    settings = Settings(**converted)
    if not settings.env:
        raise ValueError("the file names no environment: add the key env")
    if not settings.out:
        raise ValueError("a run needs a folder: give --out")
    if not settings.steps and not settings.episodes:
        raise ValueError("a run needs an end: give --steps or --episodes")
    if settings.workers > settings.num_envs:
        raise ValueError("each worker needs a copy: raise --num-envs")
    if settings.overwrite and settings.append:
        raise ValueError("give --overwrite or --append, not both")
    if settings.epsilon and settings.deterministic:
        raise ValueError("give --epsilon or --deterministic, not both")
    return settings
