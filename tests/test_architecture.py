"""Keeps the code as docs/architecture.md describes it."""

import ast
import inspect
from pathlib import Path
from typing import Any

import trajectory_tools as tt
from trajectory_tools import collectors, datasets
from trajectory_tools.collectors import wrappers

ROOT = Path(__file__).parent.parent
ROOMS = [
    "schema",
    "disk",
    "store",
    "views",
    "bridge",
    "formats",
    "buffers",
    "sources",
    "analysis",
    "datasets",
    "collectors",
    "cli",
]


def imports_of(file):
    """The full name of all that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_room_imports_only_those_before_it():
    folders = {
        path.parent.name: path.parent for path in ROOT.glob("trajectory_tools/*/__init__.py")
    }
    folders |= {name: ROOT / name for name in ("collectors", "datasets")}
    assert sorted(folders) == sorted(ROOMS)
    wrong = []
    for place, room in enumerate(ROOMS[:-1]):
        allowed = {*ROOMS[: place + 1], "_lazy", "_legacy_keras"}
        if room == "collectors":
            allowed.remove("datasets")
        for file in folders[room].rglob("*.py"):
            for name in imports_of(file):
                package, _, inside = name.partition(".")
                if package == "trajectory_tools" and inside.split(".")[0] not in allowed:
                    wrong.append(f"{file.relative_to(ROOT)} imports {name}")
    assert wrong == []


def test_tests_mirror_the_rooms_and_import_no_other_test():
    files = list(ROOT.glob("tests/**/test_*.py"))
    assert {file.parent.name for file in files} == {"tests", *ROOMS}
    ours = [name for file in files for name in imports_of(file) if name.startswith("tests.")]
    assert [name for name in ours if ".test_" in name] == []


def public_calls():
    found = [
        getattr(module, name)
        for module in (tt, datasets, collectors, tt.plots)
        for name in module.__all__
    ]
    found += [tt.testing.dummy_trajectory, *wrappers.Wrapper.__subclasses__()]
    for value in found:
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value) and not issubclass(value, tuple):
            for name, member in inspect.getmembers(value):
                function = member.fget if isinstance(member, property) else member
                is_public = not name.startswith("_") or name in ("__init__", "__call__")
                is_ours = str(getattr(function, "__module__", "")).startswith("trajectory_tools")
                if is_public and is_ours and inspect.isfunction(function):
                    yield function


def test_public_calls_have_real_types_and_named_keywords():
    calls, vague = list(public_calls()), set()
    assert len(calls) > 100
    for function in calls:
        signature = inspect.signature(function)
        annotations = [signature.return_annotation]
        for parameter in signature.parameters.values():
            annotations.append(
                Any if parameter.kind is parameter.VAR_KEYWORD else parameter.annotation
            )
        if any(annotation in (Any, "Any") for annotation in annotations):
            vague.add(function.__qualname__)
    assert vague == set()
