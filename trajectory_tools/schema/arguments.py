"""Checks of the arguments that many calls share."""

import numbers
from collections.abc import Sequence
from typing import Literal

MOST_ROWS = 2**31 - 1  # The links between rows are int32.
MOST_STEPS = 2**16 - 1  # Of history, or of an n-step return.

Padding = Literal["repeat", "zeros"]


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = MOST_ROWS) -> int:
    """The value as an int. A float such as 1e6 will do, and a bool will not."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        number = int(value)  # type: ignore[call-overload]
        if least <= number and (most is None or number <= most):
            return int(number)
    limits = f"from {least} up" if most is None else f"from {least} to {most:,}"
    raise ValueError(f"{name} must be a whole number {limits}, found {value!r}")


def check_padding(pad: str) -> None:
    if pad not in ("repeat", "zeros"):
        raise ValueError(f'pad must be "repeat" or "zeros", found {pad!r}')


def field_names(fields: Sequence[str] | None) -> tuple[str, ...] | None:
    """A lone name counts as a list of one."""
    if fields is None:
        return None
    names = (fields,) if isinstance(fields, str) else tuple(fields)
    return tuple(map(str, names))
