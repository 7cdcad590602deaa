"""The commands and their options. Each imports what it needs when it runs."""

import enum
import importlib.metadata
import json
import os
import re
from contextlib import AbstractContextManager
from typing import Annotated, Any

import typer
from typer import Argument, Option

import trajectory_tools as tt
from trajectory_tools.cli import console

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Format = enum.StrEnum("Format", ["tfrecord", "rlds", "minari"])
Kind = enum.StrEnum("Kind", ["returns", "timeline", "window", "filmstrip", "gif"])

_SOURCE = "A folder, file or glob of TFRecord, RLDS, Minari, HDF5 or LeRobot data."
Sources = Annotated[list[str], Argument(metavar="SOURCE...", help=_SOURCE)]
Salvage = Annotated[bool, Option("--salvage", help="Read the good rows of damaged files.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Such as val, or train[:95%].")]
Fields = Annotated[
    list[str] | None, Option(metavar="NAME,...", help="Keep only these observation fields.")
]
ImageSize = Annotated[str | None, Option(metavar="HxW", help="Resize images, as in 128x128.")]
LastRows = Annotated[
    str | None, Option(metavar="filler|real", help="What another program's LAST rows hold.")
]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks and all libraries' messages.")]
Compression = Annotated[str | None, Option(metavar="gzip|none", help="Of the TFRecord shards.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the data in the folder.")]


def _number(text: str) -> Any:
    """Taken as text, so that 1e5 is as good here as in a file."""
    return Option(metavar="N", help=text)


