"""tf.data datasets over buffers and files."""

from trajectory_tools.datasets.filtering import filter_episodes
from trajectory_tools.datasets.mapping import map_episodes
from trajectory_tools.datasets.mixing import mix
from trajectory_tools.datasets.moments import Statistics, statistics
from trajectory_tools.datasets.normalizing import Normalizer, normalizer
from trajectory_tools.datasets.sampling import rows, sample, single_pass
from trajectory_tools.datasets.selecting import select
from trajectory_tools.datasets.splitting import split
from trajectory_tools.datasets.statistics_files import load_statistics, save_statistics

__all__ = [
    "Normalizer",
    "Statistics",
    "filter_episodes",
    "load_statistics",
    "map_episodes",
    "mix",
    "normalizer",
    "rows",
    "sample",
    "save_statistics",
    "select",
    "single_pass",
    "split",
    "statistics",
]
