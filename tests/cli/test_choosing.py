"""The episodes that `convert` keeps."""

import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import trajectory_tools as tt
from tests.parts import numbers_in
from tests.twin import episode, stack
from trajectory_tools.cli.commands import app

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Episode n has n % 4 + 1 actions and the return -n. The open one, 10, has the highest."""
    buffer = tt.ReplayBuffer()
    for number in range(10):
        rows = stack(episode(100 * number, [-number] + [0] * (number % 4), True))
        metadata = {"success": number % 2 == 1, "task": "pick it up" if number < 3 else "1"}
        metadata |= {"seed": 2**60 + number, "goal": [number, 0]}
        if number > 7:
            metadata["noise"] = np.float32(0.1)
        buffer.add_episode(rows, metadata=metadata)
    buffer.add_batch(stack(episode(1000, [5, 5], True)[:1]))
    tt.export(buffer, path := tmp_path_factory.mktemp("source"))
    return path


def convert(source, folder, options):
    return CliRunner().invoke(app, ["convert", str(source), str(folder), *shlex.split(options)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--best 0.3", [0, 1, 2]),
        ("--min-length 4", [3, 7]),
        ("--where success=True --best 40%", [1, 3]),
        ("--where success=true --min-length 3", [3, 7]),
        ("--where success=1 --where 'task=pick it up'", [1]),
        ("--where success=false --where task=1", [4, 6, 8]),
        (f"--where seed={2**60 + 5}", [5]),
        ("--where metadata/noise=0.1", [8, 9]),
    ],
)
def test_convert_keeps_a_selection(options, expected, source, tmp_path):
    result = convert(source, tmp_path, options)
    assert f"Kept {len(expected)} of 11 episodes." in result.stdout
    assert numbers_in(tmp_path) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--best 10", "--best must be a share"),
        ("--where success", "NAME=VALUE"),
        ("--where sucess=1", "they have goal, noise, seed, success, task"),
        ("--where task=pick", "include 'pick it up', '1'"),
        ("--where goal=1", "single values"),
        ("--min-length 9", "none of the 11 episodes"),
    ],
)
def test_a_choice_that_cannot_be_met_writes_nothing(options, message, source, tmp_path):
    result = convert(source, tmp_path / "out", options)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_episodes_without_rewards_are_not_ranked(tmp_path):
    buffer = tt.ReplayBuffer()
    buffer.add_episode(stack(episode(0, [np.nan], True)))
    tt.export(buffer, tmp_path / "in")
    result = convert(tmp_path / "in", tmp_path / "out", "--best 0.5")
    assert result.exit_code == 2 and "reward of NaN" in result.stderr
