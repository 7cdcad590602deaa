"""Runs the tutorials and stores their outputs in place. Name some, or none for all."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

TUTORIALS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """Runs a tutorial in an empty folder, and keeps the outputs that a reader should see."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # TensorFlow's log and the progress bars go to stderr.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or TUTORIALS:
        print(f"Running {path.name}", flush=True)
        nbformat.write(execute(path), path)
