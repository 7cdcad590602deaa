"""Memory and machine-level helpers for the compiled loops."""

import collections
import contextlib
import functools
import hashlib
import itertools
import mmap
import pathlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.scratch_file import GrowingFile

F = TypeVar("F", bound=Callable[..., Any])
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13.
# A fork then has its own copy. Windows has neither forks nor flags.
_PRIVATE: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
)
_HUGE_PAGES_FROM = 4 << 20
_STAGGER, _MOST_STAGGER = 67 * 64, 1 << 16
_reservations = itertools.count()
_MOST_SPARE_BYTES = 128 << 20
_spare: collections.deque[Any] = collections.deque(maxlen=3)
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)
_BYTES = ir.IntType(8).as_pointer()


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(pathlib.Path(__file__).parent.parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _compiled(function: Any, **options: bool) -> Any:
    # Numba's cache notices a change to a kernel's own file, but not to the helpers and constants
    # that it takes from others, nor to NumPy, whose dtypes it pickles. The cache's files are named
    # after the function.
    function.__qualname__ += f"_{source_digest()}_numpy{np.__version__.partition('.')[0]}"
    compiled = numba.njit(error_model="numpy", **options)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable, so each process compiles.
        compiled.enable_caching()
    return compiled


def kernel(function: F) -> F:
    """Compiles a function on first use, and caches the result on disk."""
    return cast(F, _compiled(function))


def long_kernel(function: F) -> F:
    """A kernel that lets other threads run meanwhile."""
    return cast(F, _compiled(function, nogil=True))


def inline(function: F) -> F:
    """A helper of kernels. Inlining spares the reference counting of its arrays."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


def reserve(shape: tuple[int, ...], dtype: Any, directory: str | None = None) -> Array:
    """Zeros that take memory only once written to, or that live in a file in `directory`."""
    size = max(int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize, 1)
    if directory is not None:
        return np.ndarray(shape, dtype, GrowingFile(directory, size).memory)
    # Agents are read at the same slots. Staggered, those do not compete for one set of the cache.
    offset = next(_reservations) * _STAGGER % _MOST_STAGGER
    memory = anonymous_memory(offset + size)
    if size >= _HUGE_PAGES_FROM:
        advise(memory, "MADV_HUGEPAGE")  # Random reads otherwise wait on page tables.
    return np.ndarray(shape, dtype, memory, offset)


def anonymous_memory(size: int) -> mmap.mmap:
    """Windows counts all of it against RAM and the paging file, even before it is written to."""
    return mmap.mmap(-1, size, **_PRIVATE)


def advise(memory: mmap.mmap, advice: str, *start_and_length: int) -> None:
    """A hint that changes only speed or the use of RAM. Not every system takes every hint."""
    if hasattr(mmap, advice) and hasattr(memory, "madvise"):
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, advice), *start_and_length)


def recycled(size: int, spare: collections.deque[Any] = _spare) -> Array:
    """Uninitialised bytes, in the memory of a dead array if one fits: fresh pages cost more than
    filling them does. The memory is spare again once no view of the result is left."""
    try:
        memory = spare.pop()
    except IndexError:
        memory = None
    if memory is None or not size <= len(memory) <= 2 * size:
        memory = reserve((size,), np.uint8).base
    array: Array = np.ndarray((size,), np.uint8, memory)
    if size <= _MOST_SPARE_BYTES:
        weakref.finalize(array, spare.append, memory).atexit = False
    return array


def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return numba.void(numba.intp, numba.intp, numba.intp), emit


def _memzero(typing: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[1], 0)

    return numba.void(numba.intp, numba.intp), emit


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), word(0), word(3), word(1)])

    return numba.void(numba.intp), emit


def _byte_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(args[0], _BYTES)), ir.IntType(64))

    return numba.int64(numba.intp), emit


byte_at = intrinsic(_byte_at)
memcpy, memzero, prefetch = intrinsic(_memcpy), intrinsic(_memzero), intrinsic(_prefetch)


@inline
def address(array: Array) -> int:
    return np.intp(array.ctypes.data)  # type: ignore[return-value]


@inline
def copy(target: int, source: int, size: int) -> None:
    """memcpy, with small sizes as two overlapping moves of a fixed width and no call."""
    if size == 4:
        memcpy(target, source, 4)
    elif size < 8 or size > 128:
        memcpy(target, source, size)
    elif size <= 16:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif size <= 32:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif size <= 64:
        memcpy(target, source, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    else:
        memcpy(target, source, 64)
        memcpy(target + size - 64, source + size - 64, 64)


def random_state(seed: int | None) -> Array:
    """The one word of state that `uniform` advances."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)


@kernel
def states_at(seed: int, positions: Array) -> Array:
    """A word of state for each item, which depends only on the seed and the item's position."""
    states = np.empty(len(positions), np.uint64)
    for i in range(len(positions)):
        states[i] = scramble(np.uint64(seed) + np.uint64(positions[i]) * _GOLDEN_STEP)
    return states


@inline
def uniform(states: Array, item: int) -> float:
    """A number in [0, 1) from the SplitMix64 generator. Items have a word each, or share one."""
    word = np.uintp(min(item, len(states) - 1))
    states[word] += _GOLDEN_STEP
    return float(scramble(states[word]) >> np.uint64(11)) * 2.0**-53


@inline
def scramble(z: Any) -> Any:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
