"""Environment ids, from Gymnasium's and PettingZoo's registries, here and in other processes."""

import contextlib
import copy
import difflib
import functools
import importlib
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

_REGISTERED_BY = {
    "ale_py": ("ALE/",),
    "vizdoom.gymnasium_wrapper": ("Vizdoom",),
    "minigrid": ("MiniGrid-", "BabyAI-"),
    "lbforaging": ("Foraging-",),
    "rware": ("rware-",),
    "highway_env": ("highway-", "intersection-", "merge-", "parking-", "racetrack-", "roundabout-"),
    "mpe2": ("mpe/", "mpe2/"),
}
_REGISTRIES = (
    ("gymnasium", "registry"),
    ("pettingzoo", "parallel_registry"),
    ("pettingzoo", "aec_registry"),
)


def factory_for_id(name: str) -> Callable[..., Any]:
    """A factory that carries the id's registration with it, so that it works in any process."""
    import gymnasium  # Here, so that other kinds of environment start without it.

    if name not in gymnasium.registry:
        _import_registrar(name)
    if name in gymnasium.registry:
        return functools.partial(gymnasium.make, _portable(gymnasium.registry[name]))
    for spec in gymnasium.registry.values():
        if spec.id.rpartition("-v")[0] == name:  # Gymnasium takes the latest version.
            return functools.partial(gymnasium.make, name)
    if factory := _pettingzoo_factory(name):
        return factory
    if near := _near_pettingzoo_ids(name):
        raise ValueError(f"there is no environment {name!r}. PettingZoo has the id {near[0]!r}.")
    if re.fullmatch(r"\w+_v\d+", name):
        raise ValueError(
            "name a PettingZoo environment by its whole id or module, as in 'classic/chess-v6', "
            f"'mpe/simple_spread-v4' or 'mpe2.simple_spread_v4'; found {name!r}"
        )
    try:
        return functools.partial(gymnasium.make, gymnasium.spec(name))
    except gymnasium.error.Error as error:  # It suggests names and versions.
        raise type(error)(
            f"{error} PettingZoo has no such id either. If a package registers it, import that "
            f"first, or name both, as in 'package:{name}'."
        ) from None


def _import_registrar(name: str) -> None:
    for module, prefixes in _REGISTERED_BY.items():
        if name.startswith(prefixes):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ImportError(
                    f"the id {name!r} is registered by `import {module}`, which failed: {error}. "
                    "Install that package."
                ) from error


def _pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """An id that has both forms is made parallel."""
    import pettingzoo

    if not hasattr(pettingzoo, "make"):  # Older releases have no registry.
        return None
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError, VersionNotFound

    wrong_version = None
    for kind in ("parallel", "aec"):
        try:
            return functools.partial(pettingzoo.make, kind, _portable(pettingzoo.spec(kind, name)))
        except VersionNotFound as error:
            wrong_version = error
        except PettingZooRegistryError:
            continue
    if wrong_version is not None:
        raise wrong_version
    return None


def _near_pettingzoo_ids(name: str) -> list[str]:
    import pettingzoo

    by_name = {key.rpartition("/")[2]: key for key in getattr(pettingzoo, "aec_registry", ())}
    near = difflib.get_close_matches(name.rpartition("/")[2], by_name, cutoff=0.85)
    return [by_name[one] for one in near]


def _portable(spec: Any) -> Any:
    """Another process has another main module, so a name in this one becomes the thing itself."""
    entry_point = spec.entry_point
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        spec = copy.copy(spec)
        made_by = getattr(sys.modules["__main__"], entry_point.removeprefix("__main__:"))
        object.__setattr__(spec, "entry_point", made_by)  # PettingZoo's specs are frozen.
    return spec


class Registrations:
    """Takes this process's ids along when it is pickled, for factories that call `make`.

    Each is unpickled only if it is missed, since that may import anything.
    """

    def __init__(self, pickled: dict[tuple[str, str, str], bytes] | None = None) -> None:
        self._pickled = pickled or {}  # By module, registry and id.

    def __reduce__(self) -> tuple[Any, ...]:
        return Registrations, (self._pickled or _pickled_registries(),)

    def call(self, factory: Callable[[], Any]) -> Any:
        while True:
            try:
                return factory()
            except Exception as error:
                if not self._register_missed(error):
                    raise

    def _register_missed(self, error: Exception) -> bool:
        """Registers the ids that a registry's error may be about. Says whether there were any."""
        package = type(error).__module__.partition(".")[0]
        message = str(error)
        found = False
        for (module, registry_name, name), pickled in self._pickled.items():
            first_word = re.split(r"[-/]", name)[0]  # An error may give no more than this.
            if module == package and first_word in message:
                registry = getattr(sys.modules[module], registry_name)
                if name not in registry:
                    registry[name], found = pickle.loads(pickled), True
        return found


def _pickled_registries() -> dict[tuple[str, str, str], bytes]:
    pickled = {}
    for module, registry_name in _REGISTRIES:
        for name, spec in getattr(sys.modules.get(module), registry_name, {}).items():
            with contextlib.suppress(Exception):  # An id that nobody uses must not break a run.
                pickled[module, registry_name, name] = cloudpickle.dumps(_portable(spec))
    return pickled
