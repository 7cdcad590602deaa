"""A GPU machine without CUDA's compiler. There is no GPU here, so its errors are injected."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.twin import assert_same, whole
from trajectory_tools import collectors
from trajectory_tools.bridge import internals
from trajectory_tools.collectors.policies import toolchain

NO_LIBDEVICE = tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")
NO_GPU_KERNEL = tf.errors.UnknownError(None, None, "JIT compilation failed.")
XLA_ERRORS = [
    NO_LIBDEVICE,
    tf.errors.NotFoundError(None, None, "Couldn't find a suitable version of ptxas"),
    tf.errors.UnavailableError(None, None, "No PTX compilation provider is available."),
]


def inject(monkeypatch, **errors):
    """Fails the calls of each way that is named, and returns the list of the ways tried."""
    direct_call, tried = internals.direct_call, []

    def failing(function, unwanted):
        if function.function_def.attr["_XlaMustCompile"].b:
            way = "xla"
        else:
            way = "cpu" if "CPU" in function.outputs[0].op.inputs[0].device else "gpu"
        tried.append(way)

        def fail(_):
            raise errors[way]

        return fail if way in errors else direct_call(function, unwanted)

    monkeypatch.setattr(internals, "direct_call", failing)
    return tried


@pytest.fixture(scope="module")
def policy():
    return collectors.Actor(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))


def rows(policy, **options):
    buffers = tt.AgentBuffers(100)
    collectors.MultiAgentDriver("CartPole-v1", policy, buffers, seed=0, **options).run(steps=40)
    steps = whole(buffers, tt.Steps())[0]
    return steps._replace(policy_info=())  # XLA may round a log-probability in another way.


@pytest.fixture(scope="module")
def expected(policy):
    found = rows(policy, jit_compile=True)
    assert set(np.ravel(found.action)) == {0, 1}
    return found


@pytest.mark.parametrize("error", XLA_ERRORS, ids=lambda error: type(error).__name__)
def test_the_same_rows_come_without_xla(error, policy, expected, monkeypatch):
    tried = inject(monkeypatch, xla=error)
    with pytest.warns(UserWarning, match=f"without XLA.*{error.message}"):
        assert_same(rows(policy), expected)
    assert tried == ["xla", "gpu"]


def test_the_same_rows_come_from_the_cpu(policy, expected, monkeypatch):
    tried = inject(monkeypatch, xla=NO_LIBDEVICE, gpu=NO_GPU_KERNEL)
    with pytest.warns(UserWarning, match="without XLA"), pytest.warns(match="on the CPU"):
        assert_same(rows(policy), expected)
    assert tried == ["xla", "gpu", "cpu"]


def test_xla_that_was_asked_for_must_work(policy, monkeypatch):
    inject(monkeypatch, xla=NO_LIBDEVICE)
    with pytest.raises(tf.errors.InternalError, match="libdevice"):
        rows(policy, jit_compile=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_policys_own_error_is_raised(policy, monkeypatch):
    tried = inject(monkeypatch, xla=NO_LIBDEVICE, gpu=tf.errors.UnknownError(None, None, "mine"))
    with pytest.raises(tf.errors.UnknownError, match="mine"):
        rows(policy)
    assert tried == ["xla", "gpu"]


def test_xla_is_not_tried_on_a_gpu_without_ptxas(policy, expected, monkeypatch, tmp_path):
    tried = inject(monkeypatch)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tmp_path.as_posix()}")
    named_by_flags = toolchain._cuda_roots()[:1]
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setattr(toolchain, "_cuda_roots", lambda: named_by_flags)
    with pytest.warns(UserWarning, match="no ptxas"):
        assert_same(rows(policy), expected)
    (tmp_path / "bin").mkdir()
    for name in ("ptxas", "ptxas.exe"):
        (tmp_path / "bin" / name).touch(0o755)
    assert_same(rows(policy), expected)
    assert tried == ["gpu", "xla"]
