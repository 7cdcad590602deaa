"""What `meta/info.json` says. Imports neither pyarrow nor PyAV."""

import math
import re
from typing import Any, NamedTuple

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.format import load_json

IMAGES_FOLDER = "images"
"""Where LeRobot keeps images that are not in its tables."""

_VERSIONS = {"v2.0": 2, "v2.1": 2, "v3.0": 3}
_NUMBERS = {2: ("episode_chunk", "episode_index"), 3: ("chunk_index", "file_index")}


def info_file(folder: str) -> str | None:
    for name in ("meta/info.json", "meta_data/info.json"):  # The second is version 1's.
        if filesystem.exists(paths.join(folder, name)):
            return paths.join(folder, name)
    return None


class Template:
    """A path below the dataset's folder, with blanks. Only plain blanks get to `str.format`."""

    def __init__(self, key: str, text: str, numbers: tuple[str, ...]) -> None:
        blank = rf"\{{(?:{'|'.join(numbers)})(?::(?:0\d\d?)?d)?\}}"
        if key == "video_path":
            blank += r"|\{video_key\}"
        literals = re.split(blank, text)
        if any(brace in literal for literal in literals for brace in "{}"):
            raise ValueError(
                f"{key} may only have blanks such as {{{numbers[0]}:03d}} and "
                f"{{{numbers[1]}:06d}}, found {text!r}"
            )
        if not paths.stays_inside(re.sub(blank, "0", text)):
            raise ValueError(f"{key} must stay inside the dataset's folder, found {text!r}")
        self._text = text
        self.pattern = re.escape(literals[0])
        for found, literal in zip(re.findall(blank, text), literals[1:]):
            self.pattern += (".+" if found == "{video_key}" else r"\d+") + re.escape(literal)

    def path(self, folder: str, **values: int | str) -> str:
        relative = self._text.format(**values)
        if not paths.stays_inside(relative):
            raise ValueError(
                f"{folder}/meta/info.json leads to {relative!r}, which is outside the dataset's "
                "folder. Rename that feature."
            )
        return paths.join(folder, relative)


class Info(NamedTuple):
    folder: str
    file: str
    version: int
    fps: float
    total_episodes: int
    chunks_size: int
    features: dict[str, Any]
    splits: dict[str, Any]
    data_path: Template
    video_path: Template | None

    @classmethod
    def of(cls, folder: str) -> "Info":
        file = info_file(folder) or paths.join(folder, "meta/info.json")
        stored = load_json(file)
        found = stored.get("codebase_version") if isinstance(stored, dict) else None
        version = _VERSIONS.get(str(found))
        if version is None:
            raise ValueError(
                f"{file}: expected a codebase_version among {list(_VERSIONS)}, found {found!r}. "
                "Convert the dataset to one of those with LeRobot."
            )
        try:
            video_path = None
            if stored.get("video_path"):
                video_path = Template("video_path", stored["video_path"], _NUMBERS[version])
            return cls(
                folder=folder,
                file=file,
                version=version,
                fps=_positive("fps", float(stored["fps"])),
                total_episodes=int(stored.get("total_episodes") or 0),
                chunks_size=int(_positive("chunks_size", int(stored.get("chunks_size", 1000)))),
                features=dict(stored["features"]),
                splits=dict(stored.get("splits") or {}),
                data_path=Template("data_path", stored["data_path"], _NUMBERS[version]),
                video_path=video_path,
            )
        except KeyError as error:
            raise ValueError(f"{file} has no {error}. Copy it again.") from None
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is not usable: {error}. Correct it.") from None

    def split(self, name: str) -> range:
        """The indices of its episodes."""
        if name not in self.splits:
            raise ValueError(
                f"{self.file} has no split {name!r}. Pass one of {list(self.splits)}, or leave "
                "out split= to read every episode."
            )
        ends = re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(self.splits[name]))
        if ends is None:
            raise ValueError(
                f"{self.file}, split {name!r}: expected a range of episodes such as '0:50', "
                f"found {self.splits[name]!r}. Correct it."
            )
        return range(int(ends[1]), int(ends[2]))


def _positive(key: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{key} must be positive, found {value}")
    return value
