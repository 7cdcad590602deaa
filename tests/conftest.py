import gc
import os
from pathlib import Path

import pytest

import trajectory_tools  # noqa: F401  (selects tf-keras before any test imports TF-Agents)
from tests.forking import ForkServer

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
ROOT = Path(__file__).parent.parent
# These start first, so that no worker is left with a long file once the others are done.
LONGEST = [
    "test_docs.py",
    "test_tutorials.py",
    "test_commits.py",
    "test_ray.py",
    "test_resuming.py",
    "test_conformance.py",
    "test_distribute.py",
    "test_import_order.py",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    """Spares each garbage collection the walk through all that has been imported."""
    gc.collect()
    gc.freeze()


def skip_outside_ci(reason):
    (pytest.fail if os.getenv("CI") else pytest.skip)(reason)


def required(path, what):
    if not path.exists():
        skip_outside_ci(f"{what} is missing: {path}")
    return path


@pytest.fixture(scope="session")
def real_data():
    """Files that other people recorded. They are read in place, and are not part of the project."""
    return required(Path(os.getenv("REAL_DATA", ROOT.parent / "shared" / "data")), "The real data")


@pytest.fixture(scope="session")
def reference_python():
    return required(ROOT / ".venvs/reference/bin/python", "The environment that `make test` builds")


@pytest.fixture(scope="session")
def run_forked():
    """`run_forked(folder, script, *arguments)` returns what a Python script prints."""
    server = ForkServer()
    yield server.run
    server.close()


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests' indexes out of the user's cache."""
    os.environ["TRAJECTORY_TOOLS_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder
