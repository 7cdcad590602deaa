"""One split of an RLDS dataset: what a first pass learns of it, and its records from then on."""

import collections
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trajectory_tools.disk import filesystem, ranges
from trajectory_tools.formats import cache
from trajectory_tools.formats.rlds import DatasetInfo, shards
from trajectory_tools.formats.rlds.decoding import Decoder
from trajectory_tools.formats.rlds.features import STANDARD_FIELDS, Features, Steps
from trajectory_tools.formats.rlds.shards import Record
from trajectory_tools.formats.rlds.steps import episodes_in, length, signs_of
from trajectory_tools.formats.tfrecord.byte_ranges import ByteRanges
from trajectory_tools.schema import episode_ids, nests
from trajectory_tools.schema.display import counted
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.specs import Array, text_bytes
from trajectory_tools.store import encoded
from trajectory_tools.store.helper import cores, on_all_cores

_DAMAGED = -1


class Survey(NamedTuple):
    """Nothing records the number of steps, so one pass counts them and sees how episodes end."""

    steps: list[int]  # In each record.
    text_bytes: int
    signs: dict[str, int]  # For `LastSteps`.
    fingerprint: int  # The checksum of the first record.


class Split:
    def __init__(
        self, folder: str, info: DatasetInfo, name: str, features: Features, salvage: bool
    ) -> None:
        self._features, self._salvage = features, salvage
        self._shards = shards.of_split(folder, info, name, salvage)
        self.groups = [shard.numbers for shard in self._shards]
        self.containers = {
            path: [ByteRanges(shard.path, field) for shard in self._shards]
            for path, field in features.large_fields().items()
            if path in features.specs
        }
        self.outline_fields = [
            path for path in features.specs if path[0] in STANDARD_FIELDS - {"observation"}
        ] or list(features.specs)[:1]
        files = [features.file, info.file, *(shard.path for shard in self._shards)]
        surveyed = self._surveyed_fields()
        key = cache.Key.of(("survey", folder, name, surveyed, salvage), files)
        self.survey = Survey(*cache.remembered(key, lambda: self._survey(surveyed, key.size)))
        self.origin = episode_ids.digest(info.name, name, self.survey.fingerprint)
        self.is_sound = np.array(self.survey.steps) != _DAMAGED
        if damaged := int((~self.is_sound).sum()):
            message = f"{folder}: leaving out {counted(damaged, 'episode')}, damaged or missing"
            warnings.warn(message, stacklevel=2)

    def _surveyed_fields(self) -> list[Path]:
        specs = self._features.specs
        if self._salvage:
            return list(specs)
        return [path for path in specs if path in self.outline_fields or specs[path].is_text]

    def _survey(self, fields: list[Path], size: int) -> Survey:
        decode, specs = Decoder(self._features, fields, self._salvage), self._features.specs
        counts = [_DAMAGED] * self.groups[-1].stop
        totals, lock = collections.Counter[str](), threading.Lock()

        def look_at(record: Record, container: int) -> None:
            steps, _ = decode(record, container)
            found = collections.Counter[str]()
            for path, leaf in nests.walk(steps):
                if path in self.containers:
                    self._try_decoding(path, leaf)
                elif specs[path].is_text:
                    found["text"] += text_bytes(leaf)
            for episode in episodes_in(steps):
                found.update(signs_of(episode))
            if record.number == 0:
                found["fingerprint"] = ranges.checksum(record.payload)
            counts[record.number] = length(steps)
            with lock:
                totals.update(found)
                advance(len(record.payload))

        def go_through(container: int) -> None:
            shard = self._shards[container]
            for record in shard.records(self._salvage):
                try:
                    look_at(record, container)
                except ValueError as error:
                    if not self._salvage:
                        raise _misfit(shard, record, error) from None

        with cache.progress("Counting steps", size, "B") as advance:
            tasks = [functools.partial(go_through, number) for number in range(len(self._shards))]
            if self._features.large_fields():
                on_all_cores(tasks)
            else:  # Small records keep Python busy, so threads would only wait for each other.
                for task in tasks:
                    task()
        text, fingerprint = totals.pop("text", 0), totals.pop("fingerprint", 0)
        return Survey(counts, text, dict(totals), fingerprint)

    def _try_decoding(self, path: Path, values: Array) -> None:
        for start in range(0, len(values), cores()) if self._salvage else ():
            some = values[start : start + cores()]
            encoded.decoded(self.containers[path], some, self._features.specs[path])

    def check_claimed_sizes(self, row_bytes: int) -> None:
        """Tests a claim that is larger than the files, before memory is set aside for it."""
        container = next(i for i, group in enumerate(self.groups) if self.is_sound[group].any())
        shard = self._shards[container]
        if row_bytes * len(shard.numbers) > filesystem.size(shard.path) and not self._salvage:
            record = next(shard.records(salvage=False))
            try:
                steps, _ = Decoder(self._features, list(self._features.specs), False)(record, 0)
                for path, containers in self.containers.items():
                    first = nests.value_at(steps, path)[:1]
                    encoded.decoded(containers[container:], first, self._features.specs[path])
            except ValueError as error:
                raise _misfit(shard, record, error) from None

    def decoded(
        self, group: range, is_wanted: Array, decode: Decoder
    ) -> Iterator[tuple[Steps, Metadata]]:
        """A group's records, of which those that are not wanted have no steps."""
        container = self._containers_by_group[group]
        shard = self._shards[container]
        following = group.start
        for record in shard.records(self._salvage):
            if is_wanted[record.number]:
                try:
                    found = decode(record, container)
                except ValueError as error:
                    raise _misfit(shard, record, error) from None
                yield from [({}, {})] * (record.number - following)
                yield found
                following = record.number + 1

    @functools.cached_property
    def _containers_by_group(self) -> dict[range, int]:
        return {group: number for number, group in enumerate(self.groups)}


def _misfit(shard: shards.Shard, record: Record, error: ValueError) -> ValueError:
    return ValueError(
        f"{shard.path} does not fit features.json: in episode {record.number:,}, {error}. "
        "salvage=True leaves out such episodes."
    )
