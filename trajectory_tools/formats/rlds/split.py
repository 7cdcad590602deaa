"""One split of an RLDS dataset: what a first pass learns of it, and its records from then on."""

import collections
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from trajectory_tools.disk import filesystem, ranges
from trajectory_tools.formats import cache
from trajectory_tools.formats.rlds import DatasetInfo, shards
from trajectory_tools.formats.rlds.decoding import Decoded, Decoder
from trajectory_tools.formats.rlds.features import STANDARD_FIELDS, Features
from trajectory_tools.formats.rlds.shards import Run, Shard
from trajectory_tools.formats.rlds.steps import episode_ends, signs_of
from trajectory_tools.formats.tfrecord.byte_ranges import ByteRanges
from trajectory_tools.schema import episode_ids, nests
from trajectory_tools.schema.display import counted
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.specs import Array, text_bytes
from trajectory_tools.store import encoded
from trajectory_tools.store.helper import cores, in_order, on_all_cores

T = TypeVar("T")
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
        counts = np.full(self.groups[-1].stop, _DAMAGED)
        totals, lock = collections.Counter[str](), threading.Lock()

        def look_at(run: Run, container: int) -> None:
            decoded = decode(run, container)
            found = signs_of(decoded.steps, episode_ends(decoded.steps, decoded.counts))
            for path, leaf in nests.walk(decoded.steps):
                if path in self.containers:
                    self._try_decoding(path, leaf)
                elif specs[path].is_text:
                    found["text"] += text_bytes(leaf)
            if run.numbers.start == 0:
                found["fingerprint"] = ranges.checksum(run.payloads.first(1).arrays()[0])
            counts[run.numbers.start : run.numbers.stop] = decoded.counts
            with lock:
                totals.update(found)
                advance(int(run.payloads.ends[-1] - run.payloads.starts[0]))

        def go_through(container: int) -> None:
            shard, look = self._shards[container], functools.partial(look_at, container=container)
            for run in shard.runs(self._salvage):
                _fitting(look, shard, run, self._salvage)

        with cache.progress("Counting steps", size, "B") as advance:
            on_all_cores(functools.partial(go_through, i) for i in range(len(self._shards)))
        text, fingerprint = totals.pop("text", 0), totals.pop("fingerprint", 0)
        return Survey(counts.tolist(), text, dict(totals), fingerprint)

    def _try_decoding(self, path: Path, values: Array) -> None:
        for start in range(0, len(values), cores()) if self._salvage else ():
            some = values[start : start + cores()]
            encoded.decoded(self.containers[path], some, self._features.specs[path])

    def check_claimed_sizes(self, row_bytes: int) -> None:
        """Tests a claim that is larger than the files, before memory is set aside for it."""
        container = next(i for i, group in enumerate(self.groups) if self.is_sound[group].any())
        shard = self._shards[container]

        def decode_a_step(run: Run) -> None:
            steps = Decoder(self._features, list(self._features.specs), False)(run, 0).steps
            for path, containers in self.containers.items():
                first = nests.value_at(steps, path)[:1]
                encoded.decoded(containers[container:], first, self._features.specs[path])

        if row_bytes * len(shard.numbers) > filesystem.size(shard.path) and not self._salvage:
            _fitting(decode_a_step, shard, next(shard.runs(salvage=False)).take(0, 1))

    def decoded(
        self, group: range, is_wanted: Array, decode: Decoder, convert: Callable[[Decoded], T]
    ) -> Iterator[T]:
        """Those of a group's records that are wanted and have steps. Helpers work ahead."""
        container = self._containers_by_group[group]
        shard, read = self._shards[container], functools.partial(decode, container=container)

        def converted(run: Run) -> list[T]:
            parts = run.where(is_wanted[run.numbers.start : run.numbers.stop])
            found = (decoded for part in parts for decoded in _fitting(read, shard, part))
            return [convert(decoded) for decoded in found if decoded.counts.any()]

        runs = shard.runs(self._salvage)
        return itertools.chain.from_iterable(in_order(converted, runs, ahead=2))

    @functools.cached_property
    def _containers_by_group(self) -> dict[range, int]:
        return {group: number for number, group in enumerate(self.groups)}


def _fitting(read: Callable[[Run], T], shard: Shard, run: Run, salvage: bool = False) -> list[T]:
    """What `read` gives for a run, or else for its halves, until the record at fault is found."""
    count = len(run.numbers)
    try:
        return [read(run)]
    except ValueError as error:
        if count == 1 and salvage:
            return []
        if count == 1:
            raise ValueError(
                f"{shard.path} does not fit features.json: in episode {run.numbers[0]:,}, {error}. "
                "salvage=True leaves out such episodes."
            ) from None
    halves = run.take(0, count // 2), run.take(count // 2, count)
    return [found for half in halves for found in _fitting(read, shard, half, salvage)]
