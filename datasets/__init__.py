"""tf.data datasets over buffers and files."""

from trajectory_tools.datasets.filtering import filter_episodes
from trajectory_tools.datasets.mapping import map_episodes
from trajectory_tools.datasets.mixing import mix
from trajectory_tools.datasets.moments import Statistics, normalizer, statistics
from trajectory_tools.datasets.sampling import rows, sample, single_pass
from trajectory_tools.datasets.selecting import select
from trajectory_tools.datasets.splitting import split

__all__ = [
    "Statistics",
    "filter_episodes",
    "map_episodes",
    "mix",
    "normalizer",
    "rows",
    "sample",
    "select",
    "single_pass",
    "split",
    "statistics",
]
