"""Words and tables for people to read."""

import html
from collections.abc import Iterable, Sequence

from trajectory_tools.schema.specs import Layout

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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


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
    if len(leaves) > len(texts):
        texts.append(f"and {len(leaves) - len(texts)} more")
    return ", ".join(texts)
