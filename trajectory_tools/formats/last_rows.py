"""Decides whether the last rows of other programs' episodes are filler or hold a real action."""

import dataclasses
from typing import Any, Literal

import numpy as np

from trajectory_tools.schema import nests
from trajectory_tools.schema.display import counted
from trajectory_tools.schema.specs import Array

LastRows = Literal["filler", "real"]


@dataclasses.dataclass
class Evidence:
    """Counts of last rows."""

    after_termination: int = 0  # The action before had discount 0, so no other can follow.
    blank: int = 0  # Zeros, where a real action would hardly be.
    rewarded: int = 0
    acting: int = 0  # A weaker sign: drivers fill a boundary row with the policy's action.

    @property
    def is_mixed(self) -> bool:
        if self.rewarded:
            return bool(self.after_termination or self.blank)
        return bool(self.acting and self.blank and not self.after_termination)

    @property
    def verdict(self) -> LastRows | None:
        """None where there is no sign, and the format's own convention holds."""
        if self.after_termination or self.blank:
            return "filler"
        return "real" if self.rewarded or self.acting else None

    def refuse_if_mixed(self, path: str) -> None:
        if not self.is_mixed:
            return
        filler = f"{counted(self.blank, 'last row')} with an action and a reward of zero"
        if self.after_termination:
            filler = f"{counted(self.after_termination, 'last row')} after a discount of 0"
        real = f"{self.rewarded:,} with a reward"
        if not self.rewarded:
            real = f"{self.acting:,} with an action"
        raise undecided(path, f"it has {filler}, as filler would be, and {real}")


def undecided(path: str, evidence: str) -> ValueError:
    return ValueError(
        f"{path}: cannot tell whether the last row of an episode holds a real action: {evidence}. "
        'Pass last_rows="filler" if it holds only the final observation, or last_rows="real".'
    )


def has_value(nest: Any, count: int) -> Array:
    """Which of `count` rows have a value that is neither zero, empty nor NaN."""
    found = np.zeros(count, bool)
    for _, leaf in nests.walk(nest):
        is_set = leaf.astype(bool) & (leaf == leaf)
        found |= is_set if leaf.ndim == 1 else is_set.any(axis=tuple(range(1, leaf.ndim)))
    return found
