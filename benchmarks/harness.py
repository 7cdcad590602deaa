"""Runs cases: one process for each contestant, and short rounds taken in turn."""

import contextlib
import math
import os
import pickle
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks import venvs
from benchmarks.case import Case, Entry
from benchmarks.work import Delivery

PATIENCE_SECONDS = 300
AMOUNT_TOLERANCE = 0.02


class ContestantError(Exception):
    """A contestant raised, died or hung."""


@dataclass
class Result:
    """One entry's value in each round, or why there is none."""

    values: list[float] = field(default_factory=list)
    delivery: Delivery | None = None
    error: str | None = None


Results = dict[str, Result]


class Worker:
    """The harness's end of a `benchmarks.worker` process."""

    def __init__(self, entry: Entry) -> None:
        self._log = venvs.OUTPUT / "logs" / f"{entry.contestant}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [venvs.python(entry.venv), "-m", "benchmarks.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=venvs.ROOT,
                env=venvs.variables(entry.venv),
            )

    def ask(self, *request: object):
        try:
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
            if not select.select([self._process.stdout], [], [], PATIENCE_SECONDS)[0]:
                self._process.kill()
                raise ContestantError(f"No answer in {PATIENCE_SECONDS} s; see {self._log}")
            answer, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise ContestantError(f"The process ended; see {self._log}") from None
        if error:
            raise ContestantError(error)
        return answer

    def close(self) -> None:
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            print(f"A contestant did not exit and was killed; see {self._log}", file=sys.stderr)
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def _recording_failure(result: Result):
    try:
        yield
    except ContestantError as error:
        result.error = str(error)


def _check_deliveries(case: Case, results: Results) -> None:
    """Fails entries that deliver another amount than the first peer, and unsound ones of ours."""
    checked = [e for e in (*case.peers, *case.ours) if results[e.name].delivery]
    for entry in checked:
        result, expected = results[entry.name], results[checked[0].name].delivery.amount
        amount, sound = result.delivery
        if not math.isclose(amount, expected, rel_tol=AMOUNT_TOLERANCE):
            result.error = f"Delivered {amount:g}, but {checked[0].name} delivered {expected:g}."
        elif entry in case.ours and sound < 1:
            result.error = f"{1 - sound:.1%} of the items leave their episode."


def _run_case(case: Case, workers: dict[str, Worker], rounds: int, seconds: float) -> Results:
    results = {entry.name: Result() for entry in case.entries}

    def build(contestant: str) -> None:
        for entry in case.entries:
            if entry.contestant == contestant:
                with _recording_failure(results[entry.name]):
                    request = "build", entry.name, entry.function, entry.options
                    results[entry.name].delivery = workers[contestant].ask(*request)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, workers))
    _check_deliveries(case, results)
    for index in range(max(1, math.ceil(rounds / case.round_length))):
        for entry in case.entries[:: -1 if index % 2 else 1]:
            result = results[entry.name]
            if not result.error:
                with _recording_failure(result):
                    request = "measure", entry.name, seconds * case.round_length
                    result.values.append(workers[entry.contestant].ask(*request))
    for entry in case.entries:
        with _recording_failure(results[entry.name]):
            workers[entry.contestant].ask("release")
    return results


def run(cases: list[Case], rounds: int, seconds: float) -> list[tuple[Case, Results]]:
    """Runs cases that share their contestants' processes, and so their filled buffers."""
    with contextlib.ExitStack() as stack:
        entries = {entry.contestant: entry for case in cases for entry in case.entries}
        workers = {
            name: stack.enter_context(contextlib.closing(Worker(entry)))
            for name, entry in entries.items()
        }
        return [(case, _run_case(case, workers, rounds, seconds)) for case in cases]
