"""``recover`` under Trainer: where it stops, what it adds to a checkpoint, and how it goes on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safestep.checkpoints.listing import TRAINER_NAME
from safestep.comm.voters import Voters
from safestep.integrations.accelerate import voters_of
from safestep.integrations.trainer import identity
from safestep.integrations.trainer.data import TrainingData
from safestep.log import warn
from safestep.patches import require_attributes, wrap_method
from safestep.policy import Policy
from safestep.recovery.resuming import data_position
from safestep.recovery.resuming.choice import Request
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.resuming.identity import Facts
from safestep.recovery.resuming.resume import Resume, say_resuming
from safestep.recovery.resuming.search import Search
from safestep.recovery.stopping.evaluation_stop import EvaluationCut, EvaluationStop
from safestep.recovery.stopping.runs import FrameworkRun
from safestep.step.random_states import State
from safestep.step.stop_requests import requests

_NO_RECORD = "random transforms of the data, as the checkpoint has only Trainer's own random state"
_KEYWORD, _LENT = "resume_from_checkpoint", "lent"
# Version 1 had no job, and was written only together with a position.
_FORMAT_VERSION, _READABLE_VERSIONS = 2, (1, 2)


def resumed(
    trainer: Any, train: functools.partial[Any], policy: Policy
) -> tuple[Resume, Callable[[], Any]]:
    """The same call, from the newest complete checkpoint that this job has written before."""
    arguments, keywords = list(train.args), dict(train.keywords)
    given = arguments[0] if arguments else keywords.get(_KEYWORD)
    named = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    voters = voters_of(trainer.accelerator)
    facts = identity.facts_of(trainer, named) if voters.is_first else Facts()
    search = Search([os.fspath(trainer.args.output_dir)], TRAINER_NAME, identity.read_job)
    resume = Resume(search, facts, policy, voters, _KEYWORD)
    if keywords.get("trial") is not None or any(each is not None for each in arguments[1:2]):
        return resume, train  # a search has folders of its own, and resumes its trials itself
    requests_by_value = {None: Request.NOTHING, False: Request.FRESH_START, True: Request.LATEST}
    path = resume.choose(requests_by_value.get(given, Request.NAMED), named)
    if arguments:
        arguments[0] = path
    elif path is not None or given is not None:
        keywords[_KEYWORD] = path

    def train_to_the_end() -> Any:
        result = train.func(*arguments, **keywords)
        resume.training_has_ended()
        return result

    return resume, train_to_the_end


def save_checkpoint(trainer: Any) -> str:
    """Every rank must call this."""
    arguments, only_model = trainer.args, trainer.args.save_only_model
    path = _path_of_this_step(trainer)
    arguments.save_only_model = False
    try:
        trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    finally:
        arguments.save_only_model = only_model
    trainer.control = trainer.callback_handler.on_save(arguments, trainer.state, trainer.control)
    return path


class Recovery:
    """Made on every rank, once model and optimizer are loaded."""

    def __init__(
        self,
        trainer: Any,
        run: FrameworkRun,
        voters: Voters,
        undo: contextlib.ExitStack,
        resume: Resume,
    ) -> None:
        require_attributes(trainer, "_trial", "_get_output_dir")
        self._trainer, self._run, self._voters = trainer, run, voters
        self.resume = resume
        self._word = voters.all_gather_json(os.urandom(6).hex())[0]
        self._data = TrainingData(trainer, voters, undo)
        self._undo = undo
        self._evaluations = self._evaluation_loops = 0
        # When the newest checkpoint was saved, unless an evaluation has put it out of date.
        self._saved_at: tuple[int, bool] | None = None
        self._is_between_steps = self._is_stopping = False
        # Of an evaluation under way: the random state before it, and how to hold it again.
        self._before_evaluation: State | None = None
        self._owed_evaluation: dict[str, Any] | None = None
        # Set for the save of a step that the loop has left behind.
        self._earlier_place: Place | None = None
        sites: list[tuple[str, Any]] = [
            ("_maybe_log_save_evaluate", self._after_step),
            ("_evaluate", self._evaluate),
            ("evaluation_loop", self._evaluation_loop),
            ("_save_checkpoint", self._timed_save),
            ("_save_rng_state", self._save_position),
        ]
        for name, wrapper in sites:
            undo.callback(wrap_method(trainer, name, wrapper))

    def go_on_from(self, checkpoint: str | None) -> None:
        """Every rank must call this, after the callbacks have heard that training begins."""
        if checkpoint is None:
            return
        trainer, data = self._trainer, self._data
        say_resuming(self._voters, trainer.state.global_step, checkpoint)
        trainer._load_rng_state(checkpoint)  # it knows more kinds of device
        self._undo.callback(wrap_method(trainer, "_load_rng_state", lambda *_: None))
        record = self._read_record(checkpoint)
        names = (f"rng_state_{trainer.args.process_index}.pth", "rng_state.pth")
        has_stock = any(Path(checkpoint, name).exists() for name in names)
        lack = _NO_RECORD if has_stock else data_position.NO_RANDOM_STATE
        if record:
            lack = data_position.LENT_RANDOM_STATE if record["is_lent"] else ""
        was_over = bool(record.get("epoch_is_over"))
        data.load(record.get("position"), was_over, [lack] if lack else [])
        # A rank may lack its record.
        shared = [record.get("evaluation"), record.get("has_stopped_early")]
        evaluation, has_stopped = max(self._voters.all_gather_json(shared), key=any)
        if evaluation:
            self._hold_evaluation(evaluation)
        is_done = trainer.state.global_step >= trainer.state.max_steps
        data.is_spent = is_done or bool(has_stopped) or trainer.control.should_training_stop
        data.hold_random_state()

    def place(self) -> Place | None:
        """Call it between two steps."""
        data = self._data
        return data.position.place(data.is_epoch_over()) if data.is_followed else None

    def go_back_to(self, place: Place | None) -> None:
        """For all later saves. ``None``: that place is not known."""
        self._is_between_steps = self._is_stopping = False
        self._earlier_place = place
        if place is not None:
            self._data.position.restore(place.random_state)

    def lend_position(self, checkpoint: Path) -> None:
        """To the ranks that have saved none."""
        if (own := self._record_path(checkpoint)).exists():
            shutil.copyfile(own, self._record_path(checkpoint, _LENT))

    def _after_step(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer calls this after each step, and once more after each epoch."""
        if self._data.is_spent:
            return None
        self._is_between_steps = True
        try:
            result = method(*args, **kwargs)
        except EvaluationCut:
            result, is_due = None, True
        else:
            is_due = self._is_time_to_stop()
        finally:
            self._is_between_steps = False
        if is_due:
            self._is_stopping = True
            self._run.save_and_exit(self._save, self._voters, self._trainer.state.global_step)
        return result

    def _is_time_to_stop(self) -> bool:
        control, data = self._trainer.control, self._data
        if data.epoch_has_ended and control.should_training_stop:
            self._run.ask_once_more(self._voters)
        elif not data.epoch_has_ended:
            self._run.is_unheard()
        if not requests.agreed or data.epoch_has_ended:
            return bool(requests.agreed)
        # What belongs to the epoch's end comes first, since a resume would leave it out.
        is_last = data.is_epoch_over() or control.should_epoch_stop or control.should_training_stop
        return not any(self._voters.all_gather_json(bool(is_last)))

    def _save(self) -> str:
        trainer = self._trainer
        is_saved = self._saved_at == self._moment() and not self._has_stopped_early()
        if all(self._voters.all_gather_json(is_saved)):
            return _path_of_this_step(trainer)
        if self._before_evaluation is not None:
            self._data.position.restore(self._before_evaluation)
        return save_checkpoint(trainer)

    def _moment(self) -> tuple[int, bool]:
        return self._trainer.state.global_step, self._data.is_epoch_over()

    def _has_stopped_early(self) -> bool:
        state, control = self._trainer.state, self._trainer.control
        has_steps_left = state.global_step < state.max_steps
        return self._is_stopping and has_steps_left and bool(control.should_training_stop)

    def _timed_save(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        with requests.saving():
            result = method(*args, **kwargs)
        is_full = self._is_between_steps and not self._trainer.args.save_only_model
        self._saved_at = self._moment() if is_full else None
        return result

    def _save_position(self, method: Any, folder: str) -> Any:
        result = method(folder)
        # In the middle of a step, the loader is past what the checkpoint has learnt from.
        is_in_place = self._is_between_steps or self._is_stopping
        state, is_writer = self._trainer.state, self._trainer.args.should_save
        is_final = state.global_step >= state.max_steps and not requests.agreed
        record = {
            "version": _FORMAT_VERSION,
            "job": self.resume.record_of(state.global_step, is_final),
            # Other hosts may still be writing those that are not this rank's.
            "files": identity.checksums_of(Path(folder)) if is_writer else {},
            "world_size": self._voters.size,
        }
        if place := self._earlier_place or (self.place() if is_in_place else None):
            record |= {
                "position": place.position.dumps(place.random_state),
                "epoch_is_over": place.epoch_is_over,
                "evaluation": self._owed_evaluation,
                "has_stopped_early": self._has_stopped_early(),
            }
        self._record_path(folder).write_text(json.dumps(record))
        return result

    def _read_record(self, checkpoint: str) -> dict[str, Any]:
        """This rank's or else a lent one, if it has a position."""
        own, lent = (self._record_path(checkpoint, rank).name for rank in (None, _LENT))
        try:
            names = os.listdir(checkpoint)
            # Release 0.2.0 hid these files.
            name = next(each for each in (own, lent, f".{own}", f".{lent}") if each in names)
            record = json.loads(Path(checkpoint, name).read_bytes())
            is_ours = record["version"] in _READABLE_VERSIONS and "position" in record
            fits = is_ours and record["world_size"] == self._voters.size
            return record | {"is_lent": name.endswith(lent)} if fits else {}
        except (FileNotFoundError, StopIteration):
            return {}
        except (OSError, ValueError, TypeError, KeyError) as error:
            warn(f"cannot read the place in the data from {checkpoint} ({error}).")
            return {}

    def _record_path(self, folder: str | Path, rank: str | None = None) -> Path:
        return Path(folder, f"safestep-resume-{rank or self._trainer.args.process_index}.json")

    def _evaluate(self, method: Any, trial: Any, ignored: Any, *args: Any, **kwargs: Any) -> Any:
        self._saved_at = None
        if not self._is_between_steps:
            return method(trial, ignored, *args, **kwargs)
        self._evaluations, self._evaluation_loops = self._evaluations + 1, 0
        self._before_evaluation = self._data.position.snapshot()
        saves = bool(self._trainer.control.should_save)
        self._owed_evaluation = {"ignore": ignored and list(ignored), "saves": saves}
        result = method(trial, ignored, *args, **kwargs)
        self._before_evaluation = self._owed_evaluation = None
        return result

    def _evaluation_loop(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._owed_evaluation is None:
            return method(*args, **kwargs)
        try:
            batches: float = len(args[0] if args else kwargs["dataloader"])
        except (TypeError, AttributeError):
            batches = math.inf
        self._evaluation_loops += 1
        name = f"{self._word}/{self._evaluations}/{self._evaluation_loops}"
        stop = EvaluationStop(name, batches, self._voters.size)

        def batch_ends(event: Any, *args: Any, **kwargs: Any) -> Any:
            control = event(*args, **kwargs)
            stop.batch_ends()
            return control

        handler = self._trainer.callback_handler
        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(handler, "on_prediction_step", batch_ends))
            return method(*args, **kwargs)

    def _hold_evaluation(self, owed: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.control.should_evaluate, trainer.control.should_save = True, owed["saves"]
        arguments = [torch.zeros(()), None, trainer.model_wrapped, None, self._data.position.epoch]
        stock = sys.modules["transformers.trainer"].Trainer._maybe_log_save_evaluate
        timing = [time.time()] if "start_time" in inspect.signature(stock).parameters else []
        trainer._maybe_log_save_evaluate(*arguments, owed["ignore"], *timing)


def _path_of_this_step(trainer: Any) -> str:
    folder = trainer._get_output_dir(trial=trainer._trial)
    return os.path.join(folder, f"checkpoint-{trainer.state.global_step}")
