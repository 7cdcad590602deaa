"""Small operations on a tick's tables, which hold each agent's records `[copies]`."""

from collections.abc import Collection, Hashable

import numpy as np

from trajectory_tools.collectors.envs.steps import IDLE, Tick
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array

Records = dict[Hashable, Array]
_NO_COPIES = np.empty(0, np.intp)


def copies_with_records(table: Records, active: Array | None) -> Array:
    """The indices of the active copies that have a step in the table."""
    if JOINT not in table:
        return _NO_COPIES
    status = table[JOINT]["status"]
    (indices,) = (status if active is None else active & (status != IDLE)).nonzero()
    return indices


def with_status(table: Records, copies: Array, status: int) -> Records:
    """A new table in which the records of these copies are WAITING or IDLE instead."""
    changed = {agent: records.copy() for agent, records in table.items()}
    for records in changed.values():
        records["status"][copies & (records["status"] != IDLE)] = status
    return changed


def carry_over(before: Records, after: Records, paused: Array) -> None:
    """Paused copies have still to act on the steps that they had."""
    for agent, records in before.items():
        if records["status"][paused].any():
            after.setdefault(agent, np.zeros_like(records))[paused] = records[paused]


def count_only(tick: Tick, recorded: Collection[Hashable]) -> None:
    """Makes the joint stream expect rows of these agents alone."""
    joints = [table[JOINT] for table in tick if JOINT in table]
    for table in tick:
        for agent in table.keys() - {JOINT, *recorded}:
            records = table[agent]
            for joint in joints:
                is_there = (records["status"] != IDLE) & (joint["status"] != IDLE)
                joint["peers"] -= is_there & (records["episode"] == joint["episode"])
