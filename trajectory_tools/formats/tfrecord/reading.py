"""One agent's shards as a `Series`."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from trajectory_tools._lazy import tf
from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import last_rows
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import OUTLINE, Chain, Series
from trajectory_tools.formats.tfrecord import foreign, parsing, records
from trajectory_tools.formats.tfrecord.encoder import COLUMNS
from trajectory_tools.formats.tfrecord.foreign import Convention, Survey
from trajectory_tools.formats.tfrecord.parser import Parsed
from trajectory_tools.formats.tfrecord.shards import Shard
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.rows import (
    BREAK,
    LAST,
    ROW_INFO,
    WRITERS_FLAGS,
    Block,
)
from trajectory_tools.schema.specs import STRING_OVERHEAD, Array, Layout
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.store import encoded, rule, step_fields

_SHARD_STRIDE = 720_721  # One more than a multiple of 1 to 16, so workers get shards in turn.
Parse = Callable[[Shard, tuple[int, ...] | None], Iterator[Parsed]]
Unsettled = Iterator[tuple[Block, Array | None]]


class ShardSeries(Series):
    def __init__(self, shards: list[Shard], told: LastRows | None) -> None:
        self.layout = shards[0].row_layout
        for shard in shards:
            if difference := self.layout.difference(shard.row_layout):
                raise ValueError(
                    f"{shard.path} has another spec than {shards[0].path}: {difference}. "
                    "Load them separately."
                )
        self.shards = [shard for shard in shards if shard.rows]
        self.rows = sum(shard.rows for shard in shards)
        # A `Transition` record may need a boundary row too.
        self.rows += sum(s.rows for s in shards if isinstance(s.sidecar.layout.spec, Transition))
        self._told = told
        self._first_ids = _first_ids([shard for shard in self.shards if not shard.sidecar.ours])
        self._examples = {shard.survey.evidence.verdict: shard.path for shard in shards}
        self._step_types = frozenset().union(*(shard.survey.step_types for shard in shards))
        self._next_step_types = frozenset().union(*(s.survey.next_step_types for s in shards))
        self._numbers = {shard.path: number for number, shard in enumerate(self.shards)}
        self._large = _large_fields(self.layout, self.shards)
        self.containers = {
            field: [parsing.container(shard, self.layout.paths[field]) for shard in self.shards]
            for field in self._large
        }

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return self._chains(self.layout, whole_streams, as_written)

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return self._chains(self.layout, whole_streams, as_written, is_encoded=True)

    def can_seek(self) -> bool:
        return all(not shard.may_vanish and records.can_seek(shard.path) for shard in self.shards)

    def outline(self) -> list[Chain]:
        if not step_fields.step_type_fields(self.layout):
            return super().outline()
        return self._chains(self.layout.only(*OUTLINE), True, as_written=False, is_encoded=True)

    def most_text_bytes(self) -> int:
        """Strings take no more than the part of a plain shard that is not numbers."""
        if not self.layout.text_fields:
            return 0
        try:
            if any(records.is_gzip(shard.path) for shard in self.shards):
                return self.text_bytes
            on_disk = sum(filesystem.size(shard.path) for shard in self.shards)
        except FileNotFoundError:
            return self.text_bytes
        specs = self.layout.specs
        numbers = sum(s.size if s.dtype.itemsize == 8 else s.nbytes for s in specs if not s.is_text)
        strings = sum(spec.size for spec in specs if spec.is_text)
        return on_disk + self.rows * (strings * STRING_OVERHEAD - numbers)

    def dataset(self, check: Callable[[], None]) -> "tf.data.Dataset":
        from trajectory_tools.formats.tfrecord import pure_dataset  # It imports TensorFlow.

        check()
        return pure_dataset.of(self.shards, self.layout)

    def _chains(
        self, layout: Layout, whole_streams: bool, as_written: bool, is_encoded: bool = False
    ) -> list[Chain]:
        """`layout` has the fields that are wanted. Other programs' shards give all."""
        large = [self.layout.paths[field] for field in self._large] if is_encoded else []

        def parsed(shard: Shard, fields: tuple[int, ...] | None) -> Iterator[Parsed]:
            return parsing.parsed(shard, fields, large, self._numbers[shard.path])

        groups: list[list[Shard]] = []
        are_followed: list[bool] = []
        for before, shard in itertools.pairwise([None, *self.shards]):
            assert shard is not None
            follows = before is not None and shard.follows(before)
            if follows and (whole_streams or not shard.starts_episode):
                groups[-1].append(shard)
                continue
            if follows:
                are_followed[-1] = True
            groups.append([shard])
            are_followed.append(False)
        chains = []
        for group, is_followed in zip(groups, are_followed):
            stream = rule.Stream(is_followed)
            if group[0].sidecar.ours:
                chains.append(stream.settled(_our_blocks(group, layout, parsed)))
            else:
                chains.append(self._their_chain(group, stream, as_written, parsed))
        return chains

    def _their_chain(
        self, group: list[Shard], stream: rule.Stream, as_written: bool, parsed: Parse
    ) -> Chain:
        chain = stream.settled(self._their_blocks(group, stream, as_written, parsed))
        convention = self._convention(group[0], as_written)
        if as_written and convention.has_step_types:
            yield from chain
        else:
            yield from foreign.relabelled(chain, convention)

    def _their_blocks(
        self, group: list[Shard], stream: rule.Stream, as_written: bool, parsed: Parse
    ) -> Unsettled:
        translator = foreign.Translator(self.layout)
        for shard, following in itertools.pairwise([*group, None]):
            assert shard is not None
            convention, survey, done = self._convention(shard, as_written), Survey(), 0
            stream.number_from(self._first_ids[shard.path])
            for leaves, _ in parsed(shard, None):
                found, count = shard.sidecar.layout.unflatten(leaves), len(leaves[0])
                rows = foreign.as_trajectory(found, count, np)
                if isinstance(rows, Trajectory) and not as_written:
                    self._check_their_rows(shard, rows, survey)
                done += count
                is_end = done == shard.rows and (following is None or following.starts_episode)
                yield translator.block(found, rows, convention, is_end)

    def _check_their_rows(self, shard: Shard, rows: Trajectory, survey: Survey) -> None:
        """Opening a shard looks only as far as its first clear sign."""
        try:
            step_fields.refuse_illegal(np.array([rows.step_type, rows.next_step_type]))
        except ValueError as error:
            raise ValueError(f"{shard.path}: {error}") from None
        if self._told is None:
            survey.weigh_last_rows(rows)
            survey.evidence.refuse_if_mixed(shard.path)

    def _convention(self, shard: Shard, as_written: bool) -> Convention:
        """A shard that gives no sign is like the others."""
        verdict = self._told or shard.survey.evidence.verdict
        filler, real = self._examples.get("filler"), self._examples.get("real")
        if verdict is None:
            if filler and real and LAST in shard.survey.step_types and not as_written:
                evidence = f"it gives no sign, while it is filler in {filler} and real in {real}"
                raise last_rows.undecided(shard.path, evidence)
            verdict = "real" if real and not filler else "filler"
        late_stops = verdict == "filler" and shard.survey.last_rows_stop and not filler
        return Convention(verdict, late_stops, self._step_types, self._next_step_types)


