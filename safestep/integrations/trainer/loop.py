"""``recover`` under Trainer: its boundaries, its saves, and what it adds to a checkpoint.

A rollback needs the same record of the data loader's position.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wrapt

from safestep.checkpoints.file_formats import TRAINER_STATE
from safestep.events import Event, emit
from safestep.events.formats import OtherVersionError
from safestep.integrations.accelerate import unwrapped
from safestep.integrations.checkpoints import write_state
from safestep.integrations.trainer import identity
from safestep.integrations.trainer.data import TrainerData
from safestep.patches import wrap_method
from safestep.recovery.loop import Boundary, Loop, Mark, Trained
from safestep.recovery.rescue.last_step import CannotSave
from safestep.recovery.resuming import data_position
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.resuming.resume import say_resuming
from safestep.recovery.run import Run
from safestep.recovery.saving.save import Writers, saving
from safestep.recovery.stopping.evaluation_stop import EvaluationCut
from safestep.runtime import runtime
from safestep.step.guard import Adapter
from safestep.step.random_states import State
from safestep.step.stop_requests import StopRequests

_NO_RECORD = "random transforms of the data, as the checkpoint has only Trainer's own random state"
_LENT = "lent"
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")


class _Counters(NamedTuple):
    tokens_seen: int
    flos: float
    place: Place | None


class TrainerLoop(Loop):
    """Made on every rank, once model and optimizer are loaded."""

    def __init__(self, trainer: Any, run: Run, adapter: Adapter) -> None:
        self._trainer, self._run, self._voters, self._adapter = trainer, run, run.voters, adapter
        # Undone by a rollback.
        self._since_load = adapter.undo.enter_context(contextlib.ExitStack())
        self.data = TrainerData(trainer, run.voters, self._since_load)
        self._first_step = trainer.state.global_step
        # When the newest checkpoint was saved, unless an evaluation has put it out of date.
        self._saved_at: tuple[int, bool] | None = None
        self._is_between_steps = self._is_stopping = False
        # Of an evaluation under way: the random state before it, and how to run it again.
        self._before_evaluation: State | None = None
        self._owed_evaluation: dict[str, Any] | None = None
        # Set for the last save of all ranks, of a step that the loop has left behind.
        self._earlier_place: Place | None = None
        self._save_stock_random_state = trainer._save_rng_state
        adapter.wrap(trainer.callback_handler, "on_step_end", self._step_ends)
        if run.policy.recover:
            adapter.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        adapter.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        adapter.wrap(trainer, "_save_rng_state", self._save_position)

    def go_back_to(self, checkpoint: str) -> None:
        """For a rollback, once Trainer has loaded. Every rank must call this."""
        self._since_load.close()
        self.data = TrainerData(self._trainer, self._voters, self._since_load)
        self._first_step, self._saved_at = self.step(), None
        self.go_on_from(checkpoint, is_restart=False)

    def go_on_from(self, checkpoint: str | None, is_restart: bool = True) -> None:
        """Every rank must call this, after the callbacks have heard that training begins."""
        if checkpoint is None:
            return
        trainer, data = self._trainer, self.data
        record = self._read_record(checkpoint)
        ranks = record.get("world_size")
        if is_restart:
            say_resuming(self._voters, trainer.state.global_step, checkpoint, ranks)
        record = record if "position" in record and ranks == self._voters.size else {}
        trainer._load_rng_state(checkpoint)  # it knows more kinds of device
        self._since_load.callback(wrap_method(trainer, "_load_rng_state", lambda *_: None))
        names = (f"rng_state_{trainer.args.process_index}.pth", "rng_state.pth")
        has_stock = any(Path(checkpoint, name).exists() for name in names)
        lack = _NO_RECORD if has_stock else data_position.NO_RANDOM_STATE
        own_streams = record.get("own_streams", ())
        if record:
            lack = data_position.lack_of_a_copy(own_streams) if record["is_lent"] else ""
        elif ranks not in (None, self._voters.size):
            lack = data_position.OTHER_RANKS
        was_over = bool(record.get("epoch_is_over"))
        data.load(record.get("position"), was_over, [lack] if lack else [], own_streams)
        # A rank may lack its record.
        shared = [record.get("evaluation"), record.get("has_stopped_early")]
        evaluation, has_stopped = max(self._voters.all_gather_json(shared), key=any)
        if evaluation:
            self._evaluate_again(evaluation)
        is_done = trainer.state.global_step >= trainer.state.max_steps
        data.is_spent = is_done or bool(has_stopped) or trainer.control.should_training_stop
        data.hold_random_state()

    def around_step_end(self, log_save_evaluate: Callable[[], Any]) -> Any:
        """Trainer logs, saves and evaluates after each step, and once more after each epoch."""
        if self.data.is_spent:
            return None
        result, kind, self._is_between_steps = None, Boundary.EVALUATION, True
        try:
            with contextlib.suppress(EvaluationCut):
                result, kind = log_save_evaluate(), Boundary.BATCH
        finally:
            self._is_between_steps = False
        if kind is Boundary.BATCH and self.data.epoch_has_ended:
            kind = Boundary.END if self._trainer.control.should_training_stop else Boundary.EPOCH
        self._run.boundary(kind)
        return result

    def around_evaluation(self, evaluate: Callable[[], Any], ignored_keys: Any) -> Any:
        self._saved_at = None
        if not self._is_between_steps:
            return evaluate()
        self._before_evaluation = self.data.position.snapshot()
        saves = bool(self._trainer.control.should_save)
        self._owed_evaluation = {"ignore": ignored_keys and list(ignored_keys), "saves": saves}
        result = evaluate()
        self._before_evaluation = self._owed_evaluation = None
        return result

    def step(self) -> int:
        return self._trainer.state.global_step

    def trained(self) -> Trained:
        trainer = self._trainer
        optimizer = unwrapped(trainer.optimizer, "optimizer")
        scheduler = unwrapped(trainer.lr_scheduler, "scheduler")
        return Trained(trainer.model_wrapped, [optimizer], [scheduler])

    def folder(self) -> str:
        return self._trainer._get_output_dir(trial=self._trainer._trial)

    def name_for(self, step: str) -> str:
        return f"checkpoint-{step}"

    def is_resumable(self, checkpoint: Path) -> bool:
        has_random_state = any(checkpoint.glob("rng_state*"))  # save_only_model leaves it out
        return has_random_state and (checkpoint / TRAINER_STATE).exists()

    def defers_stop(self, kind: Boundary) -> bool:
        control = self._trainer.control
        is_cut_short = control.should_epoch_stop or control.should_training_stop
        return kind is Boundary.BATCH and (is_cut_short or self.data.is_epoch_over())

    def save_at(self, kind: Boundary) -> str:
        self._is_stopping = True
        is_saved = self._saved_at == self._moment() and not self._has_stopped_early()
        if all(self._voters.all_gather_json(is_saved)):
            return self._path_of_this_step()
        if self._before_evaluation is not None:
            self.data.position.restore(self._before_evaluation)
        return self._save()

    def counters(self, kind: Boundary) -> _Counters | None:
        trainer = self._trainer
        if trainer.state.global_step <= self._first_step:
            return None
        return _Counters(trainer.state.num_input_tokens_seen, trainer.current_flos, self._place())

    def save_together(self, mark: Mark) -> str:
        self._trainer.state.num_input_tokens_seen = mark.counters.tokens_seen
        self._trainer.current_flos = mark.counters.flos
        self._adapter.load_state_dict(mark.guard_state)
        self._is_between_steps = self._is_stopping = False
        self._earlier_place = place = mark.counters.place
        if place is not None:
            self.data.position.restore(place.random_state)
        return self._save()

    def save_alone(self, mark: Mark, draft: Path) -> Path:
        path, twin = draft / self.name_for(str(mark.step)), self._twin(mark, draft)
        with saving(path, Writers.THIS_RANK):
            twin._save_checkpoint(twin.model_wrapped, None)
            if (path / "training_args.bin").exists():
                torch.save(self._trainer.args, path / "training_args.bin")
            write_state(self._run.healing.added_to(mark.guard_state), path)
            if mark.own_streams is not None and (own := self._record_path(path)).exists():
                record = identity.RESUME_FORMAT.read(own) | {"own_streams": mark.own_streams}
                self._record_path(path, _LENT).write_text(identity.RESUME_FORMAT.dumps(record))
            _let_callbacks_save(twin)
        if not any(any(path.rglob(pattern)) for pattern in _WEIGHT_FILES):
            raise CannotSave("this Trainer writes no weights when one rank saves alone")
        return path

    def add_own_part(self, mark: Mark, checkpoint: Path, draft: Path) -> None:
        self._save_random_state(mark, draft)
        for file in draft.iterdir():
            if not (checkpoint / file.name).exists():
                shutil.move(file, checkpoint / file.name, shutil.copyfile)

    def _step_ends(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._run.boundary(Boundary.STEP)
        return method(*args, **kwargs)

    def _place(self) -> Place | None:
        data = self.data
        return data.position.place(data.is_epoch_over()) if data.is_followed else None

    def _save(self) -> str:
        trainer, path = self._trainer, self._path_of_this_step()
        options, only_model = trainer.args, trainer.args.save_only_model
        options.save_only_model = False
        try:
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        finally:
            options.save_only_model = only_model
        trainer.control = trainer.callback_handler.on_save(options, trainer.state, trainer.control)
        return path

    def _path_of_this_step(self) -> str:
        return os.path.join(self.folder(), self.name_for(str(self.step())))

    def _moment(self) -> tuple[int, bool]:
        return self._trainer.state.global_step, self.data.is_epoch_over()

    def _has_stopped_early(self) -> bool:
        state, control = self._trainer.state, self._trainer.control
        has_steps_left = state.global_step < state.max_steps
        return self._is_stopping and has_steps_left and bool(control.should_training_stop)

    def _save_checkpoint(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_between_steps:
            self._run.healing.before_periodic_save()
        with runtime[StopRequests].saving():
            result = method(*args, **kwargs)
        is_full = self._is_between_steps and not self._trainer.args.save_only_model
        self._saved_at = self._moment() if is_full else None
        return result

    def _save_position(self, method: Any, folder: str) -> Any:
        result = method(folder)
        # In the middle of a step, the loader is past what the checkpoint has learnt from.
        is_in_place = self._is_between_steps or self._is_stopping
        self._write_record(folder, self._earlier_place or (self._place() if is_in_place else None))
        return result

    def _write_record(self, folder: str | Path, place: Place | None) -> None:
        state, is_writer = self._trainer.state, self._trainer.args.should_save
        record = {
            "job": self._run.job_record(state.global_step, state.global_step >= state.max_steps),
            # Other hosts may still be writing those that are not this rank's.
            "files": identity.checksums_of(Path(folder)) if is_writer else {},
            "world_size": self._voters.size,
        }
        if place is not None:
            record |= {
                "position": place.position.dumps(place.random_state),
                "epoch_is_over": place.epoch_is_over,
                "evaluation": self._owed_evaluation,
                "has_stopped_early": self._has_stopped_early(),
            }
        self._record_path(folder).write_text(identity.RESUME_FORMAT.dumps(record))

    def _read_record(self, checkpoint: str) -> dict[str, Any]:
        """This rank's, or else the copy that a survivor has left."""
        own, lent = (self._record_path(checkpoint, rank).name for rank in (None, _LENT))
        try:
            names = os.listdir(checkpoint)
            # Release 0.2.0 hid these files.
            name = next(each for each in (own, lent, f".{own}", f".{lent}") if each in names)
            record = identity.RESUME_FORMAT.read(Path(checkpoint, name))
            return record | {
                "is_lent": name.endswith(lent),
                "world_size": int(record["world_size"]),
            }
        except (FileNotFoundError, StopIteration, OtherVersionError):
            return {}
        except (OSError, ValueError, TypeError, KeyError) as error:
            emit(Event(f"cannot read the data loader's position from {checkpoint} ({error})."))
            return {}

    def _record_path(self, folder: str | Path, rank: str | None = None) -> Path:
        return Path(folder, f"safestep-resume-{rank or self._trainer.args.process_index}.json")

    def _evaluation_loop(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._owed_evaluation is None:
            return method(*args, **kwargs)
        try:
            batches: float = len(args[0] if args else kwargs["dataloader"])
        except (TypeError, AttributeError):
            batches = math.inf
        stop = self._run.evaluation(batches)

        def batch_ends(event: Any, *args: Any, **kwargs: Any) -> Any:
            control = event(*args, **kwargs)
            stop.batch_ends()
            return control

        handler = self._trainer.callback_handler
        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(handler, "on_prediction_step", batch_ends))
            return method(*args, **kwargs)

    def _evaluate_again(self, owed: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.control.should_evaluate, trainer.control.should_save = True, owed["saves"]
        arguments = [torch.zeros(()), None, trainer.model_wrapped, None, self.data.position.epoch]
        stock = sys.modules["transformers.trainer"].Trainer._maybe_log_save_evaluate
        timing = [time.time()] if "start_time" in inspect.signature(stock).parameters else []
        trainer._maybe_log_save_evaluate(*arguments, owed["ignore"], *timing)

    def _save_random_state(self, mark: Mark, folder: str | Path) -> None:
        """Trainer's own file gets the present state. A resume goes by the record's."""
        self._save_stock_random_state(os.fspath(folder))
        self._write_record(folder, mark.counters.place)

    def _twin(self, mark: Mark, draft: Path) -> Any:
        """A Trainer over the same model, that takes itself for rank 0 and saves into ``draft``."""
        twin = copy.copy(self._trainer)
        for name, value in vars(self._trainer).items():
            if isinstance(value, wrapt.FunctionWrapper):  # bound to the real one
                delattr(twin, name)
        twin.args = args = copy.copy(twin.args)
        args.output_dir, args.save_total_limit = str(draft), None
        args.push_to_hub = args.save_only_model = False
        args.distributed_state = place = copy.copy(args.distributed_state)
        place.process_index = place.local_process_index = 0
        twin.state = state = copy.copy(twin.state)
        state.stateful_callbacks = copy.deepcopy(state.stateful_callbacks)
        state.is_world_process_zero = state.is_local_process_zero = True
        state.num_input_tokens_seen = mark.counters.tokens_seen
        # The other ranks' operations since the last log are taken to be as many as this rank's.
        state.total_flos += min(mark.counters.flos, twin.current_flos) * args.world_size
        twin.store_flos = lambda: None
        twin._save_rng_state = lambda folder: self._save_random_state(mark, folder)
        return twin


def _let_callbacks_save(twin: Any) -> None:
    """The script's own may add files. Those of transformers upload what there is."""
    handler = twin.callback_handler
    own = [c for c in handler.callbacks if not type(c).__module__.startswith("transformers.")]
    handler = copy.copy(handler)
    handler.callbacks = own
    type(handler).call_event(handler, "on_save", twin.args, twin.state, copy.copy(twin.control))
