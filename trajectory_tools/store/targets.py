"""Where a column puts the values that it decodes: straight into the memory of a batch."""

from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.native import address, long_kernel, memcpy


class Targets(NamedTuple):
    """Room for one value of `spec` at each of `starts`."""

    spec: Spec
    memory: Array  # Of bytes.
    starts: Array

    @classmethod
    def of(cls, values: Array) -> "Targets":
        """The lines of a contiguous array."""
        spec = Spec(values.shape[1:], values.dtype)
        return cls(spec, values.reshape(-1).view(np.uint8), np.arange(len(values)) * spec.nbytes)

    def arrays(self) -> list[Array]:
        shape, dtype = self.spec.shape, self.spec.dtype
        return [np.ndarray(shape, dtype, self.memory, start) for start in self.starts.tolist()]

    def take(self, index: Array | slice) -> "Targets":
        return self._replace(starts=self.starts[index])

    def fill(self, values: bytes | Array) -> None:
        """Copies in values that lie one after another."""
        source, size = np.frombuffer(values, np.uint8), self.spec.nbytes
        if len(source) != len(self.starts) * size:
            raise ValueError(f"{len(source):,} bytes are not {len(self.starts):,} of {self.spec}")
        copy_each(self.memory, self.starts, source, np.arange(len(self.starts)) * size, size)


@long_kernel
def copy_each(target: Array, to: Array, source: Array, starts: Array, size: int) -> None:
    """Copies `size` bytes from each start. A negative start gives zeros."""
    for i in range(len(to)):
        if starts[i] < 0:
            target[to[i] : to[i] + size] = 0
        else:
            memcpy(address(target) + to[i], address(source) + starts[i], size)
