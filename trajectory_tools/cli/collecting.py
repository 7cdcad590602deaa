"""`collect`: from a run's description to a folder."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import secrets
import sys
from collections.abc import Callable, Hashable
from typing import Any

import trajectory_tools as tt
from trajectory_tools import collectors
from trajectory_tools.cli import console, policies
from trajectory_tools.cli.config import Run
from trajectory_tools.cli.settings import Settings
from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import occupants, registry
from trajectory_tools.formats.tfrecord import runs
from trajectory_tools.schema.display import printable
from trajectory_tools.schema.rows import Block, label
from trajectory_tools.schema.specs import Layout

_LIBRARIES = ("trajectory-tools", "tensorflow", "tf-agents", "keras", "tf-keras", "numpy")
_ENVIRONMENTS = ("gymnasium", "pettingzoo", "mpe2", "ale-py", "vizdoom", "mujoco")
_MOST_LINES = 20


class _Folder:
    """Opens its writer at the first row, so that a run that cannot start changes nothing."""

    def __init__(self, make: Callable[[], tt.TFRecordWriter]) -> None:
        self._make = make
        self.writer: tt.TFRecordWriter | None = None

    def add_block(self, agent: Hashable, block: Block) -> None:
        if block.size:
            self.writer = self.writer or self._make()
            self.writer.add_block(agent, block)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()


def collect(run: Run) -> None:
    out = paths.resolve(run.settings.out)
    earlier = _earlier_runs(out, run.settings)
    settings = dataclasses.replace(run.settings, seed=_seed(run.settings))
    metadata = {"runs": [*(earlier or []), _record(dataclasses.replace(run, settings=settings))]}
    folder = _Folder(
        lambda: tt.TFRecordWriter(
            out, overwrite=settings.overwrite, compression=settings.compression, metadata=metadata
        )
    )
    try:
        with _environment(settings) as env, contextlib.closing(folder):
            if earlier is not None:
                _check_fit(env, out)
            driver = collectors.MultiAgentDriver(
                env,
                policies.for_agents(settings, env.agents),
                observers=[folder],
                seed=settings.seed,
                deterministic=settings.deterministic,
            )
            if settings.seed in [one.get("seed") for one in earlier or [] if isinstance(one, dict)]:
                # As a resumed run, it plays none of the earlier episodes again.
                driver.steps = sum(series.rows for series in tt.Files(out).series.values())
            bar = None if sys.stderr.isatty() else False
            result = driver.run(settings.steps, settings.episodes, progress=bar)
    except KeyboardInterrupt:
        if folder.writer is None:
            raise KeyboardInterrupt("Nothing was written.") from None
        raise KeyboardInterrupt(f"The steps so far are in {settings.out}.") from None
    if folder.writer is None:
        raise ValueError("the run ended before any agent had a whole row. Raise --steps.")
    counts = f"Steps: {result.steps:,}. Whole episodes: {result.episodes:,}."
    console.say(f"Wrote {settings.out}. {counts}")
    if 0 < len(result.returns) <= _MOST_LINES:
        lines = [
            [printable(agent), f"{returns.mean():.5g}"] for agent, returns in result.returns.items()
        ]
        console.say(console.table(["agent", "mean return"], lines))


def _environment(settings: Settings) -> collectors.Environment:
    if os.getcwd() not in sys.path:  # Last, so that a stray file cannot stand in for a library.
        sys.path.append(os.getcwd())
    try:
        return collectors.make_env(
            settings.env, settings.num_envs, settings.workers, env_kwargs=settings.env_args
        )
    except Exception as error:
        raise ValueError(f"cannot make the environment {settings.env!r}: {error}") from error


def _earlier_runs(out: str, settings: Settings) -> list[Any] | None:
    """The records of the runs that this one is added to; None if it is added to no data."""
    if filesystem.exists(out) and not filesystem.is_folder(out):
        raise FileExistsError(f"{out} is a file. Give --out a folder.")
    found = runs.Run(out)
    if found.entries and not settings.overwrite and not settings.append:
        raise FileExistsError(
            f"{out} already holds experience. Choose a new folder, or give --append or --overwrite."
        )
    if found.commit is None:  # The writer asks this too, but only after the policies have loaded.
        occupants.to_replace(
            found, registry.TFRECORD, False, "replace" if settings.overwrite else "append"
        )
    if settings.overwrite or not found.entries:
        return None
    return list(found.manifests[""].metadata.get("runs", [])) if "" in found.manifests else []


def _check_fit(env: collectors.Environment, out: str) -> None:
    files = tt.Files(out)
    if not (shared := [agent for agent in env.agents if agent in files.agents]):
        raise ValueError(f"cannot append to {out}: it holds other agents, {files.agents[:5]}")
    for agent in shared:
        stored, spec = files.series[agent].layout.spec, env.spec(agent)
        for part in ("observation", "action"):
            ours = Layout({part: getattr(spec, part).spec})
            if difference := Layout({part: getattr(stored, part)}).difference(ours):
                raise ValueError(f"cannot append to {out}: {label(agent)}{difference}")


def _seed(settings: Settings) -> int:
    """One is drawn here, so that the folder's record has it."""
    return secrets.randbelow(1 << 30) if settings.seed is None else settings.seed


def _record(run: Run) -> Any:
    versions = {"python": platform.python_version()}
    for name in (*_LIBRARIES, *_ENVIRONMENTS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    settings = run.record()
    record = {"settings": settings, "parameters": run.parameters, "seed": settings["seed"]}
    # As the manifest will hold it, with `.inf` and the like as text.
    return json.loads(json.dumps(record | {"versions": versions}, default=str), parse_constant=str)
