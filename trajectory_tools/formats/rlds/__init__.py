"""RLDS datasets, through TensorFlow Datasets' features. Its builders may use the network."""

import re
from typing import Any, NamedTuple

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.folder_format import FolderFormat
from trajectory_tools.formats.format import WriteRequest, load_json

TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class DatasetInfo(NamedTuple):
    """What `dataset_info.json` says."""

    file: str
    name: str
    file_format: str
    splits: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, folder: str) -> "DatasetInfo":
        file = paths.join(folder, "dataset_info.json")
        info = load_json(file)
        try:
            splits = {str(split["name"]): split for split in info.get("splits", [])}
            return cls(file, str(info["name"]), info.get("fileFormat", "tfrecord"), splits)
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{file} does not name its dataset's files") from None


def _shard_pattern(info: DatasetInfo, split: str) -> str:
    """Matches the names that a split's template gives, and those of the usual one."""
    meanings = {"DATASET": re.escape(info.name), "SPLIT": re.escape(split), "FILEFORMAT": r"\w+"}
    meanings |= {"SHARD_X_OF_Y": r"\d+(-of-\d+)?", "SHARD_INDEX": r"\d+", "NUM_SHARDS": r"\d+"}
    patterns = []
    for template in {TEMPLATE, str(info.splits[split].get("filepathTemplate") or TEMPLATE)}:
        parts = re.split(r"\{(\w+)\}", template)  # Every second is a placeholder's name.
        parts[::2] = map(re.escape, parts[::2])
        parts[1::2] = (meanings.get(name, name) for name in parts[1::2])
        patterns.append("".join(parts))
    return "|".join(patterns)


class Rlds(FolderFormat):
    name = "rlds"
    is_read_only = False

    def is_dataset(self, folder: str) -> bool:
        """Other programs have a `features.json` too, so the data must be beside it."""
        listing = filesystem.names(folder)
        has_data = any(name == "dataset_info.json" or ".tfrecord" in name for name in listing)
        return "features.json" in listing and has_data

    def files_of(self, path: str) -> list[str]:
        info = DatasetInfo.of(path)
        shards = [_shard_pattern(info, split) for split in info.splits]
        pattern = re.compile("|".join([r"(features|dataset_info|metadata)\.json", *shards]))
        return [
            paths.join(path, name) for name in filter(pattern.fullmatch, filesystem.names(path))
        ]

    def splits_of(self, folder: str) -> list[str]:
        return list(DatasetInfo.of(folder).splits)

    def write(self, request: WriteRequest) -> None:
        self.module("writing").write(request, self)
