"""The settings of a run, checked in one place whether they come from options or from a file."""

import dataclasses
import decimal
import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any


def _whole(value: Any, least: int = 0) -> int:
    try:
        number = decimal.Decimal(str(value))
        if least <= number < 2**63 and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(f"a whole number from {least} up")


def _share(value: Any) -> float:
    try:
        if 0 <= (number := float(str(value))) <= 1:
            return number
    except ValueError:
        pass
    raise ValueError("a number from 0 to 1")


def _flag(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError("true or false")
    return text in ("true", "1", "yes")


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("text that is not empty")
    return value


def _compression(value: Any) -> str | None:
    if value not in ("gzip", "none"):
        raise ValueError("gzip or none")
    return None if value == "none" else "gzip"


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a mapping of names to values")
    return {str(key): item for key, item in value.items()}


def _texts(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise ValueError("a mapping of agents to policies")
    return _mapping(value)


def _setting(default: Any, convert: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default_factory=lambda: default, metadata={"convert": convert})


_count = functools.partial(_whole, least=1)


@dataclasses.dataclass(frozen=True)
class Settings:
    env: str = _setting("", _text)
    env_args: Mapping[str, Any] = _setting({}, _mapping)
    out: str = _setting("", _text)
    steps: int | None = _setting(None, _count)
    episodes: int | None = _setting(None, _count)
    num_envs: int = _setting(1, _count)
    workers: int = _setting(0, _whole)
    seed: int | None = _setting(None, _whole)
    policy: str = _setting("random", _text)
    policies: Mapping[str, str] = _setting({}, _texts)
    epsilon: float = _setting(0.0, _share)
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
            try:
                converted[key] = fields[key].metadata["convert"](value)
            except ValueError as error:
                raise ValueError(f"{key} must be {error}, found {value!r}") from None
    settings = Settings(**converted)
    for wrong, message in (
        (not settings.env, "the file names no environment: add the key env"),
        (not settings.out, "a run needs a folder: give --out"),
        (
            not (settings.steps or settings.episodes),
            "a run needs an end: give --steps or --episodes",
        ),
        (settings.workers > settings.num_envs, "each worker needs a copy: raise --num-envs"),
        (settings.overwrite and settings.append, "give --overwrite or --append, not both"),
        (
            settings.epsilon and settings.deterministic,
            "give --epsilon or --deterministic, not both",
        ),
    ):
        if wrong:
            raise ValueError(message)
    return settings
