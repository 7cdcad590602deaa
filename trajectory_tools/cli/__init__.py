"""The `trajectory-tools` command. TensorFlow loads only once a command has work to do."""

from trajectory_tools.cli.commands import app


def main() -> None:
    app(prog_name="trajectory-tools")