def _large_fields(layout: Layout, shards: list[Shard]) -> list[int]:
    """Only those that no reader computes with can stay encoded."""
    fields = layout.under("observation")
    if all(shard.sidecar.ours for shard in shards):
        fields += layout.under("policy_info")
    return [field for field in fields if encoded.is_large(layout.specs[field])]


def _first_ids(shards: list[Shard]) -> dict[str, int]:
    """Each shard's come from its name and its first record, so other shards do not move them."""
    first_ids, copies = {}, collections.Counter[tuple[str, int]]()
    for shard in shards:
        name = paths.name(shard.path).removesuffix(".gz")
        origin = episode_ids.digest(name, shard.fingerprint, copies[name, shard.fingerprint])
        copies[name, shard.fingerprint] += 1
        if counter := re.fullmatch(r"(.*?)(\d+)(-of-\d+)?\D*", name):
            number = episode_ids.digest(counter[1]) + int(counter[2]) * _SHARD_STRIDE
        else:
            number = episode_ids.digest(name, shard.fingerprint)
        first_ids[shard.path] = episode_ids.first_id(origin, number % (1 << 31))
    return first_ids


def _our_blocks(group: list[Shard], layout: Layout, parsed: Parse) -> Unsettled:
    origin = episode_ids.digest(group[0].stream.split("/")[-3:])
    has_gap = False
    for shard in group:
        stored, done = shard.sidecar.layout, 0
        is_whole = len(layout.names) == len(stored.names)
        fields = None if is_whole else tuple(map(stored.names.index, layout.names))
        for leaves, metadata_by_row in parsed(shard, fields):
            columns = dict(zip(COLUMNS, leaves.pop().T))
            if not done and columns["position"][0] != shard.position:
                raise ValueError(f"{shard.path} has been replaced by another shard")
            count = len(columns["flags"])
            done += count
            row_info = np.zeros(count, ROW_INFO)
            row_info["episode"] = episode_ids.with_origin(columns["episode"], origin)
            row_info["step"], row_info["peers"] = columns["step"], columns["peers"]
            row_info["flags"] = columns["flags"] & WRITERS_FLAGS
            if has_gap:
                row_info["flags"][0] |= BREAK
                has_gap = False
            episodes = row_info["episode"][list(metadata_by_row)].tolist()
            metadata = dict(zip(episodes, metadata_by_row.values()))
            leaves = layout.arranged(leaves, stored) if is_whole else leaves
            yield Block(layout, leaves, row_info, metadata=metadata), None
        has_gap = done < shard.rows
