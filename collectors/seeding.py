"""Where a driver's random numbers come from."""

import dataclasses
import enum
import secrets

import numpy as np

from trajectory_tools.schema.arguments import whole_number


class Purpose(enum.IntEnum):
    ENVIRONMENT = 0
    POLICIES = 1
    EPISODE_IDS = 2
    EVALUATION = 3
    ACTOR = 4


@dataclasses.dataclass
class Seeding:
    """Every start is seeded from the seed and from how far the run has come, so none recurs."""

    seed: int
    position: int = 0  # It grows with the steps, and never falls.

    @classmethod
    def of(cls, seed: int | None) -> "Seeding":
        if seed is None:
            return cls(secrets.randbits(128))
        return cls(whole_number("seed", seed, least=0, most=None))

    def sequence(self, purpose: Purpose, number: int = 0) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(purpose, number, self.position))

    def numbers(self, purpose: Purpose, count: int) -> list[int]:
        """Of 31 bits, which any environment takes. The first ones do not depend on `count`."""
        numbers: list[int] = (self.sequence(purpose).generate_state(count) >> 1).tolist()
        return numbers

    def branch(self, purpose: Purpose, number: int) -> "Seeding":
        """For a run of its own, which shares nothing with this one."""
        state = self.sequence(purpose, number).generate_state(4)
        return Seeding(int.from_bytes(state.tobytes(), "little"))
