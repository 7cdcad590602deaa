"""Claims: who is writing in a folder, and what a writer that died has left there.

A claim is a hidden folder that belongs to one writer, and is also its scratch space. A writer makes
its own first and looks for the others' second, so of two that start together at least one sees the
other. That needs no atomic operation, so it holds on object stores too.

A local claim is live while its lock is held, which ends with the process. A remote one is live
while its owner keeps renewing it.
"""

import contextlib
import dataclasses
import os
import re
import secrets
import socket
import threading
import weakref
from collections.abc import Iterator

import filelock
import psutil

from trajectory_tools.disk import filesystem, paths

EXPIRY_SECONDS = 60.0

_PREFIX = ".trajectory-tools-"
_NAME = re.compile(rf"{re.escape(_PREFIX)}\w+-\w+-[\w-]+")  # Process, number, purpose.
_LOCK, _OWNER, _REVOKED = "lock", "owner", "revoked"
# What taking a lock raises while someone else holds it, or is removing its folder.
_RACES = (filelock.Timeout, FileExistsError, FileNotFoundError)
_ATTEMPTS = 10
_IMPORT = secrets.token_hex(6)
_held: weakref.WeakValueDictionary[str, "Claim"] = weakref.WeakValueDictionary()


def _process() -> str:
    """Differs between machines, and between a process and its forks."""
    return f"{_IMPORT}{os.getpid()}"


def _lock(claim: str) -> filelock.BaseFileLock:
    return filelock.FileLock(paths.join(claim, _LOCK), blocking=False, thread_local=False)


class Claim:
    """This process's claim on a folder, from `acquire` to `release`."""

    def __init__(self, folder: str, purpose: str) -> None:
        self.folder, self.purpose = folder, purpose
        self.path = ""
        self._resources = contextlib.ExitStack()

    def acquire(self) -> None:
        """Until a claim has an owner, another writer may take it for litter and remove it."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._create()
            except _RACES:
                self.release()
        return self._create()

    def _create(self) -> None:
        name = f"{_PREFIX}{_process()}-{secrets.token_hex(4)}-{self.purpose}"
        self.path = paths.join(self.folder, name)
        _held[name] = self
        filesystem.make_folders(self.path)
        if paths.is_url(self.path):
            _renew(self.path)
            released = threading.Event()
            self._resources.callback(weakref.finalize(self, released.set))
            threading.Thread(target=_keep_renewing, args=(self.path, released), daemon=True).start()
        else:
            lock = _lock(self.path)
            self._resources.callback(lock.release)
            lock.acquire()
            _renew(self.path)
            os.stat(lock.lock_file)  # Raises if we have locked a file that was just removed.

    def is_held(self) -> bool:
        marks = filesystem.names(self.path) if self.path else []
        return _OWNER in marks and _REVOKED not in marks

    def check(self) -> None:
        """Call it before each change that others can see."""
        if not self.is_held():
            raise FileExistsError(
                f"the writer has lost its claim on {self.folder}: the folder was moved or deleted, "
                "or another writer took it over"
            )

    def mark(self, name: str, contents: bytes = b"") -> None:
        """Tells others something. They may read the contents half written."""
        filesystem.write(paths.join(self.path, name), contents)

    def unmark(self, name: str) -> None:
        filesystem.remove(paths.join(self.path, name))

    def others(self) -> list["OtherClaim"]:
        return [OtherClaim(path, self.path) for path in claims_in(self.folder) if path != self.path]

    def abandon(self) -> None:
        """Ends the claim and leaves its folder, as a kill would, for the next writer to tidy."""
        _held.pop(paths.name(self.path), None)
        self.path = ""
        self._resources.close()

    def release(self) -> None:
        """What cannot be removed now is removed by the next writer."""
        path = self.path
        if not path:
            return
        with contextlib.suppress(OSError):
            try:
                _empty(path)
            finally:
                self.abandon()
            filesystem.remove_if_empty(path)


def claims_in(folder: str) -> list[str]:
    return [paths.join(folder, name) for name in filesystem.names(folder) if _NAME.fullmatch(name)]


@dataclasses.dataclass(frozen=True)
class OtherClaim:
    path: str
    observer: str  # The path of the claim that is looking at it.

    @property
    def purpose(self) -> str:
        return paths.name(self.path).removeprefix(_PREFIX).split("-", 2)[2]

    def revoke(self) -> None:
        """Makes sure that a claim that seemed dead stays so: a remote one may only have stalled."""
        if paths.is_url(self.path) and _OWNER in self.marks():
            filesystem.write(paths.join(self.path, _REVOKED), b"")

    def marks(self) -> list[str]:
        with contextlib.suppress(PermissionError):
            return filesystem.names(self.path)
        return []

    def is_live(self) -> bool:
        with self._seized() as is_dead:
            return not is_dead

    def remove_if_dead(self) -> None:
        is_empty = not self.marks()  # Nothing stops an empty remote claim from getting its owner.
        with self._seized() as is_dead:
            if not is_dead:
                return
            if not (is_empty and paths.is_url(self.path)):
                self.revoke()
                _empty(self.path)
        filesystem.remove_if_empty(self.path)

    @contextlib.contextmanager
    def _seized(self) -> Iterator[bool]:
        """Yields whether it is dead. If it is local and dead, it stays so meanwhile."""
        is_ours = paths.name(self.path).startswith(f"{_PREFIX}{_process()}-")
        if is_ours:  # On NFS, a process can take its own locks again.
            held = _held.get(paths.name(self.path))  # This may be a copy of its folder.
            yield held is None or not filesystem.is_same(held.path, self.path)
        elif paths.is_url(self.path):
            yield self._has_expired()
        else:
            lock = _lock(self.path)
            try:
                with contextlib.suppress(*_RACES, PermissionError):
                    lock.acquire()
                yield lock.is_locked
            finally:
                lock.release()

    def _has_expired(self) -> bool:
        owner = paths.join(self.path, _OWNER)
        # By the storage's clock, which ours need not agree with.
        now = filesystem.stamp(paths.join(self.observer, _OWNER)).modified
        try:
            host, _, pid = filesystem.read(owner).decode(errors="replace").partition(" ")
            age = now - filesystem.stamp(owner).modified
        except FileNotFoundError:
            return True
        if host == socket.gethostname() and pid.isdigit() and not psutil.pid_exists(int(pid)):
            return True
        return age > EXPIRY_SECONDS or _REVOKED in self.marks()


def _renew(claim: str) -> None:
    filesystem.write(paths.join(claim, _OWNER), f"{socket.gethostname()} {os.getpid()}".encode())


def _keep_renewing(claim: str, released: threading.Event) -> None:
    while not released.wait(EXPIRY_SECONDS / 6):
        with contextlib.suppress(OSError):
            if filesystem.exists(paths.join(claim, _OWNER)):
                _renew(claim)


def _empty(claim: str) -> None:
    """The owner and the lock go last, so that what an interruption leaves is still a claim."""
    last = (_OWNER, _REVOKED)
    for name in [*(name for name in filesystem.names(claim) if name not in (*last, _LOCK)), *last]:
        filesystem.remove_tree(paths.join(claim, name))
    if not paths.is_url(claim):
        # Windows cannot remove a lock that is held. There it goes when it is released.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.remove(paths.join(claim, _LOCK))
