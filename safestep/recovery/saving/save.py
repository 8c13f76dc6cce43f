"""What goes around every save: its marker, a note for crash reports, and a safe rotation."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from safestep import job
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import flaw_of, is_unfinished, sizes_in
from safestep.checkpoints.listing import (
    are_named_alike,
    describe_cut_save,
    folder_of_checkpoints,
    highest_first,
)
from safestep.comm.store import Store, polls
from safestep.diagnostics import quietly
from safestep.errors import SafeStepError
from safestep.events import Event, emit, progress
from safestep.health.weights import RuinedWeights
from safestep.recovery.saving import hosts
from safestep.recovery.saving.hosts import veto_of
from safestep.recovery.saving.latest import LastUse, is_remote, use_folder
from safestep.recovery.saving.warnings import warn_if_no_room
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests
from safestep.watch import endings

# In a larger job, one rank of each host looks at the checkpoint that is about to be replaced.
_MOST_RANKS_LOOKING = 64
_STORE = Store("saves")


class Writers(enum.Enum):
    """Whose return from the save shows that the checkpoint is complete."""

    EVERY_RANK = enum.auto()
    # This rank writes all of it, and no other need be alive.
    THIS_RANK = enum.auto()
    # The save has a collective before its first write and after its last.
    ANY_RANK = enum.auto()
    # Rank 0, and the others too if they have joined it at this line of the script before.
    UNKNOWN = enum.auto()


class _InThisThread(threading.local):
    save: Save | None = None
    # The one that has last returned without an error.
    last: Save | None = None

    def __init__(self) -> None:
        # What was saved while the weights were not finite. A single file has no marker to say so.
        self.ruined: set[Path] = set()


class Save:
    """One rank's part in one save. No method raises ``OSError``."""

    def __init__(self, path: Path, writers: Writers, global_step: int | None = None) -> None:
        self.path = path
        # Of the files that the marker has recorded, on the rank that has recorded them.
        self.size = 0
        self._global_step = global_step if type(global_step) is int else None
        self._writers = writers
        self._host = hosts.own_host()
        self._is_leader = writers is Writers.THIS_RANK or job.rank() == self._host[0]
        is_one_mark = writers in (Writers.THIS_RANK, Writers.ANY_RANK)
        # The rank in whose name this one reports that it is done.
        self._signs_as = (0 if self._is_leader else None) if is_one_mark else job.rank()
        self._site = _call_site() if writers is Writers.UNKNOWN else None
        self._has_begun = self._has_finished = self._made_folder = self._needs_all = False
        self._owes_sizes = False
        self._is_one_mark = is_one_mark
        self._patience_s = runtime.timing.save_peers_s
        if not is_one_mark:
            announce_folder(path.parent)

    def begin(self) -> None:
        """Call before the first write into the folder. Only the first call counts."""
        if self._has_begun:
            return
        self._has_begun = True
        if self._signs_as is None:
            return
        with self._or_unmarked():
            try:  # without a lookup first: another host may be about to make it
                self.path.mkdir(parents=True)
                self._made_folder = True
            except FileExistsError:
                self._remember_what_is_replaced()
                marker.unmark_done(self.path, self._signs_as)
            if self._is_leader and (own_marker := self._marker()):
                self._needs_all = own_marker.ranks > 1
                marker.write_marker(self.path, own_marker)

    def finish(self) -> None:
        """Call after this rank's last write. Only the first call counts."""
        if self._has_finished or not self._has_begun:
            return
        self._has_finished = True
        with self._or_unmarked():
            if self._signs_as is not None and self.path.is_dir():
                if weights_are_ruined() and (marks := marker.read_marks(self.path)):
                    marker.write_marker(self.path, marks.marker._replace(is_ruined=True))
                self._owes_sizes = marker.mark_done(self.path, self._signs_as) and self._is_leader
        if not self._is_one_mark:
            _announce(f"saved {self.path.name}")
        if self._site is not None:
            _announce(self._site)

    def wait_for_others(self) -> bool:
        """Finish, and give the other ranks a few seconds, once. Returns whether they are done."""
        self.finish()
        patience_s, self._patience_s = self._patience_s, 0.0
        are_done = not self._needs_all or any(
            _have_announced(f"saved {self.path.name}", range(job.world_size()))
            and not is_unfinished(self.path)
            for _ in polls(patience_s)
        )
        if are_done and self._owes_sizes:
            self._owes_sizes = False
            self._record_sizes()
        return are_done

    def wait_until_complete(self) -> bool:
        return self.wait_for_others() and flaw_of(self.path) is None

    def abandon(self) -> None:
        """After an error. If the save has written nothing, all is as it would be without us."""
        if self._has_finished or not self._has_begun or self._signs_as is None:
            return
        with contextlib.suppress(OSError):
            if marker.is_untouched(self.path):
                marker.mark_done(self.path, self._signs_as)
            elif self._is_leader and self._made_folder and not marker.files_in(self.path):
                for path in self.path.glob("safestep-*"):
                    path.unlink()
                self.path.rmdir()

    def _marker(self) -> marker.Marker | None:
        step = runtime.status.step if type(runtime.status.step) is int else None
        when = step, self._global_step, time.time()
        ranks = job.world_size()
        has_company = self._site is not None and _have_announced(self._site, range(ranks))
        if self._writers is Writers.EVERY_RANK or has_company:
            # A time in the folder's name may have given each rank a folder of its own.
            is_shared = _have_announced(f"uses {self.path.parent}", self._host)
            return marker.Marker(ranks, self._host[0], len(self._host) if is_shared else 1, *when)
        return marker.Marker(1, 0, 1, *when) if self._signs_as == 0 else None

    def _record_sizes(self) -> None:
        """One rank does it for each disk. Without them, the marker still says who has finished."""
        with contextlib.suppress(OSError):
            marks = marker.read_marks(self.path)
            # Another host may have begun the next save into this folder, and removed the file.
            if marks and marks.marker.first_rank == self._signs_as and self._signs_as in marks.done:
                sizes = sizes_in(self.path)
                marker.write_sizes(self.path, marks.marker.first_rank, sizes)
                self.size = sum(sizes.values())

    def _remember_what_is_replaced(self) -> None:
        if self._is_leader or job.world_size() <= _MOST_RANKS_LOOKING:
            with contextlib.suppress(OSError):  # a faster rank is replacing files already
                before = marker.fingerprint(self.path)
                marks = marker.read_marks(self.path)
                # Without our own earlier mark, these may be a faster rank's new files.
                was_finished = self._signs_as in marks.done if marks else self._is_leader
                if was_finished and flaw_of(self.path) is None:
                    marker.remember_complete(self.path, before)

    @contextlib.contextmanager
    def _or_unmarked(self) -> Iterator[None]:
        with quietly():
            try:
                yield
            except OSError as error:
                marker.remove_markers(self.path)
                message = f"cannot mark {self.path} ({error}). It will be judged by its files."
                emit(Event(message, once="marker"))


