"""One `policy_info` for an agent whose policies report different things."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.schema.recorded import POOL_INDEX, stand_in
from trajectory_tools.schema.specs import Array, Layout, Spec

NO_INFO = Layout(())
POOL_INFO = Layout({POOL_INDEX: Spec((), np.dtype(np.int32))})


def entries(info: Layout) -> dict[str, Any]:
    """An info as a dict. One that is not goes under "policy"."""
    if not info.specs:
        return {}
    return dict(info.spec) if isinstance(info.spec, dict) else {"policy": info.spec}


def union(infos: Sequence[Layout]) -> Layout:
    """The first of them that has all their fields, or else a dict."""
    merged: dict[str, Any] = {}
    for info in infos:
        for key, spec in entries(info).items():
            known = Layout({key: merged.setdefault(key, spec)})
            if difference := known.difference(Layout({key: spec})):
                raise ValueError(
                    f"its policies report different things under one name, {difference}. Do "
                    "without record=True in one, or leave the agent out of the driver's record=."
                )
    return next((info for info in infos if entries(info).keys() == merged.keys()), Layout(merged))


def completed(
    leaves: list[Array],
    info: Layout,
    wanted: Layout,
    action: list[Array],
    log_prob: Callable[[], Array],
) -> list[Array]:
    """The leaves of `wanted`, from those of an `info` that has only some of its entries."""
    found = _by_entry(leaves, info)
    complete: list[Array] = []
    for key, specs in _by_entry(wanted.specs, wanted).items():
        complete += found.get(key) or stand_in(key, specs, action, log_prob)
    return complete


def _by_entry(leaves: list[Any], info: Layout) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for path, leaf in zip(info.paths, leaves):
        found.setdefault(path[0] if isinstance(info.spec, dict) else "policy", []).append(leaf)
    return found
