"""Nests: values in dicts, tuples, lists and namedtuples. Every walk over one is here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

Path = tuple[Any, ...]
"""The keys, fields or indices that lead to a leaf."""


def path_name(path: Path) -> str:
    return "/".join(map(str, path))


def children(node: Any) -> dict[Any, Any] | None:
    """The entries of a container by key, field or index. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    return {} if node is None else None


def map_with_paths(
    function: Callable[[Path, Any], Any], nest: Any, path: Path = (), lists_are_leaves: bool = False
) -> Any:
    """Mappings come back as dicts; lists and None, as tf.data wants, as tuples."""
    entries = children(nest)
    if entries is None or (lists_are_leaves and isinstance(nest, list)):
        return function(path, nest)
    mapped = {
        key: map_with_paths(function, child, (*path, key), lists_are_leaves)
        for key, child in entries.items()
    }
    if isinstance(nest, Mapping):
        return mapped
    if hasattr(nest, "_fields"):
        return nest.__class__(**mapped)  # `type` would give the proxy that tf.Module wraps it in.
    return tuple(mapped.values())


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    return map_with_paths(lambda _, leaf: function(leaf), nest)


def walk(nest: Any, path: Path = (), lists_are_leaves: bool = False) -> Iterator[tuple[Path, Any]]:
    """Paths and leaves, in the order that both TensorFlow and optree flatten in."""
    entries = children(nest)
    if entries is None or (lists_are_leaves and isinstance(nest, list)):
        yield path, nest
        return
    for key in sorted(entries) if isinstance(nest, Mapping) else entries:
        yield from walk(entries[key], (*path, key), lists_are_leaves)


def leaves_like(template: Any, nest: Any, path: Path = ()) -> Iterator[Any]:
    """The parts of `nest` that stand where `template` has its leaves, matched by name."""
    expected = children(template)
    if expected is None:
        yield nest
        return
    found = children(nest)
    if found is None or found.keys() != expected.keys():
        where = f"field {path_name(path)!r}" if path else "the row"
        raise ValueError(
            f"{where}: expected the entries {list(expected)}, found "
            f"{'a single value' if found is None else list(found)}. "
            "Give it the structure of its spec."
        )
    for key in sorted(expected) if isinstance(template, Mapping) else expected:
        yield from leaves_like(expected[key], found[key], (*path, key))


def value_at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = getattr(nest, key) if hasattr(nest, "_fields") else nest[key]
    return nest


def from_paths(values: Mapping[Path, Any]) -> dict[Any, Any]:
    """Dicts that hold each value at its path."""
    root: dict[Any, Any] = {}
    for path, value in values.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return root


def selected(names: Iterable[str], fields: Sequence[str]) -> list[str]:
    """The names of the observation's leaves that are among the `fields`, or below one."""
    names, found = list(names), set()
    for field in fields:
        below = {name for name in names if f"{name}/".startswith(f"{field}/")}
        if not below:
            has = "is one array, so leave fields= out" if names == [""] else f"has {names}"
            raise ValueError(f"the observation has no field {field!r}; it {has}")
        found |= below
    return [name for name in names if name in found]


def select(nest: Any, fields: Sequence[str]) -> Any:
    """Dicts with only these fields, each a key or keys joined by slashes."""
    if not isinstance(nest, dict):
        raise ValueError(f"fields selects keys of dicts, and {fields[0]!r} is not in one")
    kept = {}
    for key, child in nest.items():
        prefix = f"{key}/"
        below = [field.removeprefix(prefix) for field in fields if field.startswith(prefix)]
        if any(prefix.startswith(f"{field}/") for field in fields):
            kept[key] = child
        elif below:
            kept[key] = select(child, below)
    return kept
