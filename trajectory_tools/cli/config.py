"""A run's description: a YAML file with its parameters and variables, and options on top of it."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import yaml  # type: ignore[import-untyped,unused-ignore]
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trajectory_tools.cli.settings import Settings, checked
from trajectory_tools.disk import paths

_RIVALS = {"steps": "episodes", "episodes": "steps", "overwrite": "append", "append": "overwrite"}


@dataclasses.dataclass(frozen=True)
class Run:
    settings: Settings
    parameters: Mapping[str, Any]
    masked: Mapping[str, Any]  # What to save in place of the settings that read a variable.

    def record(self) -> dict[str, Any]:
        """The settings as they may be saved."""
        return dataclasses.asdict(self.settings) | dict(self.masked)


def assignments(texts: Iterable[str], option: str) -> dict[str, Any]:
    """`NAME=VALUE` pairs. A value is read as it would be in the file, but is never interpolated."""
    values: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise ValueError(f"{option} takes NAME=VALUE, found {text!r}")
        if name in values:
            raise ValueError(f"{option} {name} is given twice")
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise ValueError(f"{option} {name}: {value!r} is not a YAML value. Quote it.") from None
        values[name] = parsed["value"]
    return values


def describe(source: str, options: Mapping[str, Any], parameters: Mapping[str, Any]) -> Run:
    """`source` is an environment or a YAML file. Options that are None were not given."""
    resolver = _Resolver(parameters)
    values: dict[Any, Any] = {"env": source}
    saved = dict(values)
    if source.lower().endswith((".yaml", ".yml")):
        values, saved = resolver.read(source)
    if unused := [name for name in parameters if name not in resolver.used]:
        raise ValueError(f"{source} uses no parameter named {', '.join(map(repr, unused))}")
    given = {key: value for key, value in options.items() if value not in (None, {})}
    overruled = {_RIVALS[key]: None for key in given if key in _RIVALS}
    for key, value in (overruled | given).items():
        _override(values, key, value)
        _override(saved, key, value)
    masked = {key: saved[key] for key in values if saved[key] != values[key]}
    return Run(checked(values), parameters, masked)


def _override(values: dict[Any, Any], key: str, option: Any) -> None:
    """Mappings are merged. Anything else that stands in a mapping's place is left to be refused."""
    if not isinstance(option, dict) or values.get(key) is None:
        values[key] = option
    elif isinstance(values[key], dict):
        values[key] = values[key] | option


class _Resolver:
    """Resolves a file one value at a time, to see which values depend on a variable."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters, self._read_variable = parameters, False
        self.used: set[str] = set()

    def read(self, path: str) -> tuple[Any, Any]:
        """The values; and the same, with those that depend on a variable left as written."""
        with warnings.catch_warnings(action="ignore"):  # OmegaConf 2.4 renames this method.
            OmegaConf.register_new_resolver("param", self._parameter, replace=True)
            OmegaConf.register_new_resolver("oc.env", self._variable, replace=True)
        try:
            with open(paths.resolve_local(path, "a run's YAML file"), "rb") as file:
                config = OmegaConf.load(file)
            if not isinstance(config, DictConfig) or not config:
                raise ValueError(f"{path} must hold keys and values, such as `env: CartPole-v1`")
            return self._resolve(config, OmegaConf.to_container(config))
        except yaml.reader.ReaderError as error:
            raise ValueError(f"{path} is not UTF-8 text at byte {error.position}") from None
        except yaml.YAMLError as error:
            reason = " ".join(str(error).replace(f'in "{path}",', "at").split())
            if isinstance(error, yaml.scanner.ScannerError):
                reason += ". Look there for a tab, a non-breaking space or a missing quote."
            raise ValueError(f"{path} is not valid YAML: {reason}") from None
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
            raise ValueError(f"{path}, key {error.full_key}: {reason}") from None

    def _resolve(self, node: Any, written: Any) -> tuple[Any, Any]:
        values, saved = written.copy(), written.copy()
        for key in written if isinstance(written, dict) else range(len(written)):
            if isinstance(written[key], dict | list):
                values[key], saved[key] = self._resolve(node[key], written[key])
                continue
            self._read_variable = False
            value = node[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            values[key], saved[key] = value, written[key] if self._read_variable else value
        return values, saved

    def _parameter(self, name: Any, *default: Any) -> Any:
        self.used.add(name := str(name))
        if name in self._parameters:
            return self._parameters[name]
        return _default(default, f"the parameter {name!r} is not set: give --param {name}=VALUE")

    def _variable(self, name: Any, *default: Any) -> Any:
        if (name := str(name)) in os.environ:
            self._read_variable = True
            return os.environ[name]
        return _default(default, f"the environment variable {name!r} is not set")


def _default(given: tuple[Any, ...], otherwise: str) -> Any:
    if len(given) != 1:
        raise ValueError("a default that has a comma needs quotes" if given else otherwise)
    return given[0]
