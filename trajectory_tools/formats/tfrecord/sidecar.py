"""The `.spec` file beside each shard.

Its first record is the spec as TF-Agents can read it, and all that TF-Agents looks at. We add a
second record with the true spec, which may have booleans, strings and wide unsigned integers.
"""

import contextlib
import functools
import gzip
import zlib
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import unknown
from trajectory_tools.formats.tfrecord import manifest, records, spec_protos
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Layout, Spec
from trajectory_tools.schema.trajectories import named_tuple

SUFFIX = ".spec"
MAX_SPEC_BYTES = 64 << 20
MAX_FIELDS = 10_000
MAX_NESTING = 24
_NATIVE = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16"]
_SAME_BITS = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}


class Sidecar(NamedTuple):
    layout: Layout
    ours: bool


def portable(spec: Spec) -> Spec | None:
    """How TF-Agents is told to see a field: the same bits as a dtype it knows, or not at all."""
    if spec.is_text or not spec.size:
        return None
    if spec.dtype.name in _NATIVE:
        return spec
    if spec.dtype.itemsize not in _SAME_BITS:
        raise ValueError(f"dtype {spec.dtype} cannot be written. Store it as two real fields.")
    return Spec(spec.shape, np.dtype(_SAME_BITS[spec.dtype.itemsize]))


def encode(spec: Any) -> bytes:
    from trajectory_tools.bridge.internals import encode_specs  # Reading needs no TensorFlow.
    from trajectory_tools.bridge.tensors import tensor_specs

    layout = Layout(spec)
    if len(layout.specs) > MAX_FIELDS or max(map(len, layout.paths), default=0) > MAX_NESTING:
        raise ValueError(f"a spec is limited to {MAX_FIELDS:,} fields, nested {MAX_NESTING} deep")
    try:
        return encode_specs(tensor_specs(layout.spec))
    except TypeError:
        raise ValueError(f"the keys of dicts must be strings, found {layout.paths}") from None


def contents(layout: Layout) -> bytes:
    """The bytes of the file."""
    if len(set(layout.names)) < len(layout.names):
        twice = next(name for name in layout.names if layout.names.count(name) > 1)
        raise ValueError(f"two fields would both be stored as {twice!r}. Rename one.")
    seen = map_leaves(lambda spec: portable(spec) or (), layout.spec)
    return records.frame([encode(seen), encode(layout.spec)])


def checksum(layout: Layout) -> int:
    """Of the fields' names, dtypes and shapes, whatever their order."""
    return manifest.checksum(layout.describe())


def path_of(shard: str) -> str:
    path = shard + SUFFIX
    if not filesystem.exists(path) and shard.endswith(".gz"):
        return shard.removesuffix(".gz") + SUFFIX
    return path


def _is_tfrecord(path: str) -> bool:
    """Whether it starts with a length and its checksum. An empty one has only its name."""
    start, is_gzip = b"", records.is_gzip(path)
    with (
        filesystem.opened(path, "rb") as file,
        contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile),
    ):
        start = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(12)
    if not start:
        return ".tfrecord" in paths.name(path)
    return start == records.frame([start[:8]])[-12:]  # A payload is followed by its checksum too.


def read(shard: str) -> Sidecar:
    path = path_of(shard)
    if not filesystem.exists(path):
        if not _is_tfrecord(shard):
            raise unknown.error(shard)
        raise FileNotFoundError(
            f"{shard}: its sidecar {path} is missing. That file holds the shapes and dtypes; copy "
            "it from beside any shard of the same run."
        )
    found: list[bytes] = []
    try:
        for payloads in records.read(path):
            found += payloads
            if len(found) > 2 or sum(map(len, found)) > MAX_SPEC_BYTES:
                raise ValueError("it is over the limit of two records and 64 MiB")
        if not found:
            raise ValueError("it is empty")
        return Sidecar(decode(found[-1]), len(found) == 2)
    except records.DamagedFile:
        raise ValueError(f"{path}: the spec is damaged. Copy it from another shard.") from None
    except ValueError as error:
        raise ValueError(f"{path}: not a usable spec: {error}") from None


@functools.lru_cache(maxsize=32)
def decode(payload: bytes) -> Layout:
    leaves: list[Spec] = []
    try:
        layout = Layout(_nest(spec_protos.parse(payload), 0, leaves))
    except (DecodeError, TypeError, KeyError, SyntaxError) as error:
        raise ValueError(str(error)) from None
    if not leaves:
        raise ValueError("it has no field")
    return layout


def _nest(value: Any, depth: int, leaves: list[Spec]) -> Any:
    if depth > MAX_NESTING or len(leaves) >= MAX_FIELDS:
        raise ValueError(
            f"it is over the limit of {MAX_FIELDS:,} fields, nested {MAX_NESTING} deep"
        )
    kind = value.WhichOneof("kind")
    node = getattr(value, kind or "none_value")
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        leaves.append(_leaf(node, kind != "tensor_spec_value"))
        return leaves[-1]
    if kind == "dict_value":
        entries = {pair.key: pair.value for pair in node.fields}
        return {key: _nest(entries[key], depth + 1, leaves) for key in sorted(entries)}
    if kind in ("list_value", "tuple_value"):
        return tuple(_nest(child, depth + 1, leaves) for child in node.values)
    if kind == "named_tuple_value":
        children = [_nest(pair.value, depth + 1, leaves) for pair in node.values]
        return named_tuple(node.name, tuple(pair.key for pair in node.values))(*children)
    if kind == "none_value":
        return ()
    raise ValueError("it holds something else where a tensor spec should be")


def _leaf(node: Any, bounded: bool) -> Spec:
    shape = tuple(dim.size for dim in node.shape.dim)
    if node.shape.unknown_rank or len(shape) > 16 or min(shape, default=0) < 0:
        raise ValueError(f"a field has the shape {shape}; at most 16 known sizes are allowed")
    spec = Spec(shape, spec_protos.dtype_of(node.dtype))
    if Spec(tuple(max(n, 1) for n in shape), spec.dtype).nbytes > records.MAX_RECORD_BYTES:
        raise ValueError(f"a field of {spec} is over the limit of 1 GiB a row")
    limits = [_bound(node.minimum, spec), _bound(node.maximum, spec)] if bounded else [None, None]
    return Spec(shape, spec.dtype, limits[0], limits[1], node.name or None)


def _bound(proto: Any, spec: Spec) -> Any:
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    np.broadcast_to(np.broadcast_to(0, shape), spec.shape)  # Raises unless it fits the field.
    if np.prod(shape) > max(proto.ByteSize(), 1):
        raise ValueError(f"a bound claims the shape {shape} without holding its values")
    return spec_protos.array_of(proto, shape)
