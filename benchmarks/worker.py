"""A contestant's process: builds and times whatever the harness asks for on standard input."""

import gc
import importlib
import os
import pickle
import sys
import traceback

from benchmarks.work import Delivery, Work

_works: dict[str, Work] = {}


def build(name: str, function: str, options: dict) -> Delivery | None:
    module, _, attribute = function.rpartition(".")
    _works[name] = getattr(importlib.import_module(f"benchmarks.{module}"), attribute)(**options)
    return _works[name].delivery


def measure(name: str, seconds: float) -> float:
    return _works[name].measure(seconds)


def release() -> None:
    while _works:
        _works.popitem()[1].close()
    gc.collect()


def main() -> None:
    # Libraries print freely, so replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    commands = {"build": build, "measure": measure, "release": release}
    while sys.stdin.buffer.peek(1):
        command, *arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = commands[command](*arguments), None
        except Exception:
            reply = None, traceback.format_exc()
        replies.write(pickle.dumps(reply))


if __name__ == "__main__":
    main()
