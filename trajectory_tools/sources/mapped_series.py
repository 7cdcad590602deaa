"""A series with a function applied to each episode.

The function is called once for each, when the series is made, so a random one gives one result.
What it has changed is kept in a temporary file. All else is read from the source each time, and
stays encoded.
"""

import hashlib
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from trajectory_tools.formats import cache
from trajectory_tools.formats.series import OUTLINE, Chain, Series
from trajectory_tools.schema.rows import Block, label
from trajectory_tools.schema.specs import Array, Layout, text_bytes
from trajectory_tools.sources import episode_function
from trajectory_tools.sources.episode_function import EpisodeFunction, RefusedResult
from trajectory_tools.store import encoded, rule, step_fields
from trajectory_tools.store.encoded import ENCODED, PLACE
from trajectory_tools.store.episodes import EpisodeTable, each_episode


class MappedSeries(Series):
    def __init__(self, agent: Hashable, whole: Series, function: EpisodeFunction) -> None:
        self._agent, self._whole, self.origin = agent, whole, whole.origin
        self._newest_are_cut = whole.newest_are_cut()
        self._places: dict[bytes, bytes] = {}  # Of each episode's outcome, by its fingerprint.
        self._sources: list[int | None] = []  # For each field, the one that it is in all episodes.
        self._layouts: dict[Hashable, Layout] = {}
        self.layout, self.text_bytes = whole.layout, 0
        self._outcomes = cache.temporary(lambda draft: self._apply_to_all(function, draft))

        self.rows = int(self._table.lines["rows"].sum())
        specs, containers = list(self.layout.specs), {}
        for field, source in enumerate(self._sources):
            if source is not None:
                specs[field] = whole.layout.specs[source]  # Its bounds still hold.
                if source in whole.containers and self.layout.paths[field][0] not in OUTLINE:
                    containers[field] = whole.containers[source]
        self.layout, self.containers = Layout(self.layout.unflatten(specs)), containers

    def _apply_to_all(self, function: EpisodeFunction, draft: cache.Draft) -> None:
        def recorded(chain: Chain, advance: Callable[[int], object]) -> Iterator[Block]:
            for episode in each_episode(chain):
                fields = self._checked(function, episode)
                self._places[_fingerprint(episode)] = draft.add([pickle.dumps(fields)]).tobytes()
                summed = self.layout.under("reward") + self.layout.under("discount")
                block = self._block(episode, fields, summed)
                self.text_bytes += sum(text_bytes(block.leaves[i]) for i in self.layout.text_fields)
                advance(block.size)
                yield block

        with cache.progress("Mapping", self._whole.rows, "rows") as advance:
            chains = self._whole.encoded_chains(whole_streams=True)
            self._table = self.episodes_in(_settled(recorded(chain, advance)) for chain in chains)

    def _checked(self, function: EpisodeFunction, episode: Block) -> list[Array | int]:
        """The fields of an episode's outcome. The first episode's set the layout."""
        try:
            outcome = episode_function.apply(function, self._whole, episode, self._layouts)
            if not self._places:
                self.layout, self._sources = outcome.layout, _sources_of(outcome.fields)
            if difference := self.layout.difference(outcome.layout):
                raise RefusedResult(
                    f"{difference}. Return the same fields, shapes and dtypes for every episode."
                )
        except RefusedResult as error:
            raise ValueError(
                f"{label(self._agent)}the function's result for episode "
                f"{episode.row_info['episode'][0]}: {error}"
            ) from None
        fields = self.layout.arranged(outcome.fields, outcome.layout)
        pairs = zip(self._sources, _sources_of(fields))
        self._sources = [source if source == found else None for source, found in pairs]
        return fields

    def _block(self, episode: Block, fields: list[Array | int], decoded: Iterable[int]) -> Block:
        """Of the values that come from the source, only those of the `decoded` fields are read."""
        leaves = [episode.leaves[one] if isinstance(one, int) else one for one in fields]
        for field in decoded:
            source = fields[field]
            if isinstance(source, int) and source in self._whole.containers:
                containers, spec = self._whole.containers[source], self.layout.specs[field]
                leaves[field] = encoded.decoded(containers, leaves[field], spec)
        return episode._replace(layout=self.layout, leaves=leaves)

    def _replayed(self, chain: Chain) -> Chain:
        decoded = [field for field in range(len(self._sources)) if field not in self.containers]
        for episode in each_episode(chain):
            place = self._places.get(_fingerprint(episode))
            if place is None:
                raise ValueError(
                    f"{label(self._agent)}the files have changed since they were mapped. Open "
                    "them and map them again."
                )
            (stored,) = self._outcomes.read(np.frombuffer(place, PLACE))
            yield self._block(episode, pickle.loads(stored), decoded)

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.decoded, self.encoded_chains(whole_streams)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        chains = self._whole.encoded_chains(whole_streams)
        return [_settled(self._replayed(chain)) for chain in chains]

    def episodes(self) -> EpisodeTable:
        return self._table

    def newest_are_cut(self) -> list[bool]:
        return self._newest_are_cut

    def can_seek(self) -> bool:
        return not self.containers or self._whole.can_seek()


def _sources_of(fields: list[Array | int]) -> list[int | None]:
    return [field if isinstance(field, int) else None for field in fields]


def _settled(episodes: Iterable[Block]) -> Chain:
    """The rule sees the new discounts, which decide what is a termination."""
    return rule.Stream().settled((episode, None) for episode in episodes)


def _fingerprint(episode: Block) -> bytes:
    """An id would not do: the pieces of an episode share it, and so do its changed copies."""
    hashed = hashlib.sha256(episode.row_info["episode"][:1].tobytes())
    hashed.update(episode.row_info["step"].tobytes())
    for name, leaf in zip(episode.layout.names, episode.leaves):
        if leaf.dtype == ENCODED:
            hashed.update(leaf["container"].tobytes() + leaf["offset"].tobytes())
        elif leaf.dtype.hasobject:
            hashed.update(repr(leaf.tolist()).encode())
        elif name not in step_fields.NAMES:  # A chain's last may depend on where the chain ends.
            hashed.update(leaf.tobytes())
    return hashed.digest()[:16]
