import os
from pathlib import Path

import pytest

import trajectory_tools  # noqa: F401  (selects tf-keras before any test imports TF-Agents)

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
ROOT = Path(__file__).parent.parent


def required(path, what):
    if not path.exists():
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"{what} is missing: {path}")
    return path


@pytest.fixture(scope="session")
def real_data():
    """Files that other people recorded. They are read in place, and are not part of the project."""
    return required(Path(os.getenv("REAL_DATA", ROOT.parent / "shared" / "data")), "The real data")


@pytest.fixture(scope="session")
def reference_python():
    return required(ROOT / ".venvs/reference/bin/python", "The environment that `make test` builds")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests' indexes out of the user's cache."""
    os.environ["TRAJECTORY_TOOLS_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder
