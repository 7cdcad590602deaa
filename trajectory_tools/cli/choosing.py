"""The episodes that `convert` keeps."""

import fractions
import math
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.datasets.selecting import select
from trajectory_tools.schema import display
from trajectory_tools.schema.specs import Array
from trajectory_tools.sources.source import Source

_PREFIX = "metadata/"
_TRUTHS = {"true": 1, "false": 0}
_MOST_SHOWN = 5


class Choice(NamedTuple):
    source: Source
    kept: int
    among: int


def choose(source: Source, best: str | None, min_length: int | None, where: list[str]) -> Choice:
    """The best share is taken last, of the whole episodes that meet the other conditions."""
    share = None if best is None else _share(best)
    counts = []

    def mask_of(table: dict[Any, Any]) -> Array:
        mask: Array = table["length"] >= (min_length or 0)
        for condition in where:
            mask &= _meets(table, condition)
        if share is not None:
            mask &= np.isin(table["ending"], ["terminated", "truncated"])
            lines = np.flatnonzero(mask)
            if len(unranked := table["id"][lines[np.isnan(table["total_reward"][lines])]]):
                raise ValueError(
                    f"--best ranks episodes by their rewards, and episode {unranked[0]} has a "
                    "reward of NaN. Choose with --where or --min-length instead."
                )
            ranked = lines[np.argsort(-table["total_reward"][lines], kind="stable")]
            mask[ranked[math.ceil(share * len(lines)) :]] = False
        ids = table["id"]
        counts.extend([len(np.setdiff1d(ids[mask], ids[~mask])), len(np.unique(ids))])
        if not counts[0]:
            raise ValueError(
                f"none of the {display.counted(counts[1], 'episode')} meets all the conditions. "
                "Loosen them; inspect shows what there is."
            )
        return mask

    return Choice(select(source, mask_of), *counts)


def _share(text: str) -> fractions.Fraction:
    """Exact, so that 0.07 of 100 is 7."""
    try:
        share = fractions.Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < share <= 1:
            return share
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError(f"--best must be a share above 0 and up to 1, as 0.1 or 10%, found {text!r}")


def _meets(table: dict[Any, Any], condition: str) -> Array:
    name, equals, text = condition.partition("=")
    if not equals:
        raise ValueError(f"--where must be NAME=VALUE, as in success=true, found {condition!r}")
    name = name.strip()
    names = [key.removeprefix(_PREFIX) for key in table if str(key).startswith(_PREFIX)]
    if name not in names:
        name = name.removeprefix(_PREFIX)
    if name not in names:
        known = display.printable(", ".join(names)) or "none"
        raise ValueError(f"--where: the episodes have no metadata {name!r}; they have {known}")
    values = [_single(name, value) for value in table[_PREFIX + name]]
    mask = np.array([_is_written_as(value, text) for value in values])
    if not mask.any():
        shown = list(dict.fromkeys(repr(np.asarray(value).item()) for value in values))
        raise ValueError(
            f"--where: no episode has {text!r} for {name!r}. Its values include "
            f"{', '.join(shown[:_MOST_SHOWN])}."
        )
    return mask


def _single(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.size != 1:
        raise ValueError(
            f"--where compares single values, and {name!r} has the shape {value.shape}. Choose by "
            "it in Python, with datasets.select."
        )
    return value.flat[0]


def _is_written_as(value: Any, text: str) -> bool:
    """The stored value's type says how the text is read."""
    if value is None:
        return False
    if isinstance(value, str | bytes):
        return value in (text, text.encode(errors="surrogateescape"))
    number = _number(text)
    if number is None or not isinstance(value, float | np.floating):
        return bool(value == number)
    # A column that some episodes lack no longer shows whether its numbers were float32.
    with np.errstate(over="ignore"):
        return bool(value == number) or float(value) == float(np.float32(number))


def _number(text: str) -> float | None:
    word = text.strip().lower()
    if word in _TRUTHS:
        return _TRUTHS[word]
    for parse in (int, float):  # A large seed is no float.
        try:
            return parse(word)
        except ValueError:
            continue
    return None
