"""The tables of one file as rows. A block holds many episodes, so short ones cost little."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.formats import entries
from trajectory_tools.formats.entries import Frame
from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.formats.hdf5.container import ArrayContainer, damaged
from trajectory_tools.formats.hdf5.tables import Survey, Table
from trajectory_tools.formats.series import OUTLINE, Chain, Series
from trajectory_tools.schema import nests, rows
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import encoded, rule

_GROUPS, _GROUP_BYTES = 64, 16 << 20


class _Run(NamedTuple):
    """Consecutive episodes of one table."""

    table: Table
    episodes: range
    container: int  # Of its observations. That of its next observations, if any, follows.


class TableSeries(Series):
    def __init__(self, survey: Survey, specs: Mapping[Path, Spec]) -> None:
        """`specs` has the fields to read. Images that are stored at another size are resized."""
        self._source, self.origin, tables = survey.source, survey.origin, survey.tables
        self.layout = _layout(specs)
        self.rows = sum(table.count for table in tables)
        self.rows += sum(len(table.ends) for table in tables if table.following)
        self.containers = {
            field: self._containers(tables, self.layout.paths[field])
            for field in self.layout.under("observation")
            if _stays_in_file(tables, self.layout.paths[field], self.layout.specs[field])
        }
        self._in_file = {self.layout.paths[field] for field in self.containers}
        held = [
            spec for field, spec in enumerate(self.layout.specs) if field not in self.containers
        ]
        size = min(self.rows // _GROUPS, _GROUP_BYTES // sum(spec.nbytes for spec in held))
        self._groups = _groups(tables, size)

    def _containers(self, tables: list[Table], path: Path) -> list[ArrayContainer]:
        return [
            ArrayContainer(self._source, part[path])
            for table in tables
            for part in (table.fields, table.following)
            if part
        ]

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.decoded, self.encoded_chains(whole_streams)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        parts = [self._groups] if whole_streams else [[group] for group in self._groups]
        return [rule.Stream().settled(self._blocks(self.layout, groups)) for groups in parts]

    def outline(self) -> list[Chain]:
        return [rule.Stream().settled(self._blocks(self.layout.only(*OUTLINE), self._groups))]

    def _blocks(self, layout: Layout, groups: list[list[_Run]]) -> Iterator[tuple[Block, None]]:
        for group in groups:
            with self._source.opened() as file:
                try:
                    blocks = [self._block(file, layout, run) for run in group]
                except ValueError as error:
                    raise damaged(self._source.path, error) from None
            yield rows.concatenate(blocks), None

    def _block(self, file: Any, layout: Layout, run: _Run) -> Block:
        table = run.table
        part, ends = entries.span(table.ends, run.episodes)
        frame, lasts = Frame(ends, bool(table.following)), part.start + ends - 1

        def column(path: Path, spec: Spec) -> Array:
            if path in (("step_type",), ("next_step_type",)):
                return frame.step_type if path == ("step_type",) else frame.next_step_type
            if path == ("discount",):
                return frame.discount(table.terminals[part])
            if path in self._in_file:
                located = encoded.located(run.container, np.arange(part.start, part.stop))
                return frame.column(located, encoded.located(run.container + 1, lasts))
            if path == ("reward",) and path not in table.fields:
                return frame.column(np.full(ends[-1], np.nan, spec.dtype))
            values = arrays.read(file, table.fields.get(path) or table.infos[path], part)
            values = values.reshape(len(values), *spec.shape).astype(spec.dtype, copy=False)
            if path not in table.following:
                return frame.column(values)
            finals = arrays.read(file, table.following[path], slice(int(lasts[0]), part.stop))
            return frame.column(values, finals[lasts - lasts[0]])

        ids = table.ids[run.episodes.start : run.episodes.stop]
        metadata = dict.fromkeys(ids.tolist(), table.metadata) if table.metadata else {}
        leaves = list(map(column, layout.paths, layout.specs))
        return Block(layout, leaves, frame.row_info(ids), metadata=metadata)


def _layout(specs: Mapping[Path, Spec]) -> Layout:
    step_type, number = Spec((), np.dtype(np.int32)), Spec((), np.dtype(np.float32))
    parts: dict[str, Any] = {"step_type": step_type, "next_step_type": step_type}
    parts |= {"policy_info": (), "reward": number, "discount": number}
    return Layout(Trajectory(**parts | nests.from_paths(specs)))


def _stays_in_file(tables: list[Table], path: Path, spec: Spec) -> bool:
    is_resized = any(table.fields[path].shape[1:] != spec.shape for table in tables)
    return is_resized or encoded.is_large(spec)


def _groups(tables: list[Table], size: int) -> list[list[_Run]]:
    """Runs with about `size` entries in all. A group is read as one block."""
    groups: list[list[_Run]] = []
    container, filled = 0, size
    for table in tables:
        for episodes in entries.batches(table.ends, size):
            if filled >= size:
                groups.append([])
                filled = 0
            groups[-1].append(_Run(table, episodes, container))
            filled += int(entries.span(table.ends, episodes)[1][-1])
        container += 2 if table.following else 1
    return groups
