"""LeRobot datasets of versions 2 and 3, through pyarrow and PyAV. They are only read."""

import re

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.folder_format import FolderFormat
from trajectory_tools.formats.lerobot.info import IMAGES_FOLDER, Info, info_file

_METADATA = (
    r"meta/(info\.json|stats\.json|(episodes|episodes_stats|tasks)\.jsonl"
    r"|tasks\.parquet|episodes/.*\.parquet)"
)
_IMAGES = rf"{IMAGES_FOLDER}/.*\.(png|jpg|jpeg)"


class LeRobot(FolderFormat):
    name = "lerobot"

    def is_dataset(self, folder: str) -> bool:
        """Of any version. Reading it will say if that is not supported."""
        file = info_file(folder)
        return file is not None and b'"codebase_version"' in filesystem.read(file)

    def files_of(self, path: str) -> list[str]:
        info = Info.of(path)
        templates = [one for one in (info.data_path, info.video_path) if one is not None]
        pattern = re.compile("|".join([_METADATA, _IMAGES, *(one.pattern for one in templates)]))
        found = filter(pattern.fullmatch, _visible_files(path))
        return [paths.join(path, name) for name in found]

    def splits_of(self, folder: str) -> list[str]:
        return list(Info.of(folder).splits)


def _visible_files(folder: str) -> list[str]:
    """Passes over `.git` and `.cache`, which can have as many files again."""
    found = []
    for name in filesystem.names(folder):
        path = paths.join(folder, name)
        if not filesystem.is_folder(path):
            found.append(name)
        elif not name.startswith("."):
            found += [f"{name}/{inner}" for inner in filesystem.files_below(path)]
    return found
