"""The `trajectory-tools` command. TensorFlow loads only for a command that needs it."""

import os
import sys

from trajectory_tools.cli.commands import app


def main() -> None:
    if sys.argv[1:2] != ["collect"]:  # Only policies need TF-Agents, which takes seconds to import.
        os.environ["TF_USE_LEGACY_KERAS"] = "0"
    app(prog_name="trajectory-tools")
