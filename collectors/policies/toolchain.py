"""Finds a way to run policies on a GPU machine that lacks some of CUDA's compiler.

XLA needs `ptxas` and `libdevice`, and some of TensorFlow's ordinary GPU kernels need the second.
"""

import importlib.util
import os
import re
import shutil
import warnings
from collections.abc import Callable

import tensorflow as tf

_NO_XLA_FORM = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
_GPU_KERNEL_FAILED = "JIT compilation failed"
_INSTALL = "Install CUDA's compiler, as `pip install 'tensorflow[and-cuda]'` does."

Attempt = Callable[[bool, str], tf.Tensor]
"""Traces and runs the policies: whether through XLA, and on which device, or "" for any."""


def run_first_that_works(attempt: Attempt, jit_compile: bool | None) -> tf.Tensor:
    """By default with XLA, or else without. A fault of the policy's own recurs, and is raised."""
    if jit_compile is not None:
        return attempt(True, "") if jit_compile else _without_xla(attempt)
    if _gpu_lacks_ptxas():
        reason = f"TensorFlow has a GPU but no ptxas. {_INSTALL}"
    else:
        try:
            return attempt(True, "")
        except _NO_XLA_FORM:
            reason = ""
        except tf.errors.OpError as error:  # Its class depends on the tool and on the release.
            reason = error.message.strip()
    result = _without_xla(attempt)
    if reason:
        warnings.warn(
            f"policies run without XLA. Pass jit_compile=False to skip the attempt. {reason}",
            stacklevel=1,
        )
    return result


def _without_xla(attempt: Attempt) -> tf.Tensor:
    try:
        return attempt(False, "")
    except tf.errors.UnknownError as error:
        if _GPU_KERNEL_FAILED not in error.message:
            raise
    result = attempt(False, "/CPU:0")
    warnings.warn(
        f"policies run on the CPU, because TensorFlow cannot compile its GPU kernels. {_INSTALL}",
        stacklevel=1,
    )
    return result


def _gpu_lacks_ptxas() -> bool:
    """This is asked beforehand, because XLA in older TensorFlow then aborts the process."""
    if not tf.test.is_built_with_cuda() or not tf.config.get_visible_devices("GPU"):
        return False
    folders = [*os.get_exec_path(), *(os.path.join(root, "bin") for root in _cuda_roots())]
    return shutil.which("ptxas", path=os.pathsep.join(folders)) is None


def _cuda_roots() -> list[str]:
    """Where XLA looks: the folder that its flags name, NVIDIA's wheel, and the usual place."""
    roots = re.findall(r"""--xla_gpu_cuda_data_dir=["']?([^\s"']+)""", os.getenv("XLA_FLAGS", ""))
    if wheels := importlib.util.find_spec("nvidia"):
        for folder in wheels.submodule_search_locations or ():
            roots.append(os.path.join(folder, "cuda_nvcc"))
    return [*roots, "/usr/local/cuda"]
