"""A folder that is being written to: claimed against other writers, and tidied after dead ones."""

import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence

from trajectory_tools.disk import claims, commit, filesystem, paths
from trajectory_tools.disk.claims import Claim, OtherClaim
from trajectory_tools.formats import occupants
from trajectory_tools.formats.format import Format, IfExists
from trajectory_tools.formats.tfrecord import manifest, runs
from trajectory_tools.formats.tfrecord.runs import Run

_WRITER = "writer-"  # A claim's purpose is this, and then the writer's name.

# The marks of a claim.
_ALONE = "alone"  # No other writer may start.
_RECOVERING = "recovering"  # It is tidying up after dead writers.
_WRITING = "writing"  # Its shards may have uncommitted ends.

_ATTEMPTS = 6
_PAUSE_SECONDS = 0.05


class Destination:
    """Call `open` inside a `try` whose `finally` calls `close`."""

    def __init__(self, folder: str, writer: str = "") -> None:
        self.folder, self._writer = folder, writer
        self.claim = Claim(folder, _WRITER + writer)
        self.replaced: list[str] = []  # The files that the first commit removes.
        self._doubts = 0  # Marks that list files in doubt.
        self._is_new = self._is_claimed = self._is_alone = False

    @property
    def stage(self) -> str:
        return commit.stage_of(self.claim)

    def open(self, format: Format, has_parts: bool, if_exists: IfExists, alone: bool) -> Run:
        """Returns what is committed there. A writer that will replace anything is always alone."""
        if filesystem.exists(self.folder) and not filesystem.is_folder(self.folder):
            raise FileExistsError(f"{self.folder} is a file. Name a folder.")
        self._is_new = not filesystem.exists(self.folder)
        self._take_claim(alone)
        self._is_claimed, self._is_alone = True, alone
        run = Run(self.folder)
        self.replaced = occupants.to_replace(run, format, has_parts, if_exists)
        if self.replaced and not alone:
            self.close()
            return self.open(format, has_parts, if_exists, alone=True)
        filesystem.make_folders(self.stage)
        return run

    def _take_claim(self, alone: bool) -> None:
        def conflicts(other: OtherClaim) -> bool:
            is_namesake = other.purpose.casefold() == self.claim.purpose.casefold()
            return alone or is_namesake or _ALONE in other.marks()

        for attempt in range(_ATTEMPTS):  # Two that start together both step back, then one wins.
            if attempt:
                _pause(_PAUSE_SECONDS)
            self.claim.acquire()
            if alone:
                self.claim.mark(_ALONE)
            if self._live_writer(conflicts) is None:
                self._recover()
                # While another writer looks at a dead claim it seems live, and so was passed over.
                writing = [other for other in self.claim.others() if _WRITING in other.marks()]
                if not any(map(conflicts, writing)) and commit.pending(self.folder) is None:
                    return
            self.claim.release()
        fix = "Close it first"
        if not alone:
            fix += ", or give each its own name=. One that overwrites must flush first"
        if paths.is_url(self.folder):
            fix += f". If it was killed, its claim ends within {claims.EXPIRY_SECONDS:.0f} seconds"
        raise FileExistsError(f"another writer has {self.folder} open. {fix}.")

    def _live_writer(self, matters: Callable[[OtherClaim], bool]) -> OtherClaim | None:
        for other in self.claim.others():
            if other.purpose.startswith(_WRITER) and matters(other) and other.is_live():
                return other
        return None

    def _recover(self) -> None:
        """One writer at a time does this, and none writes before it has been done."""
        are_all_live = all(other.is_live() for other in self.claim.others())
        if are_all_live and not filesystem.exists(paths.join(self.folder, commit.RECORD)):
            return
        self.claim.mark(_RECOVERING)
        while self._live_writer(lambda other: _RECOVERING in other.marks()):
            self.claim.unmark(_RECOVERING)
            _pause(10 * _PAUSE_SECONDS)
            self.claim.mark(_RECOVERING)
        # The mark is looked at first: a claim that is just being made also seems dead.
        writing = [other for other in self.claim.others() if _WRITING in other.marks()]
        killed = [other for other in writing if not other.is_live()]
        for other in killed:
            other.revoke()
        commit.finish(self.folder)
        for other in killed:
            run, writer = Run(self.folder), other.purpose.removeprefix(_WRITER)
            run.undo(writer, other.path)
            run.remove_if_empty(writer)
            filesystem.remove(paths.join(other.path, _WRITING))
        for other in self.claim.others():
            if _WRITING not in other.marks():
                other.remove_if_dead()
        self.claim.unmark(_RECOVERING)

    @contextlib.contextmanager
    def proposing(self, subject: str, value: int) -> Iterator[bool]:
        """Yields whether all live writers agree on a subject. An error withdraws our value."""
        proposal = f"{subject}={value}"

        def differs(other: OtherClaim) -> bool:
            return any(
                mark.startswith(f"{subject}=") and mark != proposal for mark in other.marks()
            )

        try:
            self.claim.mark(proposal)
            yield self._live_writer(differs) is None
        except BaseException:
            with contextlib.suppress(OSError):
                self.claim.unmark(proposal)
            raise

    def begin_shards(self) -> None:
        self.claim.mark(_WRITING)

    def doubt(self, files: Sequence[str]) -> None:
        """Call it before these files are created or dropped, so that a failure can be undone."""
        self._doubts += 1
        self.claim.mark(f"{runs.IN_DOUBT}{self._doubts}", json.dumps(files).encode())

    def end_doubts(self) -> None:
        while self._doubts:
            self.claim.unmark(f"{runs.IN_DOUBT}{self._doubts}")
            self._doubts -= 1

    def put(self, name: str, contents: bytes) -> None:
        """Commits one file, and replaces nothing else."""
        filesystem.write(paths.join(self.stage, name), contents)
        commit.publish(self.claim, [name])

    def publish(self, files: Sequence[str], alongside: Sequence[str] = ()) -> None:
        """Commits staged files. `alongside` are those that they list, already in their places."""
        if self.replaced or len(files) > 1:
            for name in set(files) - {*self.replaced, manifest.file_name(self._writer)}:
                self._refuse_users_file(name)
        for name in alongside if self.replaced else ():
            filesystem.sync(paths.join(self.folder, name))
        commit.publish(self.claim, files, self.replaced)

    def _refuse_users_file(self, name: str) -> None:
        path = paths.join(self.folder, name)
        if filesystem.exists(path):
            raise FileExistsError(
                f"{path} is in the way, and is not part of a dataset there. Move it, or choose a "
                "new folder."
            )
        while (path := paths.parent(path)) != self.folder:
            if filesystem.exists(path) and not filesystem.is_folder(path):
                raise FileExistsError(f"{path} is a file. Move it, or choose a new folder.")

    def admit_others(self) -> None:
        """Call it once the first commit has been carried out."""
        self.replaced = []
        if self._is_alone:
            self._clear_stage()
            self.claim.unmark(_ALONE)
            self._is_alone = False

    def tidy(self) -> None:
        """After a failure, finishes what was committed and undoes what was not."""
        if not self.claim.is_held():  # Whoever took the folder over has done so.
            return
        commit.finish(self.folder)
        if filesystem.exists(paths.join(self.claim.path, _WRITING)):
            Run(self.folder).undo(self._writer, self.claim.path)
        self.end_doubts()
        self._clear_stage()

    def _clear_stage(self) -> None:
        filesystem.remove_tree(self.stage)
        filesystem.make_folders(self.stage)

    def close(self, is_clean: bool = False) -> None:
        """Never raises an OSError: what cannot be tidied now is left for the next writer."""
        try:
            if self._is_claimed and not is_clean and self.claim.is_held():
                self.tidy()
                Run(self.folder).remove_if_empty(self._writer)
            self.claim.release()
        except (OSError, ValueError):
            return
        finally:
            self.claim.abandon()
            self._is_claimed = False
        if self._is_new:
            filesystem.remove_if_empty(self.folder)


def _pause(most_seconds: float) -> None:
    time.sleep(random.SystemRandom().uniform(0, most_seconds))  # Leaves a user's seed alone.


@contextlib.contextmanager
def reported(folder: str) -> Iterator[None]:
    """Says where a write failed. Our own refusals, and errors of the source, pass as they are."""
    try:
        yield
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError as error:
        message = f"cannot write to {folder}: {error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
