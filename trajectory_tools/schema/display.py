"""Tables for notebooks."""

import html
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Layout

if TYPE_CHECKING:
    from trajectory_tools.store.store import Store

_MOST_LINES = 20


def table(header: Sequence[str], lines: Iterable[Sequence[object]], caption: str = "") -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        # Jupyter typesets $...$ even in HTML output, unless the signs are in separate elements.
        texts = (html.escape(str(cell)).replace("$", "<span>$</span>") for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    shown = list(lines)
    if len(shown) > _MOST_LINES:
        shown[_MOST_LINES:] = [[f"and {len(shown) - _MOST_LINES} more"]]
    body = "".join(line("td", cells) for cells in shown)
    title = f"<caption>{html.escape(caption)}</caption>" if caption else ""
    return f"<table>{title}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def printable(name: object) -> str:
    """A name from data, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def part(layout: Layout, name: str) -> str:
    """The specs below one field of a row, in a few words."""
    leaves = layout.under(name)
    texts = [f"{layout.names[i][len(name) + 1 :]} {layout.specs[i]}".strip() for i in leaves[:4]]
    return ", ".join(texts + [f"and {len(leaves) - 4} more"] * (len(leaves) > 4))


def stores_table(stores: Mapping[Hashable, "Store"]) -> str:
    lines = []
    for agent, store in stores.items():
        line = [agent, f"{len(store):,}", f"{store.capacity:,}"]
        if store.ring is not None:
            layout = store.ring.layout
            line += [size(len(store) * layout.row_bytes)]
            line += [part(layout, "observation"), part(layout, "action")]
        lines += [line] * (agent is not JOINT)
    return table(["agent", "rows", "capacity", "size", "observation", "action"], lines)
