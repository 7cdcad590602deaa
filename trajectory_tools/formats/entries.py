"""Data with one entry an action, as D4RL, robomimic and `from_arrays` have it, made into rows."""

import numpy as np

from trajectory_tools.schema.display import counted
from trajectory_tools.schema.rows import ACTS, ENDS, FIRST, LAST, MID, ROW_INFO, STARTS
from trajectory_tools.schema.specs import Array, Spec


class Frame:
    """The rows of whole episodes. `ends` are the indices one past each episode's last entry.

    With `has_boundaries`, a row for its final observation follows each episode. Without, its LAST
    row holds its last action.
    """

    def __init__(self, ends: Array, has_boundaries: bool) -> None:
        self._has_boundaries = has_boundaries
        self._sizes = np.diff(ends, prepend=0) + int(has_boundaries)
        self._lasts = np.cumsum(self._sizes) - 1
        self._firsts = self._lasts - self._sizes + 1
        self._acts = np.ones(self._lasts[-1] + 1, bool)
        self._acts[self._lasts] = not has_boundaries
        self.step_type = np.full(len(self._acts), MID, np.int32)
        self.step_type[self._firsts] = FIRST
        self.step_type[self._lasts] = LAST
        self.next_step_type = np.append(self.step_type[1:], np.int32(FIRST))
        self.next_step_type[self._lasts] = FIRST
        self.flags = np.where(self._acts, ACTS, 0).astype(np.uint8)
        self.flags[self._firsts] |= STARTS
        self.flags[self._lasts] |= ENDS

    def column(self, entries: Array, boundaries: Array | int | None = None) -> Array:
        """One value a row. Boundary rows get `boundaries`, or zeros."""
        if not self._has_boundaries:
            return entries
        column = Spec(entries.shape[1:], entries.dtype).zeros((len(self._acts),))
        column[self._acts] = entries
        if boundaries is not None:
            column[self._lasts] = boundaries
        return column

    def discount(self, terminals: Array) -> Array:
        return self.column((~terminals).astype(np.float32), 1)

    def row_info(self, ids: Array) -> Array:
        row_info = np.zeros(len(self.flags), ROW_INFO)
        row_info["flags"], row_info["episode"] = self.flags, np.repeat(ids, self._sizes)
        row_info["step"] = np.arange(len(row_info)) - np.repeat(self._firsts, self._sizes)
        return row_info


def as_flags(name: str, values: Array, count: int) -> Array:
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name}: expected the shape ({count},), one flag an action, found {values.shape}"
        )
    values = values.reshape(count)
    is_flag = (values == 0) | (values == 1)
    if not is_flag.all():
        entry = int(is_flag.argmin())
        raise ValueError(f"{name}: expected 0 or 1, found {values[entry]} at index {entry:,}")
    return np.asarray(values == 1)


def reward_spec(stored: Spec) -> Spec:
    """Integers become floats, and a column `[N, 1]` holds scalars."""
    if stored.dtype.kind not in "biuf":
        raise ValueError(f"rewards: expected real numbers, found {stored}")
    shape = () if stored.shape == (1,) else stored.shape
    return Spec(shape, np.result_type(stored.dtype, np.float32))


def check_like(name: str, following: Spec, observed: Spec) -> None:
    """Next observations may differ from observations only in the precision of their floats."""
    are_floats = following.dtype.kind == observed.dtype.kind == "f"
    if following.shape != observed.shape or not (are_floats or following.dtype == observed.dtype):
        raise ValueError(f"{name}: expected {observed}, like the observations, found {following}")


def differ(following: Array, observed: Array) -> Array:
    """Which entries of two arrays are not the same, at the lower of their precisions."""
    dtype = min(following.dtype, observed.dtype, key=lambda dtype: dtype.itemsize)
    following, observed = following.astype(dtype, copy=False), observed.astype(dtype, copy=False)
    is_other = following != observed
    if dtype.kind in "fc":
        is_other &= ~(np.isnan(following) & np.isnan(observed))
    return np.asarray(is_other.any(axis=tuple(range(1, is_other.ndim))))


def ends_of(is_last: Array) -> Array:
    """The end of the data ends an episode too."""
    return np.append(np.flatnonzero(is_last[:-1]) + 1, len(is_last))


def about_breaks(count: int, first: str) -> str:
    return (
        f"after {counted(count, 'action')} that no flag marks as an episode's last, such as "
        f"{first}, the next observation is not the observation that follows. An episode is "
        "truncated after each."
    )


def batches(ends: Array, size: int) -> list[range]:
    """Divides the episodes into runs of about `size` entries."""
    starts = np.append(0, ends[:-1])
    edges = [*np.flatnonzero(np.diff(starts // max(size, 1), prepend=-1)).tolist(), len(ends)]
    return list(map(range, edges, edges[1:]))


def span(ends: Array, episodes: range) -> tuple[slice, Array]:
    """The entries of these episodes, and their ends within those."""
    start = int(ends[episodes.start - 1]) if episodes.start else 0
    within = ends[episodes.start : episodes.stop] - start
    return slice(start, start + int(within[-1])), within
