"""One run's answer to the verdict that its loss has diverged.

A rollback loads a checkpoint and trains from there again. The steps of the stretch keep their
numbers and their batches, and change no weight. So the position in the data and the schedule still
follow from the step, as the frameworks assume.
"""

from __future__ import annotations

import abc
import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from safestep import job
from safestep.checkpoints.listing import DIVERGED
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import DivergenceError
from safestep.events import Event, Show, emit, notices
from safestep.events.formats import Format
from safestep.health.check import Finding, report
from safestep.health.divergence import Course, Rise
from safestep.health.monitor import Monitor
from safestep.health.weights import RuinedWeights
from safestep.policy import Policy
from safestep.recovery.healing.keeper import Keeper, Keepers, Saved, is_usable, place_of
from safestep.recovery.healing.stretches import MOST_TRIES, Stretches
from safestep.recovery.saving import hosts
from safestep.runtime import log_dir_for, runtime
from safestep.step.guard import Adapter
from safestep.text import list_some, printable

# Within the state that each checkpoint holds of safestep.
_KEY = "divergence"

_NOTE_FILE, _NOTE_FORMAT = "safestep-rollbacks.json", Format(1)
# While the loss is off its level, each look reads from the device.
_STEPS_BETWEEN_LOOKS = 8
_ADVICE = "Lower the learning rate, clip the gradients, or look at the data of those steps."


class RollBack(BaseException):
    """Leaves the framework's loop on all ranks. The adapter catches it, and loads ``path``."""

    def __init__(self, path: str, step: int) -> None:
        self.path, self.step = path, step

    def failure(self, why: str) -> DivergenceError:
        """For a load that has not worked in this process."""
        message = (
            f"safestep: the rollback has failed, as {why}. The checkpoint is unchanged: start the "
            f"job again from {self.path}."
        )
        return DivergenceError(printable(message), self.step)


class Rewinder(abc.ABC):
    """What a framework's adapter gives to ``Healing``."""

    trainer: Any
    # False if step_ends() may never be called. The health check then raises the error itself.
    reports_steps = True

    @abc.abstractmethod
    def step(self) -> int:
        """How many steps the framework has counted."""

    @abc.abstractmethod
    def last_step(self) -> float: ...

    @abc.abstractmethod
    def folders(self) -> list[Path]:
        """Where the framework saves. There is at least one."""

    @abc.abstractmethod
    def why_no_saves(self) -> str | None:
        """Why the framework's settings give no checkpoint to go back to, if they give none."""

    @abc.abstractmethod
    def why_no_replay(self) -> str | None:
        """Why the batches are known not to come again as they did, if that is so."""

    @abc.abstractmethod
    def has_stream(self) -> bool: ...

    def can_load(self, checkpoint: Path) -> bool:
        return True

    def finish_saves(self) -> None:  # noqa: B027
        """Wait for any that are written in the background."""

    def go_back(self, good: Saved | None, gone: list[Path]) -> None:  # noqa: B027
        """Bring the framework's own notes on checkpoints up to date. Every rank calls it."""


