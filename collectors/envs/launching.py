"""Starts a worker's process, and gives it one end of a pipe and of a mailbox.

A worker is a fresh interpreter that imports its entry point and the environment, and nothing else:
`multiprocessing.Process` would run the user's main module, and with it TensorFlow.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from trajectory_tools.collectors.envs.mailbox import Mailbox

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
    from os import set_handle_inheritable as _set_inheritable
else:
    from multiprocessing.connection import Connection
    from os import set_inheritable as _set_inheritable

_START = "import sys; sys.path[:] = sys.argv[3:]; from {module} import {name}; {name}()"


def start(
    entry_point: Callable[[], None], mailbox: Mailbox
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """The process, and the driver's end of the pipe. `entry_point` must first call `attach`."""
    code = _START.format(module=entry_point.__module__, name=entry_point.__name__)
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        arguments = [str(theirs.fileno()), str(os.getpid()), *sys.path]
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", code, *arguments],
            stdin=mailbox.descriptor,  # Every system can hand over a file in this way.
            **_process_options(theirs.fileno()),
        )
    return process, ours


def _process_options(end: int) -> dict[str, Any]:
    """The process inherits this end, and gets no Ctrl-C, which is the driver's to handle."""
    if sys.platform == "win32":
        _set_inheritable(end, True)
        return {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [end]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        return {"pass_fds": [end], "start_new_session": True}


def attach() -> tuple[Connection, Mailbox]:
    """The worker's two ends. From here on, the worker does not outlive its driver."""
    end, driver = map(int, sys.argv[1:3])
    del sys.argv[1:]
    _set_inheritable(end, False)
    mailbox = Mailbox(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_follow, args=(driver,), daemon=True).start()
    return Connection(end), mailbox


def _follow(driver: int) -> None:
    """Ends a worker whose driver was killed while the environment was busy."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(driver)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # An idle worker sees the pipe close, and shuts its environments down.
    os._exit(1)