def _version(wanted: bool) -> None:
    if wanted:
        console.say(importlib.metadata.version("trajectory-tools"))
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Collect, inspect, check, convert and plot experience for reinforcement learning."""


@app.command()
def collect(
    env: Annotated[
        str, Argument(help="A Gymnasium id, a PettingZoo module, module:factory or a .yaml file.")
    ],
    out: Annotated[str | None, Option("--out", "-o", metavar="DIR", help="Where to write.")] = None,
    steps: Annotated[str | None, _number("Stop after this many steps, over all copies.")] = None,
    episodes: Annotated[str | None, _number("Stop after this many episodes.")] = None,
    num_envs: Annotated[str | None, _number("Copies of the environment. Default: 1.")] = None,
    workers: Annotated[str | None, _number("Processes that step them. Default: 0.")] = None,
    seed: Annotated[str | None, _number("Default: a fresh one, which the folder records.")] = None,
    env_arg: Annotated[
        list[str] | None,
        Option("--env-arg", "-e", metavar="NAME=VALUE", help="For the environment. Repeatable."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            metavar="[AGENT=]POLICY",
            help="random (the default), a TF-Agents SavedModel, or [actor:|critic:]FILE.keras. "
            "Repeatable.",
        ),
    ] = None,
    epsilon: Annotated[float | None, Option(help="The chance of a random legal action.")] = None,
    deterministic: Annotated[bool, Option("--deterministic", help="Do not sample.")] = False,
    compression: Compression = None,
    overwrite: Overwrite = False,
    append: Annotated[bool, Option("--append", help="Add to the data in the folder.")] = False,
    param: Annotated[
        list[str] | None,
        Option("--param", "-p", metavar="NAME=VALUE", help="Sets ${param:NAME}. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the settings and stop.")] = False,
    debug: Debug = False,
) -> None:
    """Run an environment, and write TFRecord files.

    For example: trajectory-tools collect CartPole-v1 --steps 5000 --out run
    """
    with console.command(debug):
        from trajectory_tools.cli import config

        policies = _by_agent(policy or [])
        options = {
            "out": out,
            "steps": steps,
            "episodes": episodes,
            "num_envs": num_envs,
            "workers": workers,
            "seed": seed,
            "env_args": config.assignments(env_arg or [], "--env-arg"),
            "policy": policies.pop("", None),
            "policies": policies,
            "epsilon": epsilon,
            "deterministic": deterministic or None,
            "compression": compression,
            "overwrite": overwrite or None,
            "append": append or None,
        }
        run = config.describe(env, options, config.assignments(param or [], "--param"))
        if dry_run:
            console.say(json.dumps(run.record(), indent=2, default=str))
            return
        console.load_tensorflow()
        from trajectory_tools.cli import collecting

        collecting.collect(run)


def _by_agent(texts: list[str]) -> dict[str, str]:
    """The shared policy is under "". A path such as lr=0.1/policy names no agent."""
    policies: dict[str, str] = {}
    for text in texts:
        agent, equals, policy = text.partition("=")
        if not equals or os.path.exists(text.removeprefix("actor:").removeprefix("critic:")):
            agent, policy = "", text
        if agent in policies:
            raise ValueError(f"--policy is given twice for {agent or 'all agents'}")
        policies[agent] = policy
    return policies


def _opened(
    paths: list[str],
    doing: str,
    salvage: bool,
    split: str | None,
    last_rows: str | None,
    fields: list[str] | None,
    image_size: str | None,
) -> AbstractContextManager["tt.Files"]:
    options: dict[str, object] = {"salvage": salvage, "split": split, "last_rows": last_rows}
    if fields:
        options["fields"] = [name.strip() for names in fields for name in names.split(",")]
    if image_size is not None:
        sides = re.fullmatch(r"(\d+)[x,](\d+)", image_size)
        if sides is None:
            raise ValueError(
                f"--image-size must be a height and a width such as 96x128, found {image_size!r}"
            )
        options["image_size"] = int(sides[1]), int(sides[2])
    from trajectory_tools.cli import reading

    return reading.opened(paths, doing, **options)


@app.command()
def inspect(
    source: Sources,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the saved settings.")] = False,
    salvage: Salvage = False,
    split: Split = None,
    last_rows: LastRows = None,
    fields: Fields = None,
    image_size: ImageSize = None,
    debug: Debug = False,
) -> None:
    """Show agents, specs, episodes, returns and size."""
    with console.command(debug):
        with _opened(source, "Reading", salvage, split, last_rows, fields, image_size) as files:
            from trajectory_tools.cli import inspecting

            found = inspecting.report(files)
        console.say(json.dumps(found, indent=2) if as_json else inspecting.as_text(found))


@app.command()
def check(
    source: Sources,
    salvage: Salvage = False,
    split: Split = None,
    last_rows: LastRows = None,
    fields: Fields = None,
    image_size: ImageSize = None,
    debug: Debug = False,
) -> None:
    """Look for what silently ruins training.

    Exits with 0 if the data is sound, 1 if it has problems, and 2 if it cannot be read.
    """
    with console.command(debug):
        with _opened(source, "Checking", salvage, split, last_rows, fields, image_size) as files:
            from trajectory_tools.analysis.problems import problems_of

            problems = problems_of({agent: files.series[agent] for agent in files.agents})
        console.say("\n".join(map(str, problems)) or "No problems found.")
    raise typer.Exit(console.PROBLEMS if problems else 0)


@app.command()
def convert(
    source: Sources,
    destination: Annotated[str, Argument(help="The folder to write.")],
    to: Annotated[Format, Option(help="The format to write.")] = Format.tfrecord,
    best: Annotated[
        str | None, Option(metavar="SHARE", help="Keep the best episodes by return: 0.1 or 10%.")
    ] = None,
    min_length: Annotated[
        int | None, Option(metavar="N", min=0, help="Keep episodes of at least N actions.")
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Keep episodes with this metadata. Repeatable."),
    ] = None,
    compression: Compression = None,
    overwrite: Overwrite = False,
    salvage: Salvage = False,
    split: Split = None,
    last_rows: LastRows = None,
    fields: Fields = None,
    image_size: ImageSize = None,
    debug: Debug = False,
) -> None:
    """Write any source, or some of its episodes, as TFRecord, RLDS or Minari."""
    with console.command(debug):
        compression = None if compression == "none" else compression
        if compression and to != Format.tfrecord:
            raise ValueError("--compression applies only to --to tfrecord")
        with _opened(source, "Converting", salvage, split, last_rows, fields, image_size) as files:
            from trajectory_tools.cli import choosing

            choice = None
            if best is not None or min_length is not None or where:
                choice = choosing.choose(files, best, min_length, where or [])
            kept = files if choice is None else choice.source
            tt.export(
                kept, destination, format=to.value, overwrite=overwrite, compression=compression
            )
        if choice is not None:
            console.say(f"Kept {choice.kept:,} of {choice.among:,} episodes.")
        console.say(f"Wrote {destination} as {to.value}.")


@app.command()
def plot(
    source: Sources,
    kind: Annotated[Kind, Option("--kind", "-k", help="The picture.")] = Kind.returns,
    out: Annotated[
        str | None,
        Option("--out", "-o", metavar="PATH", help="A file or a folder. Default: this folder."),
    ] = None,
    episode: Annotated[int | None, Option(help="Counted from 0; -1 is the last.")] = None,
    agent: Annotated[str | None, Option(help="Whose observations to show.")] = None,
    field: Annotated[str | None, Option(help="Which part of a dict observation.")] = None,
    length: Annotated[int | None, Option(help="Of the window.")] = None,
    step: Annotated[int | None, Option(help="The action on which the window ends.")] = None,
    frames: Annotated[int | None, Option(help="The most in a filmstrip or GIF.")] = None,
    fps: Annotated[float | None, Option(help="A GIF's frames a second.")] = None,
    salvage: Salvage = False,
    split: Split = None,
    last_rows: LastRows = None,
    fields: Fields = None,
    image_size: ImageSize = None,
    debug: Debug = False,
) -> None:
    """Draw returns, a timeline, a window, a filmstrip or a GIF."""
    options = {"episode": episode, "agent": agent, "field": field, "length": length}
    options |= {"step": step, "frames": frames}
    with console.command(debug):
        with _opened(source, "Reading", salvage, split, last_rows, fields, image_size) as files:
            from trajectory_tools.cli import pictures

            written = pictures.draw(files, kind.value, out, {**options, "fps": fps})
        console.say(f"Wrote {written}.")
