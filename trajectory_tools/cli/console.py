"""What reaches the screen: results, bars and one message for an error, but no start-up noise."""

import contextlib
import faulthandler
import importlib
import io
import logging
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import typer

PROBLEMS, FAILED, INTERRUPTED = 1, 2, 130
_CRASH = "Fatal Python error"
_PLAIN = (ValueError, OSError, ImportError)


def say(text: str, *, err: bool = False) -> None:
    """Prints text that may come from data, with its control characters spelled out."""
    safe = "".join(map(_spelled_out, text))
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _spelled_out(character: str) -> str:
    return character if character.isprintable() or character == "\n" else repr(character)[1:-1]


def table(header: Sequence[str], lines: Iterable[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned on the left, and the others on the right."""
    rows = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def load_tensorflow() -> None:
    """gym, which TF-Agents imports, prints a notice."""
    with contextlib.redirect_stderr(io.StringIO()):
        importlib.import_module("trajectory_tools.schema.trajectories")


@contextlib.contextmanager
def command(debug: bool) -> Iterator[None]:
    """Runs a command's work. With `debug`, nothing is hidden."""
    try:
        with contextlib.nullcontext() if debug else _quiet():
            yield
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted. {interrupt}".strip(), err=True)
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except Exception as error:
        if debug:
            traceback.print_exc()
        hint = "" if debug else " [--debug shows the traceback]"
        say(f"Error: {_message(error)}{hint}", err=True)
        raise typer.Exit(FAILED) from None


def _message(error: Exception) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    if "Traceback (most recent call last)" in text:  # From a worker: keep what was raised.
        lines = text.rpartition("Traceback (most recent call last):\n")[2].splitlines()
        return "\n".join(line for line in lines if not line.startswith(" "))
    if text.startswith("in user code:"):  # AutoGraph lists its frames first.
        text = re.split(r"\n\n    (?=\w+: )", text, maxsplit=1)[-1]
    text = re.sub(r"\b(salvage|overwrite)=True", r"--\1", text)
    text = re.sub(
        r"\b(split|last_rows|fields|image_size)= ?",
        lambda found: f"--{found[1].replace('_', '-')} ",
        text,
    )
    return text if text and isinstance(error, _PLAIN) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = _show_warning
        if sys.stderr is sys.__stderr__:
            stack.enter_context(_descriptor_held())
        yield


def _show_warning(message: Any, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
    """Ours and those of the user's own code, but not other libraries'."""
    foreign = "-packages" in filename and "trajectory_tools" not in filename
    if issubclass(category, UserWarning | RuntimeWarning) and not foreign:
        say(f"Warning: {message}", err=True)


@contextlib.contextmanager
def _descriptor_held() -> Iterator[None]:
    """C++ and workers write straight to descriptor 2. Python keeps a way to the screen."""
    sys.stderr.flush()
    with (
        open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace") as screen,
        tempfile.TemporaryFile() as held,
        contextlib.redirect_stderr(screen),
    ):
        os.dup2(held.fileno(), 2)
        faulthandler.enable(screen)
        try:
            yield
        finally:
            os.dup2(screen.fileno(), 2)
            faulthandler.enable(2)
            _show_crash(held)


def _show_crash(held: IO[bytes]) -> None:
    held.seek(max(held.seek(0, os.SEEK_END) - 20_000, 0))
    _, crash, rest = held.read().decode(errors="replace").partition(_CRASH)
    if crash:
        say(crash + rest, err=True)
