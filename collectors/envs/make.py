"""`make_env`: from a name, a factory or an instance to an `Environment`."""

import dataclasses
import functools
import importlib
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from trajectory_tools.collectors.envs import tfagents, tuple_style, twins, zoo
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.infos import KeptInfo
from trajectory_tools.collectors.envs.local import Adapter, LocalCopies, Recorded
from trajectory_tools.collectors.envs.registry import Registrations, factory_for_id
from trajectory_tools.collectors.envs.single_agent import Gymnasium
from trajectory_tools.collectors.envs.steps import Copies
from trajectory_tools.collectors.envs.vector import Vector
from trajectory_tools.collectors.envs.workers import Workers
from trajectory_tools.collectors.envs.wrapping import Wrapper
from trajectory_tools.collectors.labels import Labels
from trajectory_tools.schema.arguments import field_names, whole_number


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
    info: Sequence[str] | Mapping[str, object] = (),
    fields: Sequence[str] | None = None,
    state: bool | None = None,
    agents: Sequence[Hashable] | None = None,
) -> Environment:
    """Makes copies of a Gymnasium, PettingZoo or TF-Agents environment for a driver.

    Args:
        source: A Gymnasium or PettingZoo id, a PettingZoo module or its name, "module:factory", a
            function that makes an environment, or one environment.
        num_envs: How many to make. A vector or batched environment brings all its own copies.
        workers: Steps the copies in this many subprocesses, at most `num_envs`. With 0 they are
            stepped in this process.
        env_kwargs: Keyword arguments with which each environment is made.
        wrappers: Wrappers from `collectors.wrappers`, applied in order.
        labels: `Labels`, for ground truth to store with each observation.
        info: The values of the environment's `info` to store with each observation: their names, or
            a dict of examples that give their shapes and dtypes. "a/b" names a nested one.
        fields: The parts of a dict observation to keep. Its action mask is always kept.
        state: Whether to record PettingZoo's global `state()` for joint samples. By default it is
            recorded if it is small and not an image, and its failures do not stop a run.
        agents: For a Gymnasium environment with Tuple spaces: a name for each part. For a TF-Agents
            environment with dicts by agent: their order in its reward vector, by default that of
            its observation spec. `()` says that the tuples or dicts are one agent's.

    Raises:
        TypeError: The source is not an environment of those kinds.
        ValueError: `num_envs`, `workers` or `env_kwargs` is given with an environment that is
            already made.

    Example:
        >>> env = collectors.make_env("mpe2.simple_spread_v4", num_envs=4, env_kwargs={"N": 2})
        >>> env.agents
        ['agent_0', 'agent_1']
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
    if isinstance(source, str) and ":" not in source and not _is_module_name(source):
        source = factory_for_id(source)
    recorded = Recorded(labels, KeptInfo(info) if info else None, field_names(fields), state)
    recipe = Recipe(source, dict(env_kwargs or {}), tuple(wrappers), recorded, agents)
    return Environment(functools.partial(recipe.start, num_envs, workers))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that another process needs to make the same copies."""

    source: Any
    kwargs: dict[str, Any]
    wrappers: tuple[Wrapper, ...]
    recorded: Recorded
    agents: Sequence[Hashable] | None
    registrations: Registrations = dataclasses.field(default_factory=Registrations)

    def start(self, count: int, workers: int, in_use: Sequence[Any] = ()) -> Copies:
        """The copies share no object with the environments `in_use`."""
        if workers:
            shares = [len(range(worker, count, workers)) for worker in range(workers)]
            return Workers([functools.partial(self.start, share, 0) for share in shares])
        make = functools.partial(_factory(self.source), **self.kwargs)
        envs = [twins.apart_from(in_use, self.registrations.call(make)) for _ in range(count)]
        if len({id(env) for env in envs}) < count:
            raise ValueError(
                "the factory returned the same environment twice; it must make new ones"
            )
        copies: Copies = LocalCopies([self._adapt(env) for env in envs], self.recorded)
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
            return zoo.TurnBased(env)
        if _is_instance(env) and hasattr(env, "single_action_space"):
            if self.agents:
                raise ValueError(
                    "agents= needs single environments, since a vector environment has one reward "
                    "for each copy. Pass a factory for one, with num_envs."
                )
            return Vector(env)
        if _is_instance(env) and hasattr(env, "action_space"):
            if type(env).__module__.startswith("gym."):
                raise TypeError("old gym environments do not report truncation; use Gymnasium's")
            if hasattr(env, "num_envs"):
                raise TypeError(
                    "this vector environment is not Gymnasium's. Pass the environment that it was "
                    "made from, with num_envs."
                )
            if callable(env.action_space):
                return zoo.Parallel(env)
            if agents := tuple_style.agents_of(env, self.agents):
                return zoo.Parallel(env, tuple_style.TupleGame(env, agents))
            return Gymnasium(env)
        if _is_instance(env) and hasattr(env, "observation_spec"):
            raise TypeError(
                f"{type(env).__name__} is a dm_env environment. Make it a Gymnasium one with "
                "Shimmy (pip install shimmy), as in shimmy.DmControlCompatibilityV0(env)."
            )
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


def _is_module_name(name: str) -> bool:
    return "." in name and all(part.isidentifier() for part in name.split("."))


def _named(name: str) -> Any:
    """What "package.module", "module:factory" or "module:id" stands for."""
    module_name, colon, attribute = name.partition(":")
    module = importlib.import_module(module_name)
    if not colon:
        return module
    if attribute.isidentifier() and hasattr(module, attribute):
        return getattr(module, attribute)
    return factory_for_id(attribute)
