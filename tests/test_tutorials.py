"""The tutorials learn, and are stored with outputs that are fit to publish."""

import re
from pathlib import Path

import nbformat
import pytest

from notebooks.refresh import TUTORIALS, execute

EXAMPLES = Path(__file__).parent.parent / "examples"
# By how much each trained policy must beat random play, in its own task's score.
LEAST_GAINS = {
    "1-several-agents-online": 3,  # Four standard errors of the difference.
    "2-imitation-from-a-large-dataset": 70,
    "3-moving-off-reverb": 50,
}
ABSOLUTE_PATH = re.compile(r"(?<![\w.])/\w+/|\b[A-Z]:\\")
LOG_LINE = re.compile(r"^(WARNING|[IWE]\d{4} )", re.MULTILINE)

each_tutorial = pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(notebook):
    return "\n".join(
        output.text if output.output_type == "stream" else output.data["text/plain"]
        for output in outputs(notebook)
    )


def gain(text):
    scores = dict(re.findall(r"^(random|trained): (-?[\d.]+)", text, re.MULTILINE))
    return float(scores["trained"]) - float(scores["random"])


def check_results(path, notebook):
    assert gain(printed(notebook)) > LEAST_GAINS[path.stem]
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.slow
@each_tutorial
def test_a_tutorial_learns_and_draws_its_plot(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # A reader's kernel has neither of these.
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)
    check_results(path, execute(path))


@each_tutorial
def test_a_stored_tutorial_shows_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert [cell.metadata for cell in code if cell.metadata] == []
    assert [output for output in outputs(notebook) if output.output_type == "error"] == []
    assert [output for output in outputs(notebook) if output.get("name") == "stderr"] == []
    assert ABSOLUTE_PATH.findall(printed(notebook)) == []
    assert LOG_LINE.findall(printed(notebook)) == []
    check_results(path, notebook)


@pytest.mark.slow
def test_the_turn_based_example_learns(tmp_path, run_forked):
    assert gain(run_forked(tmp_path, EXAMPLES / "turn_based_dqn.py", "--rounds", "30")) > 0.4


@pytest.mark.slow
def test_the_atari_example_trains_on_prioritised_stacks(tmp_path, run_forked):
    text = run_forked(tmp_path, EXAMPLES / "atari_replay.py", "--updates", "20")
    assert "20 updates from 480 stored frames" in text
    assert "a stack has the shape (80, 80, 4)" in text
    assert float(re.search(r"importance weight is (\S+)", text)[1]) < 1