@contextlib.contextmanager
def saving(
    path: str | os.PathLike[str],
    writers: Writers,
    begin: bool = True,
    least_bytes: Callable[[], int] = int,
    global_step: int | None = None,
) -> Iterator[Save]:
    """Put this around a save, on each rank that takes part. It has no collective.

    Where several ranks must finish, the first of each host waits a few seconds for them.

    A save within another, to the same place, belongs to the outer one. Pass ``begin=False`` if
    ``path`` may turn out to be a single file, which shows by itself whether it is complete.
    ``least_bytes`` says how much room it needs at least. ``global_step`` is the framework's count.
    """
    requests = runtime[StopRequests]
    place = Path(os.path.abspath(path))
    here = runtime[_InThisThread]
    outer, began = here.save, time.monotonic()
    if is_remote(path):
        with requests.saving():
            yield _RemoteSave(place, Writers.THIS_RANK)
        progress.note_save(str(path), began, is_usable=not weights_are_ruined())
    elif outer is not None and place.is_relative_to(outer.path):
        if begin:
            outer.begin()
        yield outer
    else:
        save = here.save = Save(place, writers, global_step)
        try:
            with quietly():
                use_folder(folder := folder_of_checkpoints(place))
                hosts.note_save(folder)
                endings.note_save(str(place))
            if begin:
                save.begin()
            with quietly():
                _look_ahead(save, writers is Writers.THIS_RANK or job.rank() == 0, least_bytes)
            runtime[LastUse].save = None
            with requests.saving():
                yield save
                with quietly():
                    save.wait_for_others()  # the script may copy the checkpoint next
            runtime[LastUse].save, here.last = place, save
            (here.ruined.add if weights_are_ruined() else here.ruined.discard)(place)
            progress.note_save(str(place), began, is_usable=not weights_are_ruined())
        except BaseException as error:
            with quietly():
                save.abandon()
                _report(error, place)
            raise
        finally:
            here.save = outer
            endings.note_save(str(outer.path) if outer else None)


