"""TFRecord shards, ours and TF-Agents'."""

from typing import TYPE_CHECKING

from trajectory_tools.formats.format import Contents, Format, ReadOptions, WriteRequest

if TYPE_CHECKING:
    from trajectory_tools.formats.search import Search


class TFRecord(Format):
    name = "tfrecord"
    is_read_only = False

    def is_dataset(self, folder: str) -> bool:
        """A search finds its shards one by one, as any set of them can be read."""
        return False

    def files_of(self, path: str) -> list[str]:
        return [path]

    def read(self, found: list[str], options: ReadOptions, search: "Search") -> Contents:
        contents: Contents = self.module("opening").read(found, options, search)
        return contents

    def write(self, request: WriteRequest) -> None:
        self.module("exporting").write(request)
