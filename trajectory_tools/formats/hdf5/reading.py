"""Opens HDF5 files, of either layout, as one series."""

import contextlib
import warnings
from typing import Any

import h5py

from trajectory_tools.disk import paths
from trajectory_tools.formats import agreement, entries, unknown
from trajectory_tools.formats.agreement import Faults
from trajectory_tools.formats.format import Contents, ReadOptions
from trajectory_tools.formats.hdf5 import arrays, d4rl, robomimic
from trajectory_tools.formats.hdf5.arrays import Source
from trajectory_tools.formats.hdf5.series import TableSeries
from trajectory_tools.formats.hdf5.tables import Survey
from trajectory_tools.formats.joined import joined
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import LONE_AGENT
from trajectory_tools.schema.specs import Array


def has_known_layout(path: str) -> bool:
    try:
        with h5py.File(path, "r") as file:
            return robomimic.is_layout(file) or d4rl.is_layout(arrays.names_in(file.id))
    except arrays.ERRORS as error:
        raise ValueError(f"{path} cannot be opened: {error}") from None


def read(files: list[str], options: ReadOptions) -> Contents:
    faults = Faults(options.salvage)
    found = (_survey(path, len(files), options, faults) for path in files)
    surveys = [survey for survey in found if survey and survey.tables]
    shown = files[0] if len(files) == 1 else f"{files[0]} (one of {len(files):,} files)"
    if not surveys:
        split = "" if options.split is None else f"the split {options.split!r} of "
        raise faults.nothing_left(split + shown)
    faults.warn()

    tables = {
        (file, number): table
        for file, survey in enumerate(surveys)
        for number, table in enumerate(survey.tables)
    }

    def values(key: tuple[int, int], path: Path) -> Array:
        with surveys[key[0]].source.opened() as file:
            return arrays.read(file, (tables[key].fields | tables[key].infos)[path])

    # Over all files, as the simulator's state often has another size in each task's.
    infos = agreement.optional(shown, {k: one.info_specs() for k, one in tables.items()}, values)
    parts: dict[str, Series] = {}
    for file, survey in enumerate(surveys):
        _check_final_observations(survey, options)
        specs = {(file, i): table.specs(options) for i, table in enumerate(survey.tables)}
        fields = agreement.required(survey.source.path, specs, values)
        parts[survey.source.path] = TableSeries(survey, fields | infos)
    return Contents({LONE_AGENT: joined(parts)}, surveys[0].metadata if len(files) == 1 else {})


def _survey(path: str, among: int, options: ReadOptions, faults: Faults) -> Survey | None:
    if paths.is_url(path):
        raise ValueError(f"HDF5 is read from local files only, found {path}. Copy it first.")
    source = Source(path, among)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(source.opened())
            names, has_demos = arrays.names_in(file.id), robomimic.is_layout(file)
        except PermissionError:
            raise
        except arrays.ERRORS as error:
            fault = f"it is damaged, still being written, or not HDF5 at all ({error})"
            faults.add(path, fault, "file")
            return None
        if has_demos:
            return robomimic.survey(source, file, options, faults)
        if d4rl.is_layout(names):
            return _flat_survey(source, file, options, faults)
    more = ", ..." if len(names) > 8 else ""
    raise ValueError(
        f"{path} is an HDF5 file of another layout: expected D4RL's observations, actions and "
        f"terminals, or robomimic's data/demo_N, found [{', '.join(names[:8])}{more}]. "
        f"{unknown.USE_ARRAYS}"
    )


def _flat_survey(source: Source, file: Any, options: ReadOptions, faults: Faults) -> Survey | None:
    if options.split is not None:
        raise ValueError(f"{source.path} has D4RL's layout, which has no splits. Leave out split=.")
    try:
        return d4rl.survey(source, file, options)
    except arrays.ERRORS as error:
        if not options.salvage:  # It is all one table, so there may be no rest to salvage.
            raise ValueError(f"{source.path}: {error}") from None
        faults.add(source.path, error, "file")
        return None


def _check_final_observations(survey: Survey, options: ReadOptions) -> None:
    path = survey.source.path
    if options.last_rows == "filler" and not all(table.following for table in survey.tables):
        raise ValueError(
            f"{path} has one entry an action and no next observations, so its last rows are real. "
            "Leave out last_rows=."
        )
    if broken := [table for table in survey.tables if len(table.breaks)]:
        name = next(iter(broken[0].fields.values())).name
        count = sum(len(table.breaks) for table in broken)
        about = entries.about_breaks(count, f"{name}[{broken[0].breaks[0]}]")
        warnings.warn(f'{path}: {about} last_rows="real" reads no next observations.', stacklevel=2)
