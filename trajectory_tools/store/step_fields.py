"""The fields that the episode rule reads: the two step types and the discount."""

import functools

import numpy as np

from trajectory_tools.schema.rows import FIRST, LAST, MID, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.native import inline, kernel

NO_STEP_TYPE = -1  # Where rows have none. Without any, a stream is one endless episode.
NAMES = ("step_type", "next_step_type")
WORDS = {FIRST: "FIRST", MID: "MID", LAST: "LAST"}

# Entries of `byte_positions`. The rest is a mask for each byte of the discount.
STEP_TYPE_AT, NEXT_STEP_TYPE_AT, _STEP_TYPE_SIZE, _NEXT_STEP_TYPE_SIZE = range(4)
_DISCOUNT_AT, _MASKS = 4, 5


@functools.lru_cache(maxsize=256)
def step_type_fields(layout: Layout) -> tuple[int, ...]:
    """The positions of the two step types among the leaves. Empty if the rows have no episodes."""
    if not set(NAMES) <= set(layout.names) or not layout.under("discount"):
        return ()
    fields = tuple(layout.names.index(name) for name in NAMES)
    for name, field in zip(NAMES, fields):
        spec = layout.specs[field]
        if spec.shape != () or spec.dtype.kind not in "iu":
            raise ValueError(
                f"field {name!r}: expected one integer a row, found {spec}. Give rows one leading "
                "axis, with no batch axis before it, and each agent a buffer of its own."
            )
    return fields


def step_types(block: Block) -> Array:
    """The step types and next step types, `[2, rows]`."""
    fields = step_type_fields(block.layout)
    if not fields:
        return np.full((2, block.size), NO_STEP_TYPE)
    return np.array([block.leaves[field] for field in fields], np.int64)


def stops(layout: Layout, leaves: list[Array]) -> Array:
    """Which rows have a discount of zero."""
    fields = layout.under("discount")
    found = np.full(len(leaves[0]), bool(fields))
    for field in fields:
        found &= ~leaves[field].any(axis=tuple(range(1, leaves[field].ndim)))
    return found


@kernel
def is_regular(types: Array) -> bool:
    """Whether these are the step types of one sound episode. It spares the slower checks."""
    count = types.shape[1]
    for row in range(count):
        step_type, next_step_type = types[0, row], types[1, row]
        if not (FIRST <= step_type <= LAST and FIRST <= next_step_type <= LAST):
            return False
        if row + 1 < count and (step_type == LAST or next_step_type != types[0, row + 1]):
            return False
    return True


def refuse_illegal(types: Array) -> None:
    if not types.size or FIRST <= types.min() <= types.max() <= LAST:
        return
    for name, values in zip(NAMES, types):
        illegal = values[(values < FIRST) | (values > LAST)]
        if len(illegal):
            raise ValueError(
                f"field {name!r}: expected 0 (FIRST), 1 (MID) or 2 (LAST), found {illegal[0]}. "
                "Label each episode FIRST, MID, ..., LAST."
            )


def refuse_contradiction(types: Array) -> None:
    """For rows that are said to be one episode."""
    promised, found = types[1, :-1], types[0, 1:]
    rows = np.flatnonzero((promised != found) & (found != FIRST) & (types[0, :-1] != LAST))
    if len(rows):
        row = rows[0]
        raise ValueError(
            f"field 'next_step_type': row {row} has {WORDS[promised[row]]}, but the step type of "
            f"row {row + 1} is {WORDS[found[row]]}. Give each row the step type of the next, and "
            "add each episode by itself."
        )


def without_padding(episode: Block, step_type: Array) -> Block:
    """Cuts off what `Episodes` pads with: LAST rows of discount 0 that repeat the row before.

    Only LAST after LAST proves that there is padding. One such row alone may be a boundary row.
    """
    if episode.size < 2 or not step_type[-1] == step_type[-2] == LAST:
        return episode
    is_padding = (step_type == LAST) & stops(episode.layout, episode.leaves)
    is_padding[0] = False
    for field in episode.layout.under("observation") + episode.layout.under("action"):
        leaf = episode.leaves[field]
        is_repeated = (leaf[1:] == leaf[:-1]) | (leaf[1:] != leaf[1:])
        is_padding[1:] &= is_repeated.all(axis=tuple(range(1, leaf.ndim)))
    return episode.take(slice(np.flatnonzero(~is_padding)[-1] + 1))


def byte_positions(layout: Layout, offsets: list[int]) -> Array:
    """Where the compiled loops find these fields in a packed row. Empty if it has none."""
    fields = step_type_fields(layout)
    if not fields:
        return np.empty(0, np.int64)
    masks: list[int] = []
    discounts = layout.under("discount")
    for spec in (layout.specs[field] for field in discounts):
        last_byte = 0xFF if spec.dtype.kind in "biu" else 0x7F  # -0.0 is zero too.
        masks += ([0xFF] * (spec.dtype.itemsize - 1) + [last_byte]) * spec.size
    starts = [offsets[field] for field in fields]
    sizes = [layout.specs[field].nbytes for field in fields]
    return np.array([*starts, *sizes, offsets[discounts[0]], *masks], np.int64)


@inline
def are_legal(columns: Array, count: int, positions: Array) -> bool:
    """Checks the step types in the bytes of `count` rows, which lie field after field."""
    for field in (STEP_TYPE_AT, NEXT_STEP_TYPE_AT):
        start, size = positions[field] * count, positions[_STEP_TYPE_SIZE + field]
        for at in range(start, start + count * size, size):
            if columns[at] > LAST:
                return False
            for high_byte in range(at + 1, at + size):
                if columns[high_byte]:
                    return False
    return True


@inline
def of_packed_row(data: Array, slot: int, positions: Array) -> tuple[int, int, bool]:
    """The step type, the next step type, and whether the discount is zero."""
    if not len(positions):
        return NO_STEP_TYPE, NO_STEP_TYPE, False
    bits = 0
    for byte in range(len(positions) - _MASKS):
        bits |= data[slot, positions[_DISCOUNT_AT] + byte] & positions[_MASKS + byte]
    step_type = np.int64(data[slot, positions[STEP_TYPE_AT]])
    next_step_type = np.int64(data[slot, positions[NEXT_STEP_TYPE_AT]])
    return int(step_type), int(next_step_type), bits == 0
