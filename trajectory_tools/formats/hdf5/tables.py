"""Arrays with one entry an action: a whole D4RL file, or one demo of robomimic's."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.formats import entries, images
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.formats.hdf5.arrays import Source, Stored
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.specs import Array, Spec

Arrays = Mapping[Path, Stored]
_READ_BYTES = 32 << 20


@dataclasses.dataclass
class Table:
    fields: dict[Path, Stored]  # By their paths in a row.
    following: dict[Path, Stored]  # The next observations, by those paths. It may have none.
    infos: dict[Path, Stored]  # Those that every table has become fields too.
    terminals: Array
    ends: Array  # One past the last entry of each episode.
    ids: Array
    breaks: Array  # The entries after which an episode ends only because its observations jump.
    metadata: Metadata

    @property
    def count(self) -> int:
        return len(self.terminals)

    def specs(self, options: ReadOptions) -> dict[Path, Spec]:
        specs = {path: stored.spec for path, stored in self.fields.items()}
        for path, spec in specs.items():
            if path == ("reward",):
                specs[path] = entries.reward_spec(spec)
            elif options.image_size and path[0] == "observation" and images.is_image(spec):
                specs[path] = Spec((*options.image_size, spec.shape[2]), spec.dtype)
        return specs

    def info_specs(self) -> dict[Path, Spec | None]:
        return {
            path: stored.spec if stored.fits(self.count) else None
            for path, stored in self.infos.items()
        }


class Survey(NamedTuple):
    """What opening a file has found."""

    source: Source
    tables: list[Table]
    origin: int
    metadata: dict[str, Any]


def below(found: Arrays, key: str) -> dict[Path, Stored]:
    return {path[1:]: stored for path, stored in found.items() if path[:1] == (key,)}


def single(found: Arrays, key: str) -> Stored | None:
    if any(below(found, key)):
        raise ValueError(f"{key}: expected one array, found a group")
    return found.get((key,))


def count_of(actions: Arrays) -> int:
    if not actions:
        raise ValueError("it has no actions")
    return next(iter(actions.values())).checked().shape[0]


def fields_of(
    observations: Arrays, actions: Arrays, rewards: Stored | None, count: int
) -> dict[Path, Stored]:
    fields = {("action", *path): stored.checked(count) for path, stored in actions.items()}
    for path, stored in observations.items():
        try:
            fields["observation", *path] = stored.checked(count)
        except ValueError as error:
            fix = ". fields= can leave out the field" if path else ""
            raise ValueError(f"{error}{fix}") from None
    if rewards is not None:
        entries.reward_spec(rewards.checked(count).spec)
        fields["reward",] = rewards
    return fields


def following_of(
    observations: Arrays, following: Arrays, count: int, options: ReadOptions
) -> dict[Path, Stored]:
    if not following or options.last_rows == "real":
        return {}
    try:
        for path, observed in observations.items():
            if path not in following:
                raise ValueError(f"the next observations lack {path_name(path)!r}")
            stored = following[path].checked(count)
            entries.check_like(stored.name, stored.spec, observed.spec)
    except ValueError as error:
        raise ValueError(f'{error}. last_rows="real" reads no next observations') from None
    return {("observation", *path): following[path] for path in observations}


def flags_of(file: Any, stored: Stored | None, count: int) -> Array:
    if stored is None:
        return np.zeros(count, bool)
    return entries.as_flags(stored.name, arrays.read(file, stored.checked(count)), count)


def jumps(file: Any, fields: Arrays, following: Arrays, count: int) -> Array:
    """Which entries have a next observation that is not the observation after them."""
    found = np.zeros(count, bool)
    for path, stored in following.items():
        for part in _parts(stored):
            with_next = slice(part.start, min(part.stop + 1, count))
            observed = arrays.read(file, fields[path], with_next)[1:]
            promised = arrays.read(file, stored, part)[: len(observed)]
            found[part.start : part.start + len(observed)] |= entries.differ(promised, observed)
    return found


def verify(file: Any, table: Table) -> None:
    """Reads every value, as only that shows whether a compressed chunk is sound."""
    infos = [stored for stored in table.infos.values() if stored.fits(table.count)]
    for stored in [*table.fields.values(), *table.following.values(), *infos]:
        if stored.start is None:
            for part in _parts(stored):
                arrays.read(file, stored, part)


def _parts(stored: Stored) -> Iterator[slice]:
    count, size = stored.shape[0], max(_READ_BYTES // max(stored.spec.nbytes, 1), 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
