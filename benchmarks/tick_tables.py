"""How the peers hold a tick: one array `[copies, agents, columns]`, which is cheap to pass on."""

import numpy as np

STEP_TYPE, REWARD, DISCOUNT, OBSERVATION = 0, 1, 2, slice(3, None)


def empty(copies: int, agents: int, observation_width: int) -> np.ndarray:
    return np.zeros((copies, agents, OBSERVATION.start + observation_width), np.float32)


class Rows:
    """A ring of ticks and their actions. A row's outcome is in the tick after it."""

    def __init__(self, ticks: int, table: np.ndarray) -> None:
        self._tables = np.zeros((ticks, *table.shape), table.dtype)
        self._actions = np.zeros((ticks, *table.shape[:2]), np.int64)
        self._added = 0

    def add(self, table: np.ndarray, actions: np.ndarray) -> None:
        slot = self._added % len(self._tables)
        self._tables[slot], self._actions[slot] = table, actions
        self._added += 1

    def num_frames(self) -> int:
        return self._actions[: self._added].size
