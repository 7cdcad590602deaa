"""The protocol that every format follows. `registry.py` lists those that do."""

import abc
import importlib
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trajectory_tools.disk import filesystem
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import Series
from trajectory_tools.schema import nests

if TYPE_CHECKING:
    from trajectory_tools.formats.search import Search

IfExists = Literal["refuse", "append", "replace"]
NOTHING_TO_EXPORT = "there is nothing to export: the source is empty. Collect first."

OURS = "trajectory_tools"
"""The key of what we add to a dataset, both in its steps and in its metadata."""


class ReadOptions(NamedTuple):
    """Those of `Files`."""

    salvage: bool = False
    last_rows: LastRows | None = None
    split: str | None = None
    fields: Sequence[str] | None = None
    image_size: tuple[int, int] | None = None

    def keeps(self, names: Iterable[str]) -> list[str]:
        """Which of these observation fields are wanted.

        `Files` drops the others and resizes images for every format. A format need only look at
        `fields` and `image_size` to pass over what it could not read.
        """
        return list(names) if self.fields is None else nests.selected(names, self.fields)


class Contents(NamedTuple):
    series: dict[Hashable, Series]  # By agent.
    metadata: dict[str, Any]  # Of the dataset as a whole.


class WriteRequest(NamedTuple):
    folder: str
    agent_count: int
    series: Callable[[], Mapping[Hashable, Series]]  # To be called once the folder is claimed.
    if_exists: IfExists
    shard_bytes: int
    compression: str | None
    metadata: dict[str, Any] | None


class Format(abc.ABC):
    """Only `read` and `write` may need the format's library, so that a writer can tell what it
    would replace without it."""

    name: str
    is_read_only = True

    @abc.abstractmethod
    def is_dataset(self, folder: str) -> bool:
        """Whether a folder is one dataset. What else it holds is then not searched."""

    @abc.abstractmethod
    def files_of(self, path: str) -> list[str]:
        """The paths of the files that make up what was found at a path."""

    @abc.abstractmethod
    def read(self, found: list[str], options: ReadOptions, search: "Search") -> Contents:
        """Opens what a search has found."""

    def write(self, request: WriteRequest) -> None:
        raise ValueError(f"{self.name} can be read, but not written")

    def splits_of(self, folder: str) -> list[str]:
        return []

    def is_agents_part(self, folder: str) -> bool:
        """Whether we wrote this dataset as one agent's subfolder of an export."""
        return False

    def module(self, name: str) -> Any:
        """A module beside the format's own, imported on first use."""
        try:
            return importlib.import_module(f"{type(self).__module__}.{name}")
        except ModuleNotFoundError as error:
            raise ImportError(
                f"this format needs {error.name}. Install trajectory-tools with its "
                f"`{self.name}` extra."
            ) from error


def load_json(file: str) -> Any:
    try:
        return json.loads(filesystem.read(file))
    except FileNotFoundError:
        raise FileNotFoundError(f"{file} is missing. Copy the dataset's whole folder.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Copy it again.") from None
