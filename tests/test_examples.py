"""The on-policy examples learn, and go on from their checkpoints."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
STEPS_A_ROUND = 1024

pytestmark = pytest.mark.slow


def steps(verb, printed):
    return [int(step) for step in re.findall(rf"{verb} at step (\d+)", printed)]


def standard_errors(printed):
    return float(re.search(r"difference: (\S+) standard errors", printed)[1])


def test_recurrent_mappo_learns_and_resumes(tmp_path, run_forked):
    script = EXAMPLES / "recurrent_mappo.py"
    first = run_forked(tmp_path, script, "--seed", "2", "--rounds", "15", "--episodes", "2")
    assert steps("resuming", first) == []
    assert steps("saved", first) == [10 * STEPS_A_ROUND, 15 * STEPS_A_ROUND]

    # One round does not beat random, so the weights must come from the checkpoint.
    second = run_forked(tmp_path, script, "--seed", "2", "--rounds", "16", "--episodes", "96")
    assert steps("resuming", second) == [15 * STEPS_A_ROUND]
    assert steps("saved", second) == [16 * STEPS_A_ROUND]
    assert standard_errors(second) > 3


def test_self_play_learns_and_resumes(tmp_path, run_forked):
    script = EXAMPLES / "self_play.py"
    first = run_forked(tmp_path, script, "--rounds", "10")
    assert steps("resuming", first) == []
    assert steps("saved", first) == [10 * STEPS_A_ROUND]

    second = run_forked(tmp_path, script, "--rounds", "11")
    assert steps("resuming", second) == [10 * STEPS_A_ROUND]
    assert steps("saved", second) == [11 * STEPS_A_ROUND]
    assert standard_errors(second) > 8  # An untrained network can reach 3.
