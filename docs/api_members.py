"""What the API reference shows of a class or a function. The site and its tests both ask here."""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# Other modules of the package call these, so they have no underscore. Users do not.
INTERNAL = {
    "View": "field_numbers finish grid is_by_step is_ragged needed_fields needs picks reach "
    "relabel slides time_axis waits_for_end",
    "Hindsight": "picks relabel",
    "Saveable": "add_block store_for stores stores_for",
    "TFRecordWriter": "add_block",
    "Files": "stored_files",
    "Part": "agents_series episodes held_still of series whole",
    "Mixture": "components exact",
    "Driver": "deserialize serialize",
    "Environment": "check_stand_in claim is_claimed_by spec sync_twin twin",
    "Labels": "extras layout",
    "Policy": "bind distributions explore identity read recorded samples",
    "Wrapper": "actions around records spec",
    "Figure": "set",  # Matplotlib writes this into each subclass.
}
_ENTRY = re.compile(r"^\.\. auto(?:class|function):: ([\w.]+)(\(\))?$", re.MULTILINE)


class Entry(NamedTuple):
    name: str
    is_called: bool  # False for a class that users only get back. Its entry ends in `()`.


def entries() -> list[Entry]:
    pages = sorted(Path(__file__).parent.glob("api/*.md"))
    found = [match for page in pages for match in _ENTRY.findall(page.read_text("utf-8"))]
    return [Entry(name, is_called=not brackets) for name, brackets in found]


def is_internal(owner: type, name: str) -> bool:
    if name.startswith("_"):
        return name != "__call__"
    return any(name in INTERNAL.get(base.__name__, "").split() for base in owner.__mro__)


def members(owner: type) -> dict[str, Any]:
    """Its public methods and properties, with those that it inherits from classes of ours."""
    found = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("trajectory_tools"):
            found |= vars(base)
    kinds = property | functools.cached_property | classmethod | staticmethod
    return {
        name: member
        for name, member in found.items()
        if (inspect.isfunction(member) or isinstance(member, kinds))
        and not is_internal(owner, name)
    }


class _AsWritten(str):
    __repr__ = str.__str__


def signature(call: Any) -> inspect.Signature:
    """Its signature, with types as the source spells them. Python would expand every alias."""
    written = {
        name: _AsWritten(ast.unparse(node).strip("'")) for name, node in _annotations(call) if node
    }
    empty = inspect.Signature.empty
    parameters = [
        parameter.replace(annotation=written.get(name, empty))
        for name, parameter in inspect.signature(call).parameters.items()
        if name != "self"
    ]
    result = empty if inspect.isclass(call) else written.get("return", empty)
    return inspect.Signature(parameters, return_annotation=result)


def _annotations(call: Any) -> Iterator[tuple[str, ast.expr | None]]:
    if dataclasses.is_dataclass(call):
        for base in filter(dataclasses.is_dataclass, reversed(call.__mro__)):
            fields = [node for node in _source(base).body if isinstance(node, ast.AnnAssign)]
            yield from ((field.target.id, field.annotation) for field in fields)
    elif inspect.isclass(call):
        if inspect.isfunction(call.__init__):
            yield from _annotations(call.__init__)
    else:
        definition = _source(call)
        for argument in definition.args.args + definition.args.kwonlyargs:
            yield argument.arg, argument.annotation
        yield "return", definition.returns


def _source(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]
