"""Starts Ray on loopback, or joins a cluster, for as long as a driver needs it."""

import contextlib
import os
import socket
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any
from unittest import mock

try:
    import ray as ray
except ImportError as error:
    raise ImportError(
        "RayDriver needs Ray. Install trajectory-tools with its `ray` extra."
    ) from error

# Ray asks the cloud's metadata service about any TPU that it finds, so it is told of none.
NODE_OPTIONS: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
_ANSWER_SECONDS = 10
_SETTINGS = {
    # Despite its name it holds on Linux too. Without it Ray finds its address by opening a socket
    # towards a public one, even when given 127.0.0.1, and then listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def loopback() -> Iterator[None]:
    """Nodes started inside it with `NODE_OPTIONS` listen on loopback and contact no other host."""
    with (
        mock.patch.dict(os.environ, _SETTINGS),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # Read at import.
        # With the dashboard and usage reports off, this process still starts, only to probe the
        # metadata addresses of three clouds. Ray has no setting for that.
        mock.patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


class _Connection:
    """The last driver to leave shuts Ray down, unless the user started it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None  # None if the user connected.

    @contextlib.contextmanager
    def use(self, address: str | None) -> Iterator[bool]:
        """Yields whether the cluster is a local one of our own."""
        with self._lock:
            if not ray.is_initialized():
                self._connect(address)
            elif address not in (
                None,
                "auto",
                self._address,
                ray.get_runtime_context().gcs_address,
            ):
                raise ValueError(
                    f"Ray is already connected elsewhere, so it cannot join {address!r}. Leave "
                    "address out to use that connection, or close it first."
                )
            self._users += 1
        try:
            yield self._address == "local"
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._address is not None:
                    self._address = None
                    ray.shutdown()

    def _connect(self, address: str | None) -> None:
        origin = "address"
        if address in (None, "auto") and os.getenv("RAY_ADDRESS"):  # As in `ray.init`.
            origin, address = "RAY_ADDRESS", os.environ["RAY_ADDRESS"]
        address = address or "local"
        if address == "local":
            with loopback():
                ray.init("local", **NODE_OPTIONS)
        else:
            if address != "auto":
                _check_answers(address, origin)
            ray.init(address)
        self._address = address


def _check_answers(address: str, origin: str) -> None:
    """Ray itself keeps trying for many minutes. An address without a port is left to it."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:
            socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"no Ray cluster answers at {origin}={address!r} ({error}). Start the cluster, or "
            'pass address="local" for a new one on this machine.'
        ) from None


connection = _Connection().use


def check_connected() -> None:
    """Any call after `ray.shutdown()` would start a new Ray, without our settings."""
    if not ray.is_initialized():
        raise RuntimeError("Ray was shut down while this driver was using it")
