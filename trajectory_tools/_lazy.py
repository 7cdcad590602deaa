"""Exports that load on first use, so that workers and `--help` start without TensorFlow."""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class _TensorFlow:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _TensorFlow()  # For code that reads local files, and seldom needs it.

__all__ = ["exports", "tf"]


def exports(package: str, names_by_module: dict[str, list[str]]) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` for `package`."""
    homes = {name: module for module, names in names_by_module.items() for name in names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        value = module if homes[name] == name else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return load
