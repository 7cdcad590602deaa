"""What the learner sends to make an actor."""

import os
from collections.abc import Hashable
from typing import Any, NamedTuple, TypedDict

import cloudpickle

from trajectory_tools.disk import paths

UNSENDABLE = (
    "the policies cannot be sent to the actors ({!r}). Also pass policy_factory, a function from "
    "the environment to new policies of the same structure."
)


class WriterOptions(TypedDict, total=False):
    """The arguments of `TFRecordWriter` that actors can be given."""

    shard_bytes: int
    keep_bytes: int | None
    compression: str | None
    flush_seconds: float
    metadata: dict[str, Any] | None


class Plan(NamedTuple):
    """What all actors are made from. The user's objects are pickled once, at construction."""

    make_copies: bytes
    policies: bytes  # With the variables that they use, so that both stay the same objects.
    by_factory: bool
    record: list[Hashable] | None
    jit_compile: bool | None
    sends_rows: bool
    writer: dict[str, Any] | None  # Arguments of a `TFRecordWriter`.


def pickled(policies: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(policies))
    except Exception as error:
        raise TypeError(UNSENDABLE.format(error)) from error


def writer_arguments(
    directory: str | os.PathLike[str] | None, options: WriterOptions
) -> dict[str, Any] | None:
    if directory is None:
        if options:
            raise ValueError("writer_options need a directory")
        return None
    if {"name", "overwrite", "directory"} & set(options):
        raise ValueError("actors name their own writers, and never overwrite each other's shards")
    return {"directory": paths.resolve(directory), **options}
