"""The groups of cases: who competes in each, and what we aim for."""

from dataclasses import replace

from benchmarks import data
from benchmarks.case import Case
from benchmarks.cases import buffers, collecting, files, formats, sizes

GROUPS = {
    "collect": collecting.collect_with_policies,
    "workers": collecting.collect_at_random,
    "job": collecting.whole_job,
    "add": buffers.add,
    "transitions": buffers.transitions,
    "windows": buffers.windows,
    "in-graph": buffers.datasets_in_graph,
    "next": buffers.datasets_with_next,
    "rebuild": buffers.rebuilding,
    "priorities": buffers.priorities,
    "compressed": buffers.compressed,
    "write": files.write_files,
    "read": files.read_files,
    "pass": files.windows_from_files,
    "formats": formats.load_datasets,
    "memory": sizes.memory,
    "growth": sizes.growth,
    "learners": sizes.learners,
}


def of_group(group: str, shrink: int) -> list[Case]:
    """The cases of a group, with the stored data divided by `shrink`."""
    small, image = (load.resized(load.capacity // shrink) for load in (data.SMALL, data.IMAGE))
    return [replace(case, group=group) for case in GROUPS[group](small, image)]
