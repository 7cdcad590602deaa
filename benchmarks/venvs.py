"""The Python that each contestant runs in. Missing environments are installed on first use."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "benchmarks"

REQUIREMENTS = {
    "cpprb": ["cpprb==11.0.0", "tensorflow==2.22.1"],
    "flashbax": ["flashbax==0.1.3", "jax==0.12.2"],
    "grain": [
        "grain==0.2.19",
        "opencv-python-headless==5.1.0.95",
        "simplejpeg==1.10.1",
        "tfrecord==1.14.6",
    ],
    "torchrl": ["torch==2.16.0", "torchrl==0.15.1", "zstandard==0.26.0"],
}
# cpprb does not build on the newest Python. The variable lets pyenv look past .python-version.
OLDER_PYTHONS = {"cpprb": ["env", "PYENV_VERSION=3.11", "python3.11"]}


def python(name: str | None) -> str:
    """The interpreter of `.venvs/<name>`, or the running one for None."""
    if name is None:
        return sys.executable
    folder = ROOT / ".venvs" / name
    interpreter, ready = folder / "bin" / "python", folder / "ready"
    if name == "reference":
        # The tests share this environment, so the Makefile defines it.
        _run("make", "--silent", ready.relative_to(ROOT))
    elif not ready.exists() or ready.read_text().split() != REQUIREMENTS[name]:
        print(f"Installing {folder}", file=sys.stderr)
        _run(*OLDER_PYTHONS.get(name, [sys.executable]), "-m", "venv", folder)
        _run(interpreter, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name])
        ready.write_text("\n".join(REQUIREMENTS[name]))
    return str(interpreter)


def variables(name: str | None) -> dict[str, str]:
    """Keeps every contestant on the CPU, and TF-Agents on Keras 2."""
    # The reference TensorFlow comes with Keras 2, and fails if told to look for a legacy one.
    legacy = "1" if name is None else "0"
    cpu_only = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return os.environ | cpu_only | {"TF_USE_LEGACY_KERAS": legacy}


def _run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
