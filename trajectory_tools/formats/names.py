"""Agent names in JSON and in paths."""

import hashlib
import json
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from trajectory_tools.schema.rows import JOINT

_JOINT = {"stream": "joint"}


def to_json(agent: Hashable) -> Any:
    if agent is JOINT:
        return _JOINT
    if isinstance(agent, tuple):
        return [to_json(part) for part in agent]
    name = agent.item() if isinstance(agent, np.generic) else agent
    if not isinstance(name, str | int | float | None):
        raise ValueError(
            f"agent {agent!r}: only strings, numbers and tuples of them can be stored as names"
        )
    return name


def from_json(name: Any) -> Hashable:
    if isinstance(name, dict):
        return JOINT
    return tuple(map(from_json, name)) if isinstance(name, list) else name


def folder(agent: Hashable) -> str:
    """A folder name that is the agent's alone, also where file names ignore case."""
    if isinstance(agent, str) and re.fullmatch(r"[a-z0-9_]{1,64}", agent):
        return agent
    digest = hashlib.sha256(json.dumps(to_json(agent)).encode()).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', str(agent))[:40]}-{digest}"
