"""`from_arrays`: arrays with one entry an action into a buffer."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.formats import entries
from trajectory_tools.formats.entries import Frame
from trajectory_tools.schema import nests
from trajectory_tools.schema.nests import Path, path_name
from trajectory_tools.schema.rows import Block, unnumbered
from trajectory_tools.schema.specs import Array, Layout, Nest, Spec, as_array
from trajectory_tools.schema.trajectories import Trajectory

_BATCH_BYTES = 16 << 20


def from_arrays(
    observations: Nest,
    actions: Nest,
    rewards: ArrayLike | None = None,
    *,
    terminals: ArrayLike | None = None,
    timeouts: ArrayLike | None = None,
    episode_ends: ArrayLike | None = None,
    next_observations: Nest | None = None,
    seed: int | None = None,
) -> ReplayBuffer:
    """Makes a buffer from arrays that have an entry for each of N actions, as D4RL's do.

    An episode ends wherever `terminals`, `timeouts` or `episode_ends` says so, and at the end of
    the arrays. It is truncated unless `terminals` is set there. A list holds the N values; dicts
    and tuples are structure.

    Args:
        observations: The observation that each action was taken on.
        actions: The actions.
        rewards: The reward that followed each action. Missing rewards are NaN, so that they cannot
            pass for real ones.
        terminals: True where an action terminated its episode, which makes its discount 0.
        timeouts: True where an episode was stopped after an action.
        episode_ends: The indices one past each episode's last entry, ending with N.
        next_observations: What each action led to. Without them, the last action of an episode that
            did not terminate starts no transition. Where one is not the observation that follows
            it, the episode is truncated, with a warning.
        seed: Decides the buffer's samples.

    Returns:
        A `ReplayBuffer` whose capacity is just enough.

    Example:
        >>> buffer = tt.from_arrays(np.zeros((5, 3)), np.zeros(5), terminals=[0, 1, 0, 0, 0])
        >>> tt.episode_table(buffer)["ending"].tolist()
        ['terminated', 'truncated']
    """
    actions = _arrays("actions", actions, count=None)
    count = len(next(nests.walk(actions))[1])
    observations = _arrays("observations", observations, count)
    rewards = _rewards(rewards, count)
    stops = _flags("terminals", terminals, count)
    is_last = stops | _flags("timeouts", timeouts, count)
    if episode_ends is not None:
        is_last[_checked_ends(episode_ends, count) - 1] = True

    observed = Layout.of(observations)
    before = observed.leaves(observations)
    batch_size = max(_BATCH_BYTES // max(observed.row_bytes, 64), 1)
    after = None
    if next_observations is not None:
        after = _like(observed, _arrays("next_observations", next_observations, count))
        is_last |= _breaks(before, after, is_last, batch_size)
    ends = entries.ends_of(is_last)

    def block_of(episodes: range) -> Block:
        part, within = entries.span(ends, episodes)
        frame = Frame(within, has_boundaries=after is not None)
        seen = [
            frame.column(leaf[part], None if after is None else after[field][part][within - 1])
            for field, leaf in enumerate(before)
        ]
        rows = Trajectory(
            step_type=frame.step_type,
            observation=observed.unflatten(seen),
            action=nests.map_leaves(lambda leaf: frame.column(leaf[part]), actions),
            policy_info=(),
            next_step_type=frame.next_step_type,
            reward=frame.column(rewards[part]),
            discount=frame.discount(stops[part]),
        )
        layout, row_info = Layout.of(rows), unnumbered(np.zeros(len(frame.flags), int))
        row_info["flags"] |= frame.flags
        return Block(layout, layout.flatten(rows), row_info, "episodes")

    buffer = ReplayBuffer(capacity=count if after is None else count + len(ends), seed=seed)
    for episodes in entries.batches(ends, batch_size):
        buffer.store.add_block(block_of(episodes))
    return buffer


def _array(name: str, values: Any) -> Array:
    try:
        array = as_array(values)
        if array.dtype.kind not in "biufcO" and array.dtype.name != "bfloat16":
            raise ValueError(f"expected numbers or strings, found {array.dtype}")
    except ValueError as error:
        raise ValueError(
            f"{name}: {error}. Pass one array for each field, whose entries have one shape: a "
            "dict of arrays, and not a list of dicts or of episodes."
        ) from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _arrays(name: str, nest: Any, count: int | None) -> Any:
    """The nest with arrays of `count` entries, or of as many as its first has."""

    def checked(path: Path, values: Any) -> Array:
        nonlocal count
        array = _array(path_name(path), values)
        if not array.ndim or not len(array):
            raise ValueError(
                f"{path_name(path)}: expected one entry an action, found the shape {array.shape}. "
                "Pass an array or a list; a tuple is taken for several fields."
            )
        count = count or len(array)
        if len(array) != count:
            raise ValueError(
                f"{path_name(path)}: expected {count:,} entries, one for each action, found "
                f"{len(array):,}. Final observations go in next_observations."
            )
        return array

    arrays = nests.map_with_paths(checked, nest, (name,), lists_are_leaves=True)
    if not list(nests.walk(arrays)):
        raise ValueError(f"{name}: expected at least one array, found {nest!r}")
    return arrays


def _rewards(rewards: Any, count: int) -> Array:
    if rewards is None:
        return np.full(count, np.nan, np.float32)
    array = _array("rewards", rewards)
    if array.shape[:1] != (count,):
        raise ValueError(
            f"rewards: expected {count:,} entries, one an action, found the shape {array.shape}"
        )
    spec = entries.reward_spec(Spec(array.shape[1:], array.dtype))
    dtype = spec.dtype if hasattr(rewards, "dtype") else np.dtype(np.float32)
    return array.reshape(count, *spec.shape).astype(dtype, copy=False)


def _flags(name: str, values: ArrayLike | None, count: int) -> Array:
    if values is None:
        return np.zeros(count, bool)
    return entries.as_flags(name, _array(name, values), count)


def _checked_ends(episode_ends: ArrayLike, count: int) -> Array:
    given = _array("episode_ends", episode_ends)
    meaning = "Pass the index one past each episode's last entry, as np.cumsum(lengths) gives."
    is_vector = given.ndim == 1 and len(given) > 0 and given.dtype.kind in "iuf"
    if not is_vector or not np.array_equal(given, given.round()):
        found = Spec(given.shape, given.dtype)
        raise ValueError(f"episode_ends: expected whole numbers, found {found}. {meaning}")
    rises = given > np.append(0, given[:-1])
    if not rises.all():
        index = int(rises.argmin())
        raise ValueError(
            f"episode_ends: expected numbers that rise from above 0, found {given[index]} at "
            f"index {index:,}. {meaning}"
        )
    if given[-1] != count:
        raise ValueError(
            f"episode_ends: expected the last to be {count:,}, the number of actions, found "
            f"{given[-1]}. {meaning}"
        )
    return given.astype(np.int64)


def _like(observed: Layout, next_observations: Any) -> list[Array]:
    try:
        leaves = list(nests.leaves_like(observed.spec, next_observations))
    except ValueError as error:
        raise ValueError(f"next_observations must be like observations: {error}") from None
    for path, spec, leaf in zip(observed.paths, observed.specs, leaves):
        name = path_name(("next_observations", *path))
        if not isinstance(leaf, np.ndarray):
            raise ValueError(f"{name}: expected one array, like the observations, found several")
        entries.check_like(name, Spec(leaf.shape[1:], leaf.dtype), spec)
    return leaves


def _breaks(before: list[Array], after: list[Array], is_last: Array, batch_size: int) -> Array:
    """The unflagged actions whose next observation is not the one that follows."""
    breaks = np.zeros(len(is_last), bool)
    for start in range(0, len(breaks) - 1, batch_size):
        part = slice(start, start + batch_size)
        for observed, following in zip(before, after):
            breaks[:-1][part] |= entries.differ(following[:-1][part], observed[1:][part])
    breaks &= ~is_last
    if breaks.any():
        first = f"index {breaks.argmax():,}"
        warnings.warn(entries.about_breaks(int(breaks.sum()), first), stacklevel=3)
    return breaks