def why_not_saved(path: str | None) -> str | None:
    """What keeps a save that all ranks have finished from being there and complete, if anything.

    Call it on the first rank. A framework may return from a save that has failed.
    """
    if path is None:
        return "no checkpoint was written"
    try:
        if is_remote(path):
            from fsspec.core import url_to_fs  # type: ignore[import-untyped]

            file_system, name = url_to_fs(path)
            file_system.invalidate_cache()
            return None if file_system.exists(name) else "it does not exist"
        place = Path(os.path.abspath(path))
        place.stat()
    except FileNotFoundError:
        return "it does not exist"
    except Exception as error:  # the other ranks wait for this answer
        return f"it cannot be read ({error})"
    flaw = flaw_of(place)
    return flaw.text if flaw and flaw.is_proven else None


def weights_are_ruined() -> bool:
    """A single process that never asked for safestep goes on saving when they are not finite."""
    return runtime[RuinedWeights].are_in_use


def has_ruined_weights(checkpoint: Path) -> bool:
    found = marker.marker_of_files(checkpoint)
    if found is None:
        return Path(os.path.abspath(checkpoint)) in runtime[_InThisThread].ruined
    return bool(found.is_ruined)


def announce_folder(folder: str | os.PathLike[str]) -> None:
    """Tell the other ranks where this one saves. The sooner, the more a first marker can ask."""
    _announce(f"uses {os.path.abspath(folder)}")


def save_in_progress() -> Save | None:
    """In this thread."""
    return runtime[_InThisThread].save


class _RemoteSave(Save):
    def begin(self) -> None:
        """What is behind a URL gets no marker."""


def _announce(event: str) -> None:
    if job.world_size() > 1:
        _STORE.set(f"{event!a}/{job.rank()}")


def _have_announced(event: str, ranks: Iterable[int]) -> bool:
    keys = [f"{event!a}/{rank}" for rank in ranks if rank != job.rank()]
    return not keys or _STORE.has(*keys)


def _look_ahead(save: Save, is_writer: bool, least_bytes: Callable[[], int]) -> None:
    """Only a rank that writes to the path looks at it, as NFS remembers a lookup that failed."""
    last = runtime[_InThisThread].last
    earlier_size = last.size if last and are_named_alike(last.path, save.path) else 0
    if is_writer:
        warn_if_no_room(save.path, max(earlier_size, least_bytes()))
    elif earlier_size:  # this rank has recorded those files, so its host has a disk of its own
        warn_if_no_room(save.path, earlier_size)


def _report(error: BaseException, path: Path) -> None:
    if job.world_group() is not None:
        endings.note_error_in_save(error, str(path))  # only the first rank to fail speaks
    elif not isinstance(error, SafeStepError):
        emit(Event(f"{type(error).__name__} ended a save. {describe_cut_save(path)}"))


def _call_site() -> str:
    """The same on all ranks that have come here by the same lines."""
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    ends = [place for place, (name, _) in enumerate(lines) if name == "<module>"]
    return hashlib.sha256(repr(lines[: ends[0] + 1] if ends else lines).encode()).hexdigest()[:16]


def to_spare(
    paths: Sequence[Path], kept: Collection[Path], save: Save | None = None
) -> Path | None:
    """What a rotation must leave: the newest complete one, unless a ``kept`` one is complete.

    Those whose weights are not finite count only if no other is complete.

    ``save`` is the one that this rank has just written, and other ranks may still be writing.
    """
    if save is not None:
        save.finish()
    finite = [path for path in paths if not has_ruined_weights(path)]
    if len(finite) < len(paths) and not all(map(flaw_of, finite)):
        paths = finite
    newest, own = None, None
    for path in highest_first(paths):
        if save is not None and path.absolute() == save.path:
            own = path
        elif not flaw_of(path) and not veto_of(path):
            if path in kept:
                return None
            newest = newest or path
    matters = own is not None and (newest is not None or own not in kept)
    if save is not None and matters and save.wait_until_complete():
        return None if own in kept else own
    return newest
