"""Runs each script in a fork of one process, to pay only once for importing TensorFlow.

A script still imports the product's modules itself, and exits as Python does. Where the order of
imports is the point, start a new interpreter instead.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# The first loads next to nothing, but chooses the Keras that TF-Agents needs.
PRELOADED = ["trajectory_tools", "tf_agents", "numba"]


class ForkServer:
    def __init__(self):
        self._process = None

    def run(self, folder, script, *arguments):
        """Returns what `python script arguments` prints in the folder. It must succeed."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
            request = json.dumps([out.name, errors.name, folder, script, *arguments], default=str)
            try:
                print(request, file=self._process.stdin, flush=True)
                status = int(self._process.stdout.readline())
            except (
                BaseException
            ):  # After a timeout, the next script must not get this one's status.
                self.close()
                raise
            printed = out.read()
            assert status == 0, printed + errors.read()
        return printed

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            with process:
                os.killpg(process.pid, signal.SIGKILL)


def serve():
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    for request in sys.stdin:
        if os.fork() == 0:
            return become(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


def become(out, errors, folder, script, *arguments):
    for descriptor, path in enumerate([os.devnull, out, errors]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.chdir(folder)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    return runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    variables = serve()  # A script's variables live until the exit.
