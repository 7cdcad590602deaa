import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import trajectory_tools as tt
from tests.versions import needs_keras_3
from trajectory_tools import collectors, datasets
from trajectory_tools.cli.commands import app

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "trajectory_tools.cli"]
AWKWARD = "[red]$x^$\x1b[2J/../b"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status > 1 else result.stdout


def inspected(path):
    return json.loads(run(f"inspect {path} --json"), parse_constant=pytest.fail)


def actions(path, agent="agent"):
    (chain,) = tt.Files(path).series[agent].chains(True)
    rows = [block.layout.unflatten(block.leaves) for block in chain]
    return {int(action) for own in rows for action in own.action[own.step_type != 2]}


def keras_file(path, best, inputs=4, module="keras"):
    keras = __import__(module)
    model = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(len(best))])
    model.set_weights([np.zeros((inputs, len(best))), np.array(best)])
    model.save(path)


def awkward():
    from tests.toys import Shifts

    return Shifts({AWKWARD: (0, 3), ("late", 1): (1, 3)})


def nan_rewards():
    import gymnasium

    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: np.nan)


def test_help_and_dry_runs_do_without_tensorflow():
    code = (
        "import sys; from trajectory_tools.cli.commands import app\n"
        "for line in '--help', 'collect x -o y --steps 1 --dry-run':\n"
        "    app(line.split(), standalone_mode=False)\n"
        "assert not {'tensorflow', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_terminal_shows_only_the_bar_and_ctrl_c_leaves_sound_data():
    Path("mine.py").write_text(
        "import os, gymnasium, pygame\n"
        "def make():\n"
        "    os.write(2, b'native noise')\n"
        "    return gymnasium.make('CartPole-v0')"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    line = "collect mine:make --steps 1e9 --out run --num-envs 2 --workers 1"
    process = subprocess.Popen(
        [*COMMAND, *line.split()],
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    try:
        shown = b""
        while shown.count(b"Collecting") < 3:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        assert process.wait() == 130
    finally:
        process.kill()
        os.close(ours)
    lines = [line for line in shown.decode().splitlines() if line and "Collecting" not in line]
    assert lines == ["Interrupted. The steps so far are in run."]
    assert run("check run") == "No problems found.\n"


def test_an_appended_run_plays_new_episodes_although_it_has_the_same_seed():
    for option in ("", "--append"):
        run(f"collect CartPole-v1 --episodes 3 --seed 5 --out run {option}")
    (rows,) = datasets.rows("run", 1000).as_numpy_iterator()
    assert len(np.unique(rows.observation[rows.step_type == 0], axis=0)) == 6


def test_existing_data_is_refused_appended_to_or_replaced():
    line = "collect CartPole-v1 --episodes 3 --out run"
    run(line)
    assert "--append" in run(line, 2)
    run(f"{line} --append --compression gzip")
    assert "cannot append" in run("collect Acrobot-v1 --steps 5 --out run --append", 2)
    keras_file("wrong.keras", [0, 1, 2])
    run(f"{line} --overwrite --policy critic:wrong.keras", 2)
    found = inspected("run")
    first, second = found["metadata"]["runs"]
    assert found["episodes"] == 6 and first["seed"] != second["seed"]
    assert "tensorflow" in first["versions"]
    run(f"{line} --overwrite")
    found = inspected("run")
    assert found["episodes"] == 3 and len(found["metadata"]["runs"]) == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("CartPol-v1", "CartPol"),
        ("nowhere:make --workers 1", "nowhere"),
        ("CartPole-v1 -e colour=1", "colour"),
        ("CartPole-v1 --policy gone.keras", "gone.keras"),
        ("CartPole-v1 --policy .", "PolicySaver"),
        ("CartPole-v1 --policy bob=random", "bob"),
        ("CartPole-v1 --num-envs 0", "num_envs"),
        ("CartPole-v1 --epsilon 2", "epsilon"),
        ("CartPole-v1 -p unused=1", "unused"),
        ("gone.yaml", "gone.yaml"),
    ],
)
def test_a_bad_run_is_one_message_and_leaves_nothing(line, named):
    message = run(f"collect {line} --steps 5 --out deep/run", 2)
    assert named in message and "Traceback" not in message and not os.listdir()


def test_debug_shows_the_traceback():
    assert "Traceback" in run("inspect nothing --debug", 2)


@pytest.mark.parametrize("module", ["keras", pytest.param("tf_keras", marks=needs_keras_3)])
def test_keras_policies(module):
    keras_file("lr=1.keras", [0.0, 0.1], module=module)
    for options, expected in {
        "--policy critic:lr=1.keras": {1},
        "--policy agent=critic:lr=1.keras --epsilon 1": {0, 1},
        "--policy actor:lr=1.keras": {0, 1},
        "--policy actor:lr=1.keras --deterministic": {1},
    }.items():
        run(f"collect CartPole-v1 --steps 40 --out run --overwrite {options}")
        assert actions("run") == expected


def test_a_keras_3_file_beside_keras_2_says_what_to_install(monkeypatch):
    keras_file("old.keras", [0.0, 0.1])
    with zipfile.ZipFile("old.keras") as old, zipfile.ZipFile("new.keras", "w") as new:
        new.writestr("model.weights.h5", old.read("model.weights.h5"))
        new.writestr("metadata.json", '{"keras_version": "3.1.0"}')
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.15.0")
    assert "TensorFlow 2.16" in run("collect CartPole-v1 --steps 5 -o run --policy new.keras", 2)


def test_keras_files_that_hold_code_are_refused():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x[:, :2])])
    for name in ("code.keras", "code.h5"):
        model.save(name)
        assert "safe mode" in run(f"collect CartPole-v1 --steps 5 -o run --policy {name}", 2)
    assert not Path("run").exists()


