"""A series with only some of its observation fields, and with its images at another size."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trajectory_tools.formats import images
from trajectory_tools.formats.series import Chain, Series, Wrapped
from trajectory_tools.schema import nests
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Layout
from trajectory_tools.schema.trajectories import Trajectory


def selected(
    series: Series, fields: Sequence[str] | None, image_size: tuple[int, int] | None = None
) -> Series:
    """The series itself, if that changes nothing."""
    if fields is None and image_size is None:
        return series
    layout = series.layout
    if not isinstance(layout.spec, Trajectory):
        raise ValueError(f"fields and image_size need Trajectory rows, found {layout.names}")
    specs = list(layout.specs)
    for field in image_fields(series) if image_size else ():
        shape = (*(image_size or ()), specs[field].shape[2])
        bounds = [
            bound for bound in (specs[field].minimum, specs[field].maximum) if bound is not None
        ]
        if any(np.size(bound) > 1 for bound in bounds):  # They were for each pixel.
            specs[field] = dataclasses.replace(specs[field], minimum=None, maximum=None)
        specs[field] = dataclasses.replace(specs[field], shape=shape)
    rows = layout.unflatten(specs)
    if fields is not None:
        observed = [nests.path_name(layout.paths[i][1:]) for i in layout.under("observation")]
        nests.selected(observed, fields)
        rows = rows._replace(observation=nests.select(rows.observation, fields))
    wanted = Layout(rows)
    return _Selection(series, wanted) if layout.difference(wanted) else series


def image_fields(series: Series) -> list[int]:
    """The observation's 8-bit `[H, W, C]` fields, and any others that the files call images."""
    return [
        field
        for field in series.layout.under("observation")
        if images.is_image(series.layout.specs[field])
        or any(container.holds_images for container in series.containers.get(field, ())[:1])
    ]


class _Selection(Wrapped):
    def __init__(self, whole: Series, layout: Layout) -> None:
        super().__init__(whole)
        self.layout = layout
        self._sources = [whole.layout.paths.index(path) for path in layout.paths]
        self.containers = {
            field: whole.containers[source]
            for field, source in enumerate(self._sources)
            if source in whole.containers
        }

    def chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        return list(map(self.decoded, self.encoded_chains(whole_streams, as_written)))

    def encoded_chains(self, whole_streams: bool, as_written: bool = False) -> list[Chain]:
        chains = self.whole.encoded_chains(whole_streams, as_written)
        return [map(self._narrowed, chain) for chain in chains]

    def outline(self) -> list[Chain]:
        return self.whole.outline()

    def _narrowed(self, block: Block) -> Block:
        leaves = [block.leaves[source] for source in self._sources]
        for field, spec in enumerate(self.layout.specs):
            if field not in self.containers and leaves[field].shape[1:] != spec.shape:
                resized = spec.zeros((block.size,))
                for image, target in zip(leaves[field], resized):
                    images.put(image, target)
                leaves[field] = resized
        return block._replace(layout=self.layout, leaves=leaves)
