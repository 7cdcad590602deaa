"""Statistics as JSON, from which they come back exactly.

Each field is a plain list of numbers where it stands in the row. JSON has no NaN or infinity, so
those are strings. A container names its kind, since JSON's own have only strings for keys.
"""

import dataclasses
import json
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.datasets.moments import Statistics
from trajectory_tools.disk import commit, filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.schema.trajectories import named_tuple

_FORMAT, _VERSION = "trajectory_tools.statistics", 1


def save_statistics(
    statistics: Statistics | Mapping[Any, Statistics], path: paths.PathLike
) -> None:
    """Writes statistics to a JSON file, to keep beside a model.

    Args:
        statistics: From `datasets.statistics`: one agent's, or a dict of them.
        path: A file name or a URL. A file that is there is replaced.
    """
    by_agent = statistics if isinstance(statistics, Mapping) else {None: statistics}
    if not all(isinstance(one, Statistics) for one in by_agent.values()):
        raise TypeError(
            f"expected the result of datasets.statistics and then a path, found {statistics!r}"
        )
    contents = {"format": _FORMAT, "version": _VERSION, "contents": _encoded(statistics)}
    text = json.dumps(contents, allow_nan=False)
    with commit.lone_file(paths.resolve(path)) as file:
        file.write(text.encode())


def load_statistics(path: paths.PathLike) -> Statistics | dict[Hashable, Statistics]:
    """Reads statistics from a JSON file.

    Args:
        path: A file that `datasets.save_statistics` wrote.

    Returns:
        Exactly what was saved, with any agents in their order.

    Raises:
        ValueError: The file holds something else.
    """
    path = paths.resolve(path)
    text = filesystem.read(path)
    try:
        contents = json.loads(text)
        if (found := (contents["format"], contents["version"])) != (_FORMAT, _VERSION):
            raise ValueError(f"its format and version are {found}")
        loaded: Statistics | dict[Hashable, Statistics] = _decoded(contents["contents"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path}: expected version {_VERSION} of what datasets.save_statistics writes, "
            f"found something else ({error!r}). Compute and save the statistics again."
        ) from None
    return loaded


def _encoded(node: Any) -> Any:
    if node is None or isinstance(node, str):
        return node
    if isinstance(node, Statistics):
        fields = (field.name for field in dataclasses.fields(node))
        return {"statistics": {name: _encoded(getattr(node, name)) for name in fields}}
    if isinstance(node, Mapping):
        return {"dict": [[names.to_json(key), _encoded(child)] for key, child in node.items()]}
    if hasattr(node, "_fields"):
        children = {name: _encoded(child) for name, child in node._asdict().items()}
        return {"namedtuple": type(node).__name__, "fields": children}
    if isinstance(node, tuple):
        return {"tuple": [_encoded(child) for child in node]}
    array = np.asarray(node, np.float64)
    values = array.ravel().astype(object)
    for place in np.flatnonzero(~np.isfinite(array)):
        values[place] = str(values[place])
    return {"shape": array.shape, "values": values.tolist()}


def _decoded(node: Any) -> Any:
    if node is None or isinstance(node, str):
        return node
    if "statistics" in node:
        return Statistics(**{name: _decoded(child) for name, child in node["statistics"].items()})
    if "dict" in node:
        return {names.from_json(key): _decoded(child) for key, child in node["dict"]}
    if "namedtuple" in node:
        row_type = named_tuple(node["namedtuple"], tuple(node["fields"]))
        return row_type(*map(_decoded, node["fields"].values()))
    if "tuple" in node:
        return tuple(map(_decoded, node["tuple"]))
    return np.array(list(map(float, node["values"]))).reshape(node["shape"])