def test_a_saved_model():
    from tf_agents.policies import fixed_policy, policy_saver

    env = collectors.make_env("CartPole-v1")
    policy = fixed_policy.FixedPolicy(np.int64(1), env.time_step_spec(), env.action_spec())
    policy_saver.PolicySaver(policy).save("saved")
    run("collect CartPole-v1 --steps 20 --out run --policy saved")
    assert actions("run") == {1}
    assert "does not take this environment" in run(
        "collect Acrobot-v1 --steps 20 --out other --policy saved", 2
    )
    assert not Path("other").exists()


def test_a_config_as_people_save_it():
    text = "env: CartPole-v1\nsteps: 1e5\nout: données-${param:tag,a}\nseed: ${param:seed}\n"
    Path("run.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    found = json.loads(run("collect run.yaml -p seed=3 --dry-run"))
    assert (found["steps"], found["out"], found["seed"]) == (100_000, "données-a", 3)
    found = json.loads(run("collect run.yaml -p seed=3 --episodes 2 --dry-run"))
    assert (found["steps"], found["episodes"]) == (None, 2)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("seed: ${param:lucky}", "'lucky' is not set"),
        ("seed: ${oc.env:TT_UNSET}", "'TT_UNSET' is not set"),
        ("seed: ${other}", "other"),
        ("sede: 1", "'sede'. Did you mean 'seed'"),
        ("steps: 6", "duplicate key steps"),
        ("env_args: {a: 1, a: 2}", "duplicate key a"),
        ("seed: 1.5", "seed must be a whole number"),
        ("policy:", "policy must be text"),
        ("seed: [", "line"),
        ("env_args:\n\ta: 1", "line 5, column 1. Look there for a tab"),
    ],
)
def test_a_bad_config_names_its_fault(text, named):
    Path("run.yaml").write_text(f"env: CartPole-v1\nout: run\nsteps: 5\n{text}\n")
    assert named in run("collect run.yaml", 2)


def test_values_of_variables_are_used_and_never_saved(monkeypatch):
    monkeypatch.setenv("TT_TOKEN", "hunter2")
    monkeypatch.setenv("TT_SEED", "987654")
    Path("needy.py").write_text(
        "import gymnasium\n"
        "def make(url, again, nested, copy, plain, extra):\n"
        "    assert again == url == 'a/hunter2' and copy == nested == {'keys': ['hunter2']}\n"
        "    return gymnasium.make('CartPole-v1')"
    )
    Path("run.yaml").write_text(
        "env: needy:make\nsteps: 5\nout: run\nseed: ${oc.env:TT_SEED}\nenv_args:\n"
        "  url: a/${oc.env:TT_TOKEN}\n  again: ${.url}\n  copy: ${.nested}\n"
        "  nested:\n    keys:\n      - ${param:key,${oc.env:TT_TOKEN}}\n"
        "  plain: ${oc.env:TT_UNSET,7}\n"
    )
    run("collect run.yaml -e extra=1")
    saved = Path("run/manifest.json").read_text()
    assert "hunter2" not in saved and "987654" not in saved
    arguments = inspected("run")["metadata"]["runs"][0]["settings"]["env_args"]
    assert (arguments["url"], arguments["plain"]) == ("a/${oc.env:TT_TOKEN}", 7)


def test_check_tells_problems_from_failure_and_json_has_no_nan():
    run(f"collect {__name__}:nan_rewards --episodes 2 --out run")
    assert "NaN" in run("check run", 1)
    assert inspected("run")["agents"][0]["return"]["mean"] is None
    (shard,) = Path("run/agent").glob("*.tfrecord")
    shard.write_bytes(shard.read_bytes()[:-20])
    assert "--salvage" in run("check run", 2)
    assert inspected("run --salvage")["agents"][0]["partial_episodes"] == 1


def test_names_stay_text():
    shown = run(f"collect {__name__}:awkward --episodes 2 --out run") + run("inspect run")
    assert "\x1b" not in shown and shown.count(r"[red]$x^$\x1b[2J/../b") >= 2
    assert AWKWARD in [own["name"] for own in inspected("run")["agents"]]
    run(f"plot run --kind window --agent {shlex.quote(AWKWARD)} --out pictures")
    run("plot run --kind timeline --out pictures/t.svg")
    assert [path.is_file() for path in Path("pictures").iterdir()] == [True, True]
    assert "--fps" in run("plot run --fps 3", 2)


@pytest.mark.parametrize("format", ["tfrecord", "rlds", "minari"])
def test_convert_there_and_back(format):
    pytest.importorskip(f"trajectory_tools.formats.{format}")
    run("collect CartPole-v1 --episodes 3 --out run")
    run(f"convert run there --to {format}")
    assert "--overwrite" in run(f"convert run there --to {format}", 2)
    run("convert there back")
    before, *after = (inspected(path)["agents"][0] for path in ("run", "there", "back"))
    for key in ("steps", "episodes", "terminated", "return"):
        assert [own[key] for own in after] == [pytest.approx(before[key])] * 2


@pytest.mark.parametrize("command", ["inspect", "check"])
def test_our_files_are_read_without_tensorflow(command):
    run("collect CartPole-v1 --steps 50 --out run")
    words = [sys.executable, "-X", "importtime", *COMMAND[1:], command, "run", "--debug"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout == run(f"{command} run")
    assert "numba" in done.stderr and " tensorflow." not in done.stderr
