"""Several datasets with one schema as one series."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping

from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.rows import Block
from trajectory_tools.store import encoded
from trajectory_tools.store.encoded import Container


def joined(parts: Mapping[str, Series]) -> Series:
    """The parts, which are named by their paths, one after another."""
    (first_path, first), *others = parts.items()
    for path, series in others:
        if difference := first.layout.difference(series.layout):
            raise ValueError(
                f"{path} has another spec than {first_path}: {difference}. Choose what they share "
                "with fields= and image_size=, or open them separately."
            )
    return _Joined(list(parts.values())) if others else first


@dataclasses.dataclass
class _Part:
    series: Series
    key: int  # Moves its episode ids, as every dataset numbers its own from 0.
    first_containers: dict[str, int]  # For each field that stays encoded, by name.


class _Joined(Series):
    def __init__(self, parts: list[Series]) -> None:
        self.layout, self.rows = parts[0].layout, sum(part.rows for part in parts)
        by_name = [
            {part.layout.names[field]: found for field, found in part.containers.items()}
            for part in parts
        ]
        shared: dict[str, list[Container]] = {
            name: [] for name in by_name[0] if all(name in found for found in by_name)
        }
        self._parts, copies = [], collections.Counter[int]()
        for part, containers in zip(parts, by_name):
            key = episode_ids.digest(part.origin, copies[part.origin])
            copies[part.origin] += 1
            self._parts.append(_Part(part, key, {name: len(shared[name]) for name in shared}))
            for name in shared:
                shared[name] += containers[name]
        self.containers = {self.layout.names.index(name): shared[name] for name in shared}
        self.origin = episode_ids.digest(*copies)

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.decoded, self.encoded_chains(whole_streams, as_written)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return [
            map(self._in_our_layout, itertools.repeat(part), _renumbered(chain, part.key))
            for part in self._parts
            for chain in part.series.encoded_chains(whole_streams, as_written)
        ]

    def outline(self) -> list[Chain]:
        return [
            _renumbered(chain, part.key) for part in self._parts for chain in part.series.outline()
        ]

    def newest_are_cut(self) -> list[bool]:
        return [is_cut for part in self._parts for is_cut in part.series.newest_are_cut()]

    def can_seek(self) -> bool:
        return all(part.series.can_seek() for part in self._parts)

    def most_text_bytes(self) -> int:
        return sum(part.series.most_text_bytes() for part in self._parts)

    def _in_our_layout(self, part: _Part, block: Block) -> Block:
        leaves, layout = list(block.leaves), block.layout
        for field, containers in part.series.containers.items():
            if layout.names[field] in part.first_containers:
                leaves[field] = leaves[field].copy()
                leaves[field]["container"] += part.first_containers[layout.names[field]]
            else:
                leaves[field] = encoded.decoded(containers, leaves[field], layout.specs[field])
        return block._replace(layout=self.layout, leaves=self.layout.arranged(leaves, layout))


def _renumbered(chain: Chain, key: int) -> Chain:
    for block in chain:
        row_info = block.row_info.copy()
        row_info["episode"] = episode_ids.moved(row_info["episode"], key)
        metadata = {episode_ids.moved(old, key): found for old, found in block.metadata.items()}
        yield block._replace(row_info=row_info, metadata=metadata)