class Healing:
    """Every rank makes one. Under ``on_divergence="warn"`` it has no collective."""

    # From begin() on.
    keeper: Keeper
    _rewinder: Rewinder
    _adapter: Adapter

    def __init__(self, policy: Policy, voters: Voters, state_is_lost: Callable[[], None]) -> None:
        """``state_is_lost`` is called once the present state must no longer be saved."""
        self._policy, self._voters, self._state_is_lost = policy, voters, state_is_lost
        self.may_roll_back = policy.on_divergence == "rollback"
        # Whether a divergence stops the job or rolls it back.
        self.acts = policy.on_divergence != "warn"
        self.stretches = Stretches()
        # Set by the adapter. Such steps have no vote.
        self.is_leaving_out = False
        # Whether recover has found that the loaded checkpoint is this same job's.
        self.resumes_own_job = False
        # The same in all checkpoints that descend from one start.
        self._lineage = ""
        self._why_no_replay: str | None = None
        self._looks_at = 0

    def begin(self, rewinder: Rewinder, adapter: Adapter, loaded: str | None, saved: Any) -> None:
        """``saved`` is what :meth:`added_to` gave the checkpoint that was ``loaded``."""
        self._rewinder, self._adapter, step = rewinder, adapter, rewinder.step()
        self.keeper = Keeper(rewinder.trainer, self._horizon)
        self._take_over_course(adapter.undo)
        state = saved.get(_KEY) if loaded and isinstance(saved, dict) else None
        state = state if isinstance(state, dict) else {}
        runtime[Course].rewind(step, state.get("course"))
        if loaded is not None:
            is_looking = job.rank() == hosts.own_host()[0]
            for folder in {place_of(loaded).parent, rewinder.folders()[0]} if is_looking else ():
                with contextlib.suppress(TypeError, ValueError, OverflowError):  # from a file
                    self.keeper.load(state.get("checkpoints", []), folder)
            self.keeper.inherited.add(self.keeper.add(loaded, step, is_full=True))
        if self.may_roll_back:
            self._load_stretches(loaded, state)
            self._say_what_is_lacking(loaded)

    def added_to(
        self, guard_state: dict[str, Any], reads_losses: bool = False, is_read: bool = True
    ) -> dict[str, Any]:
        """What a checkpoint holds. Only the training thread may have the latest losses read.

        ``is_read`` is false on a rank whose copy no restart goes by. It then opens no file.
        """
        if reads_losses:
            runtime[Course].good_step()
        state: dict[str, Any] = {"course": (course := runtime[Course].state())}
        good_step = course["good_step"]
        if is_read and (self.acts or good_step is not None):
            horizon = math.inf if good_step is None else good_step
            state["checkpoints"] = self.keeper.state(horizon, self._rewinder.folders()[0])
        if self.may_roll_back:
            state |= {"lineage": self._lineage, **self.stretches.state()}
        return guard_state | {_KEY: state}

    def metrics(self) -> dict[str, int]:
        """For a framework's loggers. Empty until there has been a rollback."""
        return {"safestep/rollbacks": count} if (count := self.stretches.rollbacks) else {}

    def step_ends(self) -> None:
        """Call it before the framework saves or evaluates. It may raise, on all ranks."""
        if not (self.acts or self.keeper.held):
            return
        rise, step = runtime[Course].verdict, self._rewinder.step()
        if rise is not None and runtime[Course].is_handled:
            self._act(rise, step)
        if self.keeper.held and step >= self._looks_at:
            with quietly():
                self.keeper.release()
            self._looks_at = step + _STEPS_BETWEEN_LOOKS * bool(self.keeper.held)

    def before_periodic_save(self) -> None:
        """Every rank must call this. Non-finite weights would end the job in the save."""
        if not (self.may_roll_back and runtime[Course].is_handled):
            return
        monitors = [(guard, guard.observer) for guard in self._adapter.guards]
        texts = (each.weights.find(guard) for guard, each in monitors if isinstance(each, Monitor))
        answers = self._gather([next(filter(None, texts), None), runtime[Course].good_step()])
        if text := next((text for text, _ in answers if text), None):
            step, good_step = self._rewinder.step(), answers[0][1]
            good_step = step - 1 if good_step is None else good_step
            self._act(Rise(good_step, step, text.partition("\n")[0].rstrip("."), {}), step)

    def training_ends(self) -> None:
        """A healthy run is left with the checkpoints that it would have without safestep.

        After a rollback it is a collective, and raises if the loss has risen again at once.
        """
        course, latest, step = runtime[Course], self.stretches.latest, self._rewinder.step()
        if latest is not None:
            good_step = self._gather(course.good_step() if course.is_high() else None)[0]
            if good_step is not None and self.stretches.on_trial(good_step):
                self._state_is_lost()
                self._rewinder.finish_saves()
                rise = Rise(good_step, step, f"the loss rose again after step {good_step}", {})
                self._give_up(rise, step, "No steps are left for another rollback.")
        with quietly():
            good_step = course.good_step() if self.keeper.held or self.acts else None
            is_told = course.verdict is not None or runtime[RuinedWeights].are_in_use
            if good_step is None or not (is_told or course.is_high()):
                self.keeper.release(is_over=True)
            elif not is_told and self._voters.is_first:
                text = f"training has ended with a loss that has been high since step {good_step}."
                finding = Finding(notices.DIVERGENCE, f"{text}\n  {self._advice(good_step)}")
                report(finding, step, log_dir_for(self._policy))
        if latest and step < min(latest.last, self._rewinder.last_step()) and self._voters.is_first:
            message = (
                f"training has ended after step {step}, before it got past the steps that were "
                f"left out ({latest.first} to {latest.last}). If nothing asked it to stop, the "
                "data did not come again after the rollback."
            )
            emit(Event(message))

    def _take_over_course(self, undo: contextlib.ExitStack) -> None:
        course, keepers = runtime[Course], runtime[Keepers]
        outer = dict(vars(course)) if keepers else None
        outer_state, outer_step = course.state(), runtime.status.step or 0

        def give_back() -> None:
            keepers.remove(self.keeper)
            course.reset()
            if outer is not None:
                course.rewind(outer_step, outer_state)
                course.is_handled, course.advice = outer["is_handled"], outer["advice"]

        keepers.append(self.keeper)
        undo.callback(give_back)
        course.reset()
        course.is_handled = self.acts and self._rewinder.reports_steps
        course.advice = self._advice

    def _horizon(self, is_cheap: bool) -> int | None:
        good_step = runtime[Course].good_step()
        if good_step is None and self.acts and is_cheap:
            # No loss has yet vouched for the weights after the latest update.
            good_step = self._rewinder.step() - 1
        trial = self.stretches.on_trial(self._rewinder.step() if good_step is None else good_step)
        if trial is not None:  # the next try would go back this far
            return trial.first - 1 if good_step is None else min(good_step, trial.first - 1)
        return good_step

    def _advice(self, good_step: int) -> str:
        good = self.keeper.good(good_step)
        if good is None:
            return "This run has no checkpoint from before that."
        return f"The last checkpoint from before that is {_shown(good.path)}."

    def _load_stretches(self, loaded: str | None, state: dict[str, Any]) -> None:
        """A collective. The note knows of the rollbacks since the checkpoint was saved."""
        step = self._rewinder.step()
        lineage = str(state.get("lineage") or (f"step-{step}" if loaded else os.urandom(8).hex()))
        found = [Stretches()]
        if loaded is not None and self._voters.is_first:
            note = _NOTE_FORMAT.read_or_none(place_of(loaded).parent / DIVERGED / _NOTE_FILE) or {}
            for each in (state, note if note.get("lineage") == lineage else {}):
                with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
                    found.append(Stretches.from_state(each))
        newest = max(reversed(found), key=lambda each: each.rollbacks)
        self._lineage, shared = self._gather([lineage, newest.state()])[0]
        self.stretches = Stretches.from_state(shared)
        to_come = [f"{first} to {last}" for first, last in self.stretches.left_out if last > step]
        if to_come and self._voters.is_first:
            message = (
                f"leaving out steps {list_some(to_come, 4)}, as an earlier rollback decided. With "
                'on_divergence="stop" they would be trained on.'
            )
            emit(Event(message))

    def _say_what_is_lacking(self, loaded: str | None) -> None:
        """A collective."""
        rewinder, option = self._rewinder, 'on_divergence="rollback"'
        self._why_no_replay = next(filter(None, self._gather(rewinder.why_no_replay())), None)
        if why := self._why_no_replay:
            message = f"{option} cannot replay the data, as {why}. A divergence will stop the job."
            emit(Event(message, notices.UNGUARDED))
            return
        if why := rewinder.why_no_saves():
            message = (
                f"{option} will have no new checkpoint to go back to, as {why}. Without one, a "
                "divergence stops the job."
            )
            emit(Event(message, notices.UNGUARDED))
        elif loaded is None:
            message = f"{option} needs a checkpoint: until the first, a divergence stops the job."
            emit(Event(message, notices.UNGUARDED, show=Show.INFO))
        if rewinder.has_stream():
            message = (
                f"{option} reads the data stream again from its start. It can leave out the right "
                "batches only if the stream gives the same rows each time."
            )
            emit(Event(message, notices.UNGUARDED))

    def _act(self, rise: Rise, step: int) -> NoReturn:
        self._state_is_lost()
        self._rewinder.finish_saves()
        if not self.may_roll_back:
            self._stop(rise, step, "")
        if self._why_no_replay:
            self._stop(rise, step, f"There is no rollback, as {self._why_no_replay}.")
        if self.stretches.next_try(rise.good_step) > MOST_TRIES:
            self._give_up(rise, step, f"{MOST_TRIES} rollbacks in a row have not cured it.")
        if not (usable := self._on_all_ranks(rise.good_step)):
            why = "There is no rollback, as that needs a checkpoint with the optimizer's state"
            self._stop(rise, step, why + ", on every host" * (self._voters.size > 1) + ".")
        saved_step = self.stretches.go_back_to(rise.good_step, [each.step for each in usable])
        self._roll_back(rise, step, next(each for each in usable if each.step == saved_step))

    def _on_all_ranks(self, good_step: int) -> list[Saved]:
        """The first rank's checkpoints that every rank can load, best first. A collective."""
        own = self.keeper.up_to(good_step) if self._voters.is_first else []
        found = [each for each in own if each.is_full and os.path.exists(each.path)][:32]
        offered = list(map(_from_json, self._gather(list(map(_to_json, found)))[0]))
        can_load = [is_usable(each.path) and self._rewinder.can_load(each.path) for each in offered]
        answers = zip(*self._gather(can_load), strict=True)
        return [each for each, ranks in zip(offered, answers, strict=True) if all(ranks)]

    def _roll_back(self, rise: Rise, step: int, good: Saved) -> NoReturn:
        last_step = self._gather(min(self._rewinder.last_step(), 2**53))[0]
        self.stretches = stretches = self.stretches.after(
            rise.good_step, step, good.step, last_step
        )
        self._write_note(good)
        kept, moved = self._go_back(good, good.step)
        assert kept is not None and stretches.latest is not None
        first, last = stretches.latest
        if self._voters.is_first:
            self.keeper.limit_set_aside()
            moved = list(filter(os.path.lexists, moved))
            message = (
                f"{rise.text} (step {step}).\n  Rolling back to {_shown(kept.path)}, and leaving "
                f"out the batches of steps {first} to {last} (rollback {stretches.tries} of "
                f"{MOST_TRIES}).{_tell_of(moved)}"
            )
            incident = {
                "kind": "rollback",
                "cause": notices.DIVERGENCE,
                "action": "rollback",
                "step": step,
                "ranks": [],
                "checkpoint_step": kept.step,
                "left_out": [first, last],
                "tries": stretches.tries,
                **_details(rise, kept, moved),
            }
            emit(Event(message, incident=incident, log_dir=log_dir_for(self._policy)))
        runtime[Course].rewind(kept.step)
        self._looks_at = 0
        raise RollBack(str(kept.path), kept.step)

    def _give_up(self, rise: Rise, step: int, why: str) -> NoReturn:
        """Go back to before the stretch that was no cure."""
        assert self.stretches.latest is not None
        rise = rise._replace(good_step=min(rise.good_step, self.stretches.latest.first - 1))
        self.stretches = self.stretches.without_latest()
        self._write_note(self.keeper.good(rise.good_step))
        self._stop(rise, step, why)

    def _stop(self, rise: Rise, step: int, why: str) -> NoReturn:
        good = self.keeper.good(rise.good_step) if self._voters.is_first else None
        good, moved = self._go_back(good, rise.good_step)
        lines = [f"{rise.text} (step {step}). {why}".rstrip()]
        if good is None:
            lines.append(f"This run has no checkpoint from before that.{_tell_of(moved)}")
        else:
            lines.append(
                f"The last checkpoint from before that is {_shown(good.path)}.{_tell_of(moved)}"
            )
        lines.append(_ADVICE)
        if not self.may_roll_back:
            lines[-1] += ' on_divergence="rollback" would have gone back and left them out.'
        text = printable("\n  ".join(lines))
        if self._voters.is_first:
            finding = Finding(notices.DIVERGENCE, text, details=_details(rise, good, moved))
            report(finding, step, log_dir_for(self._policy), is_raised=True)
        self._gather(None)  # a launcher ends all ranks as soon as one has exited
        raise DivergenceError(f"safestep: {text}", rise.good_step)

    def _go_back(self, good: Saved | None, step: int) -> tuple[Saved | None, list[Path]]:
        """Make ``good`` the newest checkpoint, for any restart. The first rank's values count."""
        keeper, is_first = self.keeper, self._voters.is_first
        self._gather(None)  # no rank is still writing
        later, moved = keeper.later_than(step), []
        if is_first:
            moved = keeper.set_aside(list(filter(self._is_ours, later)))
            keeper.forget(later)
            good = good and (keeper.put_back(good) if self._is_ours(good.path) else good)
        shared = self._gather([good and _to_json(good), [*map(str, later)], [*map(str, moved)]])[0]
        good = shared[0] and _from_json(shared[0])
        later, moved = (list(map(Path, each)) for each in shared[1:])
        gone = [path for path in later if good is None or path != good.path]
        if not is_first and job.rank() == hosts.own_host()[0]:
            own = (path for path in gone if hosts.may_have_own_disks(path.parent))
            keeper.set_aside(list(filter(self._is_ours, own)))
        keeper.forget(gone)
        if good is not None and good not in keeper.up_to(good.step):
            keeper.add(good.path, good.step, good.is_full)
        self._rewinder.go_back(good, later)
        return good, moved

    def _is_ours(self, checkpoint: Path) -> bool:
        """A job that has started from another's checkpoint leaves that job's folder alone."""
        is_inherited = checkpoint in self.keeper.inherited and not self.resumes_own_job
        return not is_inherited or checkpoint.parent in self._rewinder.folders()

    def _write_note(self, good: Saved | None) -> None:
        """For a restart from ``good``, which was saved before the decision."""
        if good is None or not (self._voters.is_first and self._is_ours(good.path)):
            return
        path = good.path.parent / DIVERGED / _NOTE_FILE
        try:
            path.parent.mkdir(exist_ok=True)
            _NOTE_FORMAT.write(path, {"lineage": self._lineage, **self.stretches.state()})
        except OSError as error:
            message = f"cannot write {path} ({error}). The next checkpoint records this rollback."
            emit(Event(message))

    def _gather(self, value: Any) -> list[Any]:
        return self._voters.all_gather_json(value)


def _to_json(saved: Saved) -> list[Any]:
    return [str(saved.path), saved.step, saved.is_full, saved.origin and str(saved.origin)]


def _from_json(fields: list[Any]) -> Saved:
    path, step, is_full, origin = fields
    return Saved(Path(path), step, is_full, origin and Path(origin))


def _details(rise: Rise, good: Saved | None, moved: list[Path]) -> dict[str, Any]:
    paths = {"checkpoint": good and str(good.path), "set_aside": list(map(str, moved))}
    return {"good_step": rise.good_step, **paths, **rise.details}


def _shown(path: Path) -> str:
    here = Path.cwd()
    return printable(str(path.relative_to(here) if path.is_relative_to(here) else path))


def _tell_of(moved: list[Path]) -> str:
    folders = list(dict.fromkeys(_shown(path.parent) for path in moved))
    return f"\n  What was saved after it is now in {list_some(folders, 2)}." if moved else ""
