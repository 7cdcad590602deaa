"""What runs in a worker's process."""

import pickle
import traceback
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs import launching
from trajectory_tools.collectors.envs.mailbox import Mailbox
from trajectory_tools.collectors.envs.steps import Copies, Tick, newest
from trajectory_tools.schema.specs import Array


def serve() -> None:
    """A worker's life: makes its copies, then answers each request with a tick."""
    pipe, mailbox = launching.attach()
    server: _Server | None = None
    try:
        while True:
            request, failure, reply = pipe.recv(), "", None
            try:
                if server is None:
                    copies = pickle.loads(request)()
                    server = _Server(copies, mailbox)
                    reply = copies.size, copies.traits, len(copies.local_envs())
                else:
                    command, *arguments = request
                    reply = getattr(server, command)(*arguments)
            except BaseException:
                failure = traceback.format_exc()
            pipe.send_bytes(pickle.dumps((failure, reply), pickle.HIGHEST_PROTOCOL))
    except (EOFError, OSError):
        if server is not None:
            server.copies.close()


class _Server:
    """The commands that a worker answers."""

    def __init__(self, copies: Copies, mailbox: Mailbox) -> None:
        self.copies, self._mailbox = copies, mailbox
        self._told = 0  # How many of the specs the driver has been sent.

    def reset(self, seeds: Sequence[int] | None) -> Any:
        self._told = 0
        return self._reply(self.copies.reset(seeds))

    def step(self, raw_actions: dict[Hashable, list[bytes]], active: Array | None) -> Any:
        copies = self.copies
        actions = {
            agent: [
                np.frombuffer(raw, spec.dtype).reshape(copies.size, *spec.shape)
                for raw, spec in zip(leaves, copies.specs[agent].action.specs)
            ]
            for agent, leaves in raw_actions.items()
            if agent in copies.specs
        }
        return self._reply(copies.step(actions, active))

    def statistics(self) -> list[Any]:
        return self.copies.statistics()

    def freeze_statistics(self, statistics: list[Any]) -> None:
        self.copies.freeze_statistics(statistics)

    def _reply(self, tick: Tick) -> Any:
        """The specs of the agents that are new to the driver, the agents of a tick's two
        tables, and the sizes of their records, which are in the mailbox."""
        new_specs = newest(self.copies.specs, self._told)
        self._told += len(new_specs)
        records = [*tick.final.values(), *tick.acting.values()]
        self._mailbox.put(records)
        return new_specs, list(tick.final), list(tick.acting), [one.nbytes for one in records]
