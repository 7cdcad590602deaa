"""Keeps the API reference and the pictures of the views true to the code."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
import runpy

import numpy as np
import pytest

import trajectory_tools as tt
from docs import api_members, draw_views
from trajectory_tools import _legacy_keras, collectors, datasets
from trajectory_tools.schema import trajectories

ENTRIES = api_members.entries()


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}"


@pytest.fixture(scope="module")
def documented():
    """Each entry's object. For TF-Agents' classes, the site shows our own stand-ins."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_legacy_keras, "wanted", lambda: False)
        stand_ins = runpy.run_path(trajectories.__file__, run_name="stand_ins")
    found = {entry: pkgutil.resolve_name(entry.name) for entry in ENTRIES}
    return {
        entry: stand_ins[value.__name__] if value.__module__.startswith("tf_agents") else value
        for entry, value in found.items()
    }


def calls_of(documented):
    """The name and object of each function, constructor, method and property."""
    for entry, value in documented.items():
        if entry.is_called:
            yield entry.name, value
        if inspect.isclass(value):
            for name, member in api_members.members(value).items():
                yield f"{entry.name}.{name}", member


def described(value, section):
    """The names that a section of the docstring lists."""
    body = re.search(rf"^{section}:\n((?:    .*\n?)+)", inspect.cleandoc(value.__doc__), re.M)
    lines = re.findall(r"^    (\w[\w, ]*): \S", body[1], re.M) if body else []
    return sorted(name for line in lines for name in line.split(", "))


def test_each_public_name_has_one_entry():
    listed = [entry.name for entry in ENTRIES]
    public = [name for module in (tt, collectors, datasets) for name in public_names(module)]
    assert {name: listed.count(name) for name in public} == dict.fromkeys(public, 1)


def test_each_class_that_a_public_call_returns_has_an_entry(documented):
    def classes_in(annotation):
        if inspect.isclass(annotation):
            yield annotation
        for argument in getattr(annotation, "__args__", ()):
            yield from classes_in(argument)

    returned = set()
    for _, call in calls_of(documented):
        function = call.fget if isinstance(call, property) else call
        returned.update(classes_in(getattr(function, "__annotations__", {}).get("return")))
    ours = {one for one in returned if one.__module__.startswith("trajectory_tools")}
    assert collectors.Result in ours
    missing = {one.__name__ for one in ours} - {value.__name__ for value in documented.values()}
    assert missing <= {"HasShapeAndDtype", "Policy", "StockPolicy"}  # Any spec, and any policy.


def test_everything_in_the_reference_has_a_docstring(documented):
    everything = dict(calls_of(documented)) | {entry.name: documented[entry] for entry in ENTRIES}
    assert "trajectory_tools.ReplayBuffer.save" in everything  # It is inherited.
    # A dataclass or a namedtuple with no docstring gets its signature as one, with no full stop.
    bare = [
        name
        for name, value in everything.items()
        if not (value.__doc__ or "").partition("\n")[0].endswith(".")
    ]
    assert bare == []


def test_the_described_arguments_are_those_of_the_signature(documented):
    calls = {name: call for name, call in calls_of(documented) if callable(call)}
    assert {name: described(call, "Args") for name, call in calls.items()} == {
        name: sorted(api_members.signature(call).parameters) for name, call in calls.items()
    }


def test_the_described_attributes_of_a_result_are_its_fields(documented):
    found, expected = {}, {}
    for entry, value in documented.items():
        if entry.is_called or not (dataclasses.is_dataclass(value) or issubclass(value, tuple)):
            continue
        fields = inspect.signature(value).parameters
        expected[entry.name] = sorted(f for f in fields if not api_members.is_internal(value, f))
        found[entry.name] = described(value, "Attributes")
    assert found == expected and found["trajectory_tools.Info"]


@pytest.mark.slow
def test_the_examples_in_docstrings_give_what_they_show(documented, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False)
    for name, call in calls_of(documented):
        imports = {"np": np, "tt": tt, "collectors": collectors, "datasets": datasets}
        runner.run(doctest.DocTestParser().get_doctest(call.__doc__, imports, name, None, 0))
    assert runner.tries > 40 and runner.failures == 0


@pytest.mark.slow
def test_the_pictures_show_what_the_views_give():
    stored = {path: path.read_text("utf-8") for path in draw_views.PAGE.parent.glob("pictures/*")}
    assert stored == draw_views.pictures(), "run `python docs/draw_views.py`"


def test_each_view_has_a_picture():
    views = [name for name in tt.__all__ if hasattr(getattr(tt, name), "reach")]
    page = draw_views.PAGE.read_text("utf-8")
    assert sorted(set(re.findall(r"all_items\(tt\.(\w+)\(.*\n```\n\n!\[", page))) == views
