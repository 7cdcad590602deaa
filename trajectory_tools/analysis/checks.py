"""`check`: finds what silently ruins training."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from trajectory_tools.formats.series import Series
from trajectory_tools.schema.rows import ACTS, BREAK, ENDS, FIRST, JOINT, LAST, MID, STARTS, Block
from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.sources.sources import Source, series_of

_ROUNDING = 1e-6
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


@dataclasses.dataclass(frozen=True)
class Problem:
    """One kind of fault, where it first occurs. Rows count from 0, in stream order."""

    agent: Hashable
    row: int
    kind: str
    found: str
    count: int = 1

    @property
    def cause(self) -> str:
        return _CAUSES[self.kind]

    def __str__(self) -> str:
        more = f" (and {self.count - 1:,} more)" if self.count > 1 else ""
        return (
            f"agent {self.agent!r}, row {self.row}{more}: {self.found}. Likely cause: {self.cause}"
        )

    __repr__ = __str__


def check(source: Source, **options: Any) -> list[Problem]:
    """The problems of a buffer or of files; none if the data is sound. `options` are of `Files`."""
    return [
        problem
        for agent, series in series_of(source, **options).items()
        if agent is not JOINT
        for problem in _Inspection(agent).run(series)
    ]


_STEP = np.dtype(
    [
        ("kind", np.int64),
        ("next", np.int64),
        ("flags", np.uint8),
        ("episode", np.int64),
        ("earns", bool),
    ]
)


class _Inspection:
    def __init__(self, agent: Hashable) -> None:
        self._agent, self._row = agent, 0
        self._found: dict[tuple[str, str], Problem] = {}
        self._rows = dict.fromkeys((FIRST, MID, LAST), 0)
        self._earning = dict.fromkeys((FIRST, MID, LAST), 0)

    def run(self, series: Series) -> list[Problem]:
        for chain in series.chains(whole_streams=True, repair=False):
            before = np.zeros(0, _STEP)
            for block in (block for block in chain if len(block.marks)):
                self._values(block)
                if isinstance(block.layout.spec, Trajectory):
                    steps = np.concatenate([before, _steps(block)])
                    self._order(steps, len(before))
                    before = steps[-1:]
                self._row += len(block.marks)
        return sorted(self._verdicts(), key=lambda problem: problem.row)

    def _note(self, kind: str, found: str, where: Array, offset: int = 0) -> None:
        if where.any():
            first = Problem(self._agent, self._row + offset + int(where.argmax()), kind, found, 0)
            problem = self._found.get((kind, found), first)
            count = problem.count + int(where.sum())
            self._found[kind, found] = dataclasses.replace(problem, count=count)

    def _values(self, block: Block) -> None:
        acts = (block.marks["flags"] & ACTS != 0) | (block.marks["flags"] & ENDS == 0)
        for path, name, spec, leaf in zip(
            block.layout.paths, block.layout.names, block.layout.specs, block.leaves
        ):
            if spec.dtype.kind not in "fiu" or not spec.size:
                continue
            part = path[0] if path else None
            if part == "discount" and spec.minimum is None:
                spec = Spec(spec.shape, spec.dtype, 0, 1)
            counts = acts if part in ("action", "policy_info") else np.True_
            # Log-probabilities of masked actions are rightly infinite, and so may be sensors.
            bad = np.isnan(leaf) if part in ("observation", "policy_info") else ~np.isfinite(leaf)
            self._note("not finite", f"field {name!r} is NaN or infinite", _rows(bad) & counts)
            if spec.minimum is not None:
                low, high = (
                    np.asarray(bound, np.float64) for bound in (spec.minimum, spec.maximum)
                )
                slack = _ROUNDING * (spec.dtype.kind == "f")
                with np.errstate(invalid="ignore"):
                    outside = (leaf < low - slack * abs(low)) | (leaf > high + slack * abs(high))
                self._note(
                    "out of bounds", f"field {name!r} is out of bounds", _rows(outside) & counts
                )

    def _order(self, steps: Array, carried: int) -> None:
        own = steps[carried:]
        known = np.isin(own["kind"], (FIRST, MID, LAST)) & np.isin(own["next"], (FIRST, MID, LAST))
        self._note("step types", "a step type is not FIRST, MID or LAST", ~known)
        real_end = own["flags"] & (ACTS | ENDS) == ACTS | ENDS
        self._note("final observation", "an episode has no final observation", real_end)
        lone = own["flags"] & STARTS != 0
        late = (own["kind"] == LAST) & ~real_end & ~lone & own["earns"]
        self._note("late rewards", "a boundary row holds a reward, stored one step late", late)
        for kind in self._rows:
            self._rows[kind] += int((own["kind"] == kind).sum())
            self._earning[kind] += int((own["earns"] & (own["kind"] == kind)).sum())

        a, b, offset = steps[:-1], steps[1:], 1 - carried
        over, fresh = a["kind"] == LAST, b["flags"] & STARTS != 0
        # A driver knows when it cut an episode. Plain rows can only show it by starting another.
        numbered = (a["episode"] >= 0) & (a["episode"] != b["episode"])
        restored = (b["flags"] & BREAK != 0) & (b["kind"] != FIRST)
        joined = ~numbered & ~restored
        restarts = joined & (b["kind"] == FIRST) & ~over & (a["flags"] & ENDS == 0)
        twice = restarts & (a["kind"] == FIRST)
        self._note(
            "interleaved", "two FIRST rows in a row, as when streams are interleaved", twice, offset
        )
        self._note(
            "step types", "FIRST follows a row that ends no episode", restarts & ~twice, offset
        )
        stray = joined & over & ((b["kind"] == MID) | ((b["kind"] == LAST) & ~fresh))
        self._note("step types", "the row after a LAST row is not FIRST", stray, offset)
        wrong = joined & ~over & (b["kind"] != FIRST) & (a["next"] != b["kind"])
        self._note(
            "step types", "next_step_type is not the next row's step_type", wrong, offset - 1
        )

    def _verdicts(self) -> Iterator[Problem]:
        rows, earning = self._rows, self._earning
        dense = earning[MID] > 0.9 * rows[MID] and earning[LAST] > 0.9 * rows[LAST]
        shifted = dense and rows[FIRST] > 1 and not earning[FIRST]
        for problem in self._found.values():
            if shifted and problem.kind == "final observation":
                found = "every row has a reward except the FIRST ones: rewards are one step late"
                problem = dataclasses.replace(problem, kind="late rewards", found=found)
            yield problem


def _rows(flags: Array) -> Any:
    return flags.reshape(len(flags), -1).any(axis=1)


def _steps(block: Block) -> Array:
    rows = block.layout.unflatten(block.leaves)
    steps = np.zeros(len(block.marks), _STEP)
    steps["kind"], steps["next"] = rows.step_type, rows.next_step_type
    steps["flags"], steps["episode"] = block.marks["flags"], block.marks["episode"]
    for i in block.layout.under("reward"):
        steps["earns"] |= _rows(np.nan_to_num(block.leaves[i]) != 0)
    return steps
