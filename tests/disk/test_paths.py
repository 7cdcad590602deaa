"""Paths as users write them, and installs as they have them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trajectory_tools as tt
from tests.faults import numbered, observed, rows_of
from tests.twin import episode, stack

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "work [1]"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work [1]")
    return tmp_path / "home"


@pytest.mark.parametrize("format", ["tfrecord", "rlds", "minari"])
@pytest.mark.parametrize("name", ["run.spec", "data", "c [1]", "a.json/", "x.tfrecord", "{0}%s*?"])
def test_any_name_is_read_back(name, format):
    tt.export(numbered(10), f"runs/{name}", format=format)
    for path in (f"runs/{name}", "runs", "runs/*", "."):
        assert observed(path) == rows_of(10)


@pytest.mark.parametrize("place", ["", "ram://{}/"])
def test_a_glob_takes_the_folders_that_exist_literally(place, tmp_path):
    root = place.format(tmp_path)
    tt.export(numbered(10), f"{root}c [1]")
    tt.export(numbered(20), f"{root}c 1")
    assert observed(f"{root}c [1]/*/*.tfrecord") == rows_of(10)


def test_what_two_paths_lead_to_is_read_once():
    tt.export(numbered(10), "runs/3")
    Path("runs/latest").symlink_to("3")
    Path("runs/loop").symlink_to(".")
    assert observed(["runs", "runs/latest/agent", "runs/*/agent/*"]) == rows_of(10)


def test_links_lead_where_the_system_says():
    tt.export(numbered(10), "far/run")
    Path("link").symlink_to("far/run")
    assert observed("link/../run") == rows_of(10)
    numbered(10).save("far/replay.zip")
    Path("far/replay.zip").chmod(0o600)
    Path("latest.zip").symlink_to("far/replay.zip")
    numbered(20, 30).save("latest.zip")
    (buffer := numbered()).restore("far/replay.zip")
    assert (len(buffer), Path("far/replay.zip").stat().st_mode & 0o777) == (6, 0o600)


def test_the_home_folder_and_urls_never_become_local_names(home, tmp_path):
    for place in ("~", f"file://{home}/f", f"ram://{tmp_path}"):
        numbered(10).save(f"{place}/replay.zip")
        (buffer := numbered()).restore(f"{place}/replay.zip")
        tt.export(buffer, f"{place}/run")
        assert observed(f"{place}/run") == rows_of(10)
    on_disk = numbered(10, directory="~/rows")
    for attempt, message in (
        (lambda: on_disk.save(Path("ram://bucket/replay.zip")), "lost a slash"),
        (lambda: numbered(directory="ram://bucket"), "local file system"),
        (lambda: tt.export(on_disk, "ram://bucket", format="rlds"), "local file system"),
        (lambda: tt.export(on_disk, ""), "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    with pytest.raises(OSError, match="unknown"):
        on_disk.save("unknown://bucket/replay.zip")
    assert sorted(os.listdir(home)) == ["f", "replay.zip", "rows", "run"]
    assert not os.listdir()


def test_a_change_of_folder_moves_nothing(home):
    start, buffers = Path.cwd(), tt.AgentBuffers(10, directory="rows")
    with tt.TFRecordWriter("run") as writer:
        os.chdir(home)
        writer.add_episode(rows := stack(episode(10, [1, 2], True)))
        buffers["late"].add_episode(rows)
    assert (sorted(os.listdir(start)), os.listdir(home)) == (["rows", "run"], [])


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, and a way to run code with it."""
    site = tmp_path / "site"
    package = site / "trajectory_tools"
    shutil.copytree(Path(tt.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def run(code, *prefix):
        dropped = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        command = [*prefix, sys.executable, "-B", "-c", code]
        done = subprocess.run(command, cwd=site, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return package, run


def test_a_read_only_install_and_home(installed, home):
    package, run = installed
    subprocess.run(["chmod", "-R", "a-w", package, home], check=True)
    obey_modes = ["setpriv", "--bounding-set", "-dac_override", "--inh-caps", "-dac_override"]
    code = (
        "import trajectory_tools as tt\n"
        "buffer = tt.ReplayBuffer()\n"
        "buffer.add_row({'x': 1.0})\n"
        "print(len(buffer), tt.__file__)"
    )
    try:
        printed = run(code, *(obey_modes if os.getuid() == 0 else ()))
    finally:
        subprocess.run(["chmod", "-R", "u+w", package, home], check=True)
    assert printed == ["1", str(package / "__init__.py")]
    assert not list(package.rglob("*.nbi"))


def test_an_upgrade_never_runs_a_cached_kernel(installed):
    package, run = installed
    (package / "trial.py").write_text(
        "from trajectory_tools.constant import VALUE\n"
        "from trajectory_tools.store.native import kernel\n"
        "@kernel\n"
        "def value():\n"
        "    return VALUE\n"
    )
    code = "from trajectory_tools.trial import value; print(value(), len(value.stats.cache_hits))"
    printed = []
    for constant in (1, 1, 2):
        (package / "constant.py").write_text(f"VALUE = {constant}")
        printed.append(run(code))
    assert printed == [["1", "0"], ["1", "1"], ["2", "0"]]
