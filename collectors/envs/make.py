"""`make_env`: from a name, a factory or an instance to an `Environment`."""

import dataclasses
import functools
import importlib
import re
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from trajectory_tools.collectors.envs import farama, tfagents
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.local import Adapter, LocalCopies
from trajectory_tools.collectors.envs.steps import Copies
from trajectory_tools.collectors.envs.workers import Workers
from trajectory_tools.collectors.envs.wrapping import Wrapper
from trajectory_tools.collectors.labels import Labels
from trajectory_tools.schema.arguments import whole_number

_REGISTERED_BY = {"ALE/": "ale_py", "Vizdoom": "vizdoom.gymnasium_wrapper"}


class Steppable(Protocol):
    """A Gymnasium, PettingZoo or TF-Agents environment."""

    @property
    def reset(self) -> Callable[..., object]: ...

    @property
    def step(self) -> Callable[..., object]: ...


EnvSource: TypeAlias = str | types.ModuleType | Steppable | Callable[..., Steppable]
"""A name, a PettingZoo module, an environment, or a function that makes one."""


def make_env(
    source: EnvSource,
    num_envs: int = 1,
    workers: int = 0,
    *,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[Wrapper] = (),
    labels: Labels | None = None,
    state: bool = True,
    agents: Sequence[Hashable] | None = None,
) -> Environment:
    """Makes copies of a Gymnasium, PettingZoo or TF-Agents environment for a driver.

    Args:
        source: A Gymnasium id, a PettingZoo module or its name, "module:factory", a function that
            makes an environment, or one environment.
        num_envs: How many to make. A vector or batched environment brings all its own copies.
        workers: Steps the copies in this many subprocesses.
        env_kwargs: Arguments for the factory.
        wrappers: From `collectors.wrappers`, applied in order.
        labels: Ground truth to store with each observation.
        state: Whether to record PettingZoo's global `state()` for joint samples.
        agents: For a TF-Agents environment with dicts by agent: their order in its reward vector,
            by default that of its observation spec. `()` says that the dicts are one agent's.
    """
    num_envs = whole_number("num_envs", num_envs)
    workers = whole_number("workers", workers, least=0, most=num_envs)
    if isinstance(source, Environment):
        raise TypeError("this is already the result of make_env; give it to the driver as it is")
    if _is_instance(source):
        size = getattr(source, "num_envs", None) or getattr(source, "batch_size", None) or 1
        if num_envs not in (1, size) or workers or env_kwargs:
            raise ValueError(
                "num_envs, workers and env_kwargs need to make new environments. Pass a function "
                "that makes one, not an instance."
            )
        num_envs = 1
    recipe = Recipe(source, dict(env_kwargs or {}), tuple(wrappers), labels, state, agents)
    return Environment(functools.partial(recipe.start, num_envs, workers))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that another process needs to make the same copies."""

    source: Any
    kwargs: dict[str, Any]
    wrappers: tuple[Wrapper, ...]
    labels: Labels | None
    state: bool
    agents: Sequence[Hashable] | None

    def start(self, count: int, workers: int) -> Copies:
        if workers:
            shares = [len(range(worker, count, workers)) for worker in range(workers)]
            return Workers([functools.partial(self.start, share, 0) for share in shares])
        make = _factory(self.source)
        envs = [make(**self.kwargs) for _ in range(count)]
        if len({id(env) for env in envs}) < count:
            raise ValueError(
                "the factory returned the same environment twice; it must make new ones"
            )
        copies: Copies = LocalCopies([self._adapt(env) for env in envs], self.labels, self.state)
        for wrapper in self.wrappers:
            if not isinstance(wrapper, Wrapper):
                raise TypeError(
                    f"expected one of collectors.wrappers, found {wrapper!r}. Apply Gymnasium's "
                    "and SuperSuit's wrappers in the factory."
                )
            copies = wrapper.around(copies)
        return copies

    def _adapt(self, env: Any) -> Adapter:
        if hasattr(type(env), "time_step_spec"):
            return tfagents.adapt(env, self.agents)
        if hasattr(type(env), "agent_iter"):
            return farama.TurnBased(env)
        if _is_instance(env) and hasattr(env, "single_action_space"):
            return farama.Vector(env)
        if _is_instance(env) and hasattr(env, "action_space"):
            if type(env).__module__.startswith("gym."):
                raise TypeError("old gym environments do not report truncation; use Gymnasium's")
            if hasattr(env, "num_envs"):
                raise TypeError(
                    "this vector environment is not Gymnasium's. Pass the environment that it was "
                    "made from, with num_envs."
                )
            return farama.Parallel(env) if callable(env.action_space) else farama.Gymnasium(env)
        raise TypeError(f"expected a Gymnasium, PettingZoo or TF-Agents environment, found {env!r}")


def _is_instance(source: Any) -> bool:
    return not isinstance(source, type) and hasattr(source, "step") and hasattr(source, "reset")


def _factory(source: Any) -> Callable[..., Any]:
    if _is_instance(source):
        return lambda: source
    if isinstance(source, str):
        source = _named(source)
    if isinstance(source, types.ModuleType):
        source = getattr(source, "parallel_env", None) or getattr(source, "env", source)
    if not callable(source):
        raise TypeError(f"expected an environment, its name or a factory, found {source!r}")
    return source  # type: ignore[no-any-return]


def _named(name: str) -> Any:
    import gymnasium  # Here, so that other kinds of environment start without it.

    module, colon, attribute = name.partition(":")
    if colon and attribute.isidentifier() and hasattr(importlib.import_module(module), attribute):
        return getattr(importlib.import_module(module), attribute)
    if "." in name and all(part.isidentifier() for part in name.split(".")):
        return importlib.import_module(name)
    for prefix, registrar in _REGISTERED_BY.items():
        if name.startswith(prefix):
            importlib.import_module(registrar)
    if re.fullmatch(r"\w+_v\d+", name) and name not in gymnasium.registry:
        raise ValueError(
            f"name a PettingZoo environment by its whole module, such as 'mpe2.{name}' or "
            f"'pettingzoo.classic.{name}'"
        )
    return functools.partial(gymnasium.make, name)
