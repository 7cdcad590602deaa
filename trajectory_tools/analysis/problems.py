"""The faults that `check` looks for."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from trajectory_tools.formats.last_rows import has_value
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MID, STARTS, Block
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import step_fields

_ROUNDING = 1e-6
_NEARLY_ALL = 0.9
_CAUSES = {
    "step types": "The environment was reset in mid-episode, which views allow for; or rows were "
    "reordered, dropped or mislabelled. An episode runs FIRST, MID, ..., LAST.",
    "interleaved": "Several environments wrote into one stream. Add them as lanes of one batch.",
    "late rewards": "Rewards and discounts were taken from the step before each action. A row "
    "holds those of the step after it.",
    "final observation": "The boundary row was left out, so the last action of an episode that "
    "did not terminate has nothing to bootstrap from.",
    "not finite": "The environment or the policy diverged, or the value was never filled in.",
    "out of bounds": "The value was not clipped, or the spec is wrong.",
}
_STEP = np.dtype(
    [
        ("step_type", np.int64),
        ("next_step_type", np.int64),
        ("flags", np.uint8),
        ("episode", np.int64),
        ("has_reward", bool),
    ]
)


@dataclasses.dataclass(frozen=True)
class Problem:
    """One kind of fault that `tt.check` found. Printed, it says where and why.

    Attributes:
        agent: The agent whose rows have it.
        row: The first row that has it, counted from 0 in stream order.
        kind: "step types", "interleaved", "late rewards", "final observation", "not finite" or "out
            of bounds".
        found: What is wrong in that row, in words.
        count: How often it occurs.
    """

    agent: Hashable
    row: int
    kind: str
    found: str
    count: int = 1

    @property
    def cause(self) -> str:
        """The likely cause of this kind of fault, in words."""
        return _CAUSES[self.kind]

    def __str__(self) -> str:
        more = f" (and {self.count - 1:,} more)" if self.count > 1 else ""
        return (
            f"agent {self.agent!r}, row {self.row}{more}: {self.found}. Likely cause: {self.cause}"
        )

    __repr__ = __str__


def problems_of(found: Mapping[Hashable, Series]) -> list[Problem]:
    return [problem for agent in found for problem in _Inspection(agent).run(found[agent])]


class _Inspection:
    """Compares what the rows say with what the episode rule has made of them."""

    def __init__(self, agent: Hashable) -> None:
        self._agent, self._row = agent, 0
        self._found: dict[tuple[str, str], Problem] = {}
        self._rows = collections.Counter[int]()  # By step type.
        self._rewarded = collections.Counter[int]()

    def run(self, series: Series) -> list[Problem]:
        for chain in series.chains(whole_streams=True, as_written=True):
            row_before = np.zeros(0, _STEP)
            for block in chain:
                self._check_values(block)
                if isinstance(block.layout.spec, Trajectory):
                    steps = _steps(block)
                    self._check_rows(steps)
                    self._check_order(np.concatenate([row_before, steps]), -len(row_before))
                    row_before = steps[-1:]
                self._row += block.size
        return sorted(self._problems(), key=lambda problem: problem.row)

    def _note(self, kind: str, found: str, where: Array, offset: int = 0) -> None:
        if where.any():
            first = Problem(self._agent, self._row + offset + int(where.argmax()), kind, found, 0)
            problem = self._found.get((kind, found), first)
            count = problem.count + int(where.sum())
            self._found[kind, found] = dataclasses.replace(problem, count=count)

    def _check_values(self, block: Block) -> None:
        layout, acts = block.layout, block.row_info["flags"] & ACTS != 0
        for path, name, spec, leaf in zip(layout.paths, layout.names, layout.specs, block.leaves):
            if spec.dtype.kind not in "fiu" or not spec.size:
                continue
            part = path[0] if path else None
            if part == "discount" and spec.minimum is None:
                spec = Spec(spec.shape, spec.dtype, 0, 1)
            counts = acts if part in ("action", "policy_info") else np.True_
            # Log-probabilities of masked actions are rightly infinite, and so may be sensors.
            is_bad = (
                np.isnan(leaf) if part in ("observation", "policy_info") else ~np.isfinite(leaf)
            )
            self._note("not finite", f"field {name!r} is NaN or infinite", _rows(is_bad) & counts)
            if spec.minimum is not None:
                is_outside = _rows(_outside(leaf, spec)) & counts
                self._note("out of bounds", f"field {name!r} is out of bounds", is_outside)

    def _check_rows(self, steps: Array) -> None:
        step_type, flags = steps["step_type"], steps["flags"]
        legal = (FIRST, MID, LAST)
        is_legal = np.isin(step_type, legal) & np.isin(steps["next_step_type"], legal)
        self._note("step types", "a step type is not FIRST, MID or LAST", ~is_legal)
        is_real_end = flags & (ACTS | ENDS) == ACTS | ENDS
        self._note("final observation", "an episode has no final observation", is_real_end)
        is_late = (flags & (ACTS | STARTS) == 0) & steps["has_reward"]
        self._note("late rewards", "a boundary row holds a reward, stored one step late", is_late)
        for value in legal:
            self._rows[value] += int((step_type == value).sum())
            self._rewarded[value] += int((steps["has_reward"] & (step_type == value)).sum())

    def _check_order(self, steps: Array, offset: int) -> None:
        """`offset` is the first row's place in its block."""
        before, after = steps[:-1], steps[1:]
        # A driver knows when it cut an episode. Plain rows can only show it by starting another.
        counts = (before["episode"] < 0) | (before["episode"] == after["episode"])
        follows_last, is_first = before["step_type"] == LAST, after["step_type"] == FIRST
        restarts = counts & is_first & (before["flags"] & ENDS == 0)
        is_twice = restarts & (before["step_type"] == FIRST)
        is_lone_last = (after["step_type"] == LAST) & (after["flags"] & STARTS != 0)
        is_stray = counts & follows_last & ~is_first & ~is_lone_last
        is_denied = counts & ~follows_last & ~is_first
        is_denied &= before["next_step_type"] != after["step_type"]
        for kind, found, where in (
            ("interleaved", "two FIRST rows in a row, as when streams are interleaved", is_twice),
            ("step types", "FIRST follows a row that ends no episode", restarts & ~is_twice),
            ("step types", "the row after a LAST row is not FIRST", is_stray),
        ):
            self._note(kind, found, where, offset + 1)
        found = "next_step_type is not the next row's step_type"
        self._note("step types", found, is_denied, offset)

    def _problems(self) -> Iterator[Problem]:
        rows, rewarded = self._rows, self._rewarded
        is_dense = all(rewarded[value] > _NEARLY_ALL * rows[value] for value in (MID, LAST))
        is_shifted = is_dense and rows[FIRST] > 1 and not rewarded[FIRST]
        for problem in self._found.values():
            if is_shifted and problem.kind == "final observation":
                found = "every row has a reward except the FIRST ones: rewards are one step late"
                problem = dataclasses.replace(problem, kind="late rewards", found=found)
            yield problem


def _rows(flags: Array) -> Array:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))


def _outside(values: Array, spec: Spec) -> Array:
    low, high = np.asarray(spec.minimum, np.float64), np.asarray(spec.maximum, np.float64)
    slack = _ROUNDING if spec.dtype.kind == "f" else 0
    with np.errstate(invalid="ignore"):
        return np.asarray((values < low - slack * abs(low)) | (values > high + slack * abs(high)))


def _steps(block: Block) -> Array:
    steps = np.zeros(block.size, _STEP)
    steps["step_type"], steps["next_step_type"] = step_fields.step_types(block)
    steps["flags"], steps["episode"] = block.row_info["flags"], block.row_info["episode"]
    steps["has_reward"] = has_value(block.layout.unflatten(block.leaves).reward, block.size)
    return steps
