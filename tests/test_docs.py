"""Runs every code block of the manual, and the demo, at a small size."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(python|bash|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
# These get a new interpreter, since between them they have each order of imports.
FRESH = ["README.md", "large-datasets.md", "migrating.md", "scaling-out.md"]


def run(folder, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, run_forked):
    blocks = BLOCK.findall(page.read_text())
    for language, code in blocks:
        if language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)
    for language, command in (("python", [sys.executable]), ("bash", ["bash", "-e"])):
        if script := "\n".join(code for own, code in blocks if own == language):
            (tmp_path / "page").write_text(script)
            if language == "python" and page.name not in FRESH:
                run_forked(tmp_path, "page")
            else:
                run(tmp_path, *command, "page")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_links_of_a_page_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_demo_runs(tmp_path):
    printed = run(tmp_path, sys.executable, ROOT / "examples/demo.py", "--rounds", "3")
    assert len(re.findall(r"(random|trained|cloned) +-\d+", printed)) == 3
    assert (tmp_path / "build/demo/returns.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("script", "options"),
    [("hindsight", "--bits 12 --rounds 50"), ("chunked_imitation", "--episodes 200 --steps 500")],
)
def test_an_example_learns(script, options, tmp_path, run_forked):
    printed = run_forked(tmp_path, ROOT / f"examples/{script}.py", *options.split())
    without, learnt = map(int, re.findall(r"(\d+)% of goals", printed))
    assert without < 20 and learnt > 70
