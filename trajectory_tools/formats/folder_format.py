"""Formats whose datasets are folders of whole episodes, one agent to each."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from trajectory_tools.disk import paths
from trajectory_tools.formats import names
from trajectory_tools.formats.format import OURS, Contents, Format, ReadOptions, load_json
from trajectory_tools.formats.joined import joined
from trajectory_tools.formats.selection import selected
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.rows import LONE_AGENT

if TYPE_CHECKING:
    from trajectory_tools.formats.search import Search


class FolderFormat(Format):
    """Its package has a module `reading`, with `read(folder, options) -> (agent, series)`."""

    notes_file = "metadata.json"  # Where an export of ours keeps its notes.

    def read(self, found: list[str], options: ReadOptions, search: "Search") -> Contents:
        by_agent: dict[Hashable, dict[str, Series]] = {}
        for folder in found:
            agent, series = self.module("reading").read(folder, options)
            try:
                series = selected(series, options.fields, options.image_size)
            except ValueError as error:
                raise ValueError(f"{folder}: {error}") from None
            by_agent.setdefault(agent, {})[folder] = series
        return Contents({agent: joined(parts) for agent, parts in by_agent.items()}, {})

    def is_agents_part(self, folder: str) -> bool:
        try:
            notes = load_json(paths.join(folder, self.notes_file))[OURS]
            agent = names.from_json(notes["agent"])
            is_part = notes["is_part"] if notes["version"] > 1 else agent != LONE_AGENT
            return bool(is_part) and names.folder(agent) == paths.name(folder)
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return False
