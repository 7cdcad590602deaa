"""`normalizer`: scales the items of any view by statistics, and a policy's actions back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar, overload

import tensorflow as tf
from numpy.typing import ArrayLike

from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.datasets.moments import Statistics
from trajectory_tools.datasets.scaler import Scaler
from trajectory_tools.datasets.scales import MODES, PARTS, Mode, Scales, is_within
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import label

Values = TypeVar("Values")
BatchInfo = TypeVar("BatchInfo")


def normalizer(
    statistics: Statistics | Mapping[Any, Statistics],
    fields: Sequence[str] = ("observation",),
    *,
    mode: Mode = "mean_std",
    mask: Mapping[str, ArrayLike] | None = None,
) -> "Normalizer":
    """Makes a function for `Dataset.map` that normalises the items of any view.

    Only floating-point fields change: images, masks and discrete actions stay as they are. A
    constant becomes 0. Rewards are scaled but never shifted, so their sums stay right.

    Args:
        statistics: From `datasets.statistics`: one agent's, or a dict of them for batches of
            several agents.
        fields: "observation", "action" and "reward", or parts of them such as "observation/state".
        mode: "mean_std" gives `(value - mean) / std`. "quantiles" maps `q01` and `q99` to -1 and 1,
            and "min_max" the extremes. Nothing is clipped.
        mask: By field, False for each dimension to leave alone: `{"action": [True, True, False]}`.

    Returns:
        A `Normalizer`, which also has methods for acting with the trained policy.

    Example:
        >>> buffer = tt.from_arrays(observations=[10.0, 20.0], actions=[0, 1])
        >>> normalize = datasets.normalizer(datasets.statistics(buffer))
        >>> items, info = next(iter(datasets.single_pass(buffer, tt.Windows(1), 2).map(normalize)))
        >>> items.observation.numpy().tolist()
        [[-1.0], [1.0]]
    """
    return Normalizer(statistics, [fields] if isinstance(fields, str) else fields, mode, mask or {})


class Normalizer:
    """Scales items for training, and observations and actions for acting.

    `datasets.normalizer` makes one.
    """

    def __init__(
        self,
        statistics: Statistics | Mapping[Any, Statistics],
        fields: Sequence[str],
        mode: Mode,
        mask: Mapping[str, ArrayLike],
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, found {mode!r}")
        if not isinstance(mask, Mapping):
            raise TypeError('mask must name its field, as in mask={"action": [True, False]}')
        self._fields, self._has_agents = tuple(fields), isinstance(statistics, Mapping)
        by_agent = statistics if isinstance(statistics, Mapping) else {None: statistics}
        self._scales = {
            agent: Scales(one, mode, dict(mask), label(agent)) for agent, one in by_agent.items()
        }
        known = [path for scales in self._scales.values() for path in scales.paths]
        _refuse_unknown("fields", [name for name in fields if name not in PARTS], known)
        chosen = [path for path in known if any(is_within(path, name) for name in fields)]
        _refuse_unknown("mask", list(mask), chosen)

    @overload
    def __call__(self, items: Values, info: None = None) -> Values: ...

    @overload
    def __call__(self, items: Values, info: BatchInfo) -> tuple[Values, BatchInfo]: ...

    def __call__(
        self, items: Values, info: BatchInfo | None = None
    ) -> Values | tuple[Values, BatchInfo]:
        """Normalises a batch. Zero padding and absent agents stay zero.

        Args:
            items: The items of any view, or a dict of them by agent.
            info: Their info, whose goal and returns are scaled too. A stacked batch needs it.

        Returns:
            The items as tensors, or `(items, info)` if there is an `info`.
        """
        batch: tuple[Values, BatchInfo] = plain(self._batch)(items, info)
        return batch[0] if info is None else batch

    def normalize_observation(self, observation: Values, agent: Hashable = None) -> Values:
        """Scales an observation for a policy that was trained on normalised items.

        Args:
            observation: An array or a nest of arrays, with any leading axes.
            agent: Whose it is, if the statistics are by agent. Or else pass a dict by agent.

        Returns:
            The same structure, of tensors if it had tensors, and otherwise of NumPy arrays.
        """
        result: Values = plain(self._bare)("observation", observation, agent, False)
        return result

    def unnormalize_action(self, action: Values, agent: Hashable = None) -> Values:
        """Turns a policy's output back into the environment's units.

        Args:
            action: An array or a nest of arrays, with any leading axes.
            agent: Whose it is, if the statistics are by agent. Or else pass a dict by agent.

        Returns:
            The same structure, of tensors if it had tensors, and otherwise of NumPy arrays.
        """
        result: Values = plain(self._bare)("action", action, agent, True)
        return result

    def _of(self, agent: Hashable) -> Scaler:
        if self._has_agents and agent not in self._scales:
            raise ValueError(f"expected one of the agents {list(self._scales)}, found {agent!r}")
        return Scaler([self._scales[agent if self._has_agents else None]], self._fields)

    def _bare(self, part: str, nest: Any, agent: Hashable, is_inverse: bool) -> Any:
        if self._has_agents and agent is None:
            if not isinstance(nest, Mapping):
                raise TypeError(f"expected a dict by agent, or agent= one of {list(self._scales)}")
            return {name: self._bare(part, nest[name], name, is_inverse) for name in nest}
        scaler = self._of(agent)

        def changed(path: Path, leaf: Any) -> Any:
            result = scaler.leaf(path, leaf, is_inverse=is_inverse)
            if tf.is_tensor(result) and not tf.is_tensor(leaf) and tf.executing_eagerly():
                return result.numpy()
            return result

        return nests.map_with_paths(changed, nest, (part,), lists_are_leaves=True)

    def _batch(self, items: Any, info: Any) -> Any:
        if not self._has_agents:
            return self._of(None).batch(items, info)
        if isinstance(items, Mapping):
            batches = {
                agent: self._of(agent).batch(items[agent], None if info is None else info[agent])
                for agent in items
            }
            return tuple({agent: batch[i] for agent, batch in batches.items()} for i in (0, 1))
        shape = tuple(info.present.shape) if hasattr(info, "present") else ()
        if shape[1:] != (len(self._scales),):
            raise ValueError(
                f"the statistics are of the agents {list(self._scales)}, so expected a dict by "
                "agent, or items and info that stack just those agents, in that order. For other "
                "agents, give the normalizer their statistics only."
            )
        return Scaler(list(self._scales.values()), self._fields, is_stacked=True).batch(items, info)


def _refuse_unknown(argument: str, names: list[str], paths: list[Path]) -> None:
    for name in names:
        if not any(is_within(path, name) for path in paths):
            known = sorted({path_name(path) for path in paths})
            raise ValueError(f"{argument} must name some of {known}, found {name!r}")
