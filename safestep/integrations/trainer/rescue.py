"""Trainer's last save: where its steps end, and how one rank alone writes a checkpoint."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wrapt

from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.integrations.accelerate import unwrapped
from safestep.integrations.checkpoints import save_state
from safestep.integrations.handle import Handle
from safestep.integrations.rescue import start_rescue
from safestep.integrations.trainer.recovery import Recovery
from safestep.recovery.rescue.last_step import CannotSave, Mark
from safestep.recovery.rescue.survivor import Saver
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.saving.save import Writers, saving

_WEIGHT_FILES = ("*.safetensors", "*model*.bin")


class _Counters(NamedTuple):
    """What a step changes before its update."""

    guard: dict[str, Any]
    tokens_seen: int
    flos: float
    place: Place | None


class TrainerSaver(Saver):
    def __init__(self, trainer: Any, handle: Handle, voters: Voters, recovery: Recovery) -> None:
        """A collective."""
        self._trainer = trainer
        self._handle = handle
        self._recovery = recovery
        self._first_step = trainer.state.global_step
        self.folder = trainer._get_output_dir(trainer._trial)
        self.attempts = recovery.resume.attempts()
        self.rescue = start_rescue(
            self,
            handle,
            voters,
            trainer.model_wrapped,
            [unwrapped(trainer.optimizer, "optimizer")],
            lambda: [unwrapped(trainer.lr_scheduler, "scheduler")],
        )
        handle.wrap(trainer.callback_handler, "on_step_end", self._mark_before)
        # Callbacks and evaluation may change weights, schedule and random streams.
        handle.wrap(trainer, "_maybe_log_save_evaluate", self._mark_after)

    def name_for(self, step: str) -> str:
        return f"checkpoint-{step}"

    def is_resumable(self, checkpoint: Path) -> bool:
        return any(checkpoint.glob("rng_state*"))  # save_only_model leaves them out

    def save_together(self, mark: Mark) -> str | None:
        self._trainer.state.num_input_tokens_seen = mark.counters.tokens_seen
        self._trainer.current_flos = mark.counters.flos
        self._handle.load_state_dict(mark.counters.guard)
        self._recovery.go_back_to(mark.counters.place)
        return self._handle.adapter.save_checkpoint()

    def save_alone(self, mark: Mark, draft: Path) -> Path:
        path, twin = draft / f"checkpoint-{mark.step}", self._twin(mark, draft)
        with saving(path, Writers.THIS_RANK):
            twin._save_checkpoint(twin.model_wrapped, None)
            if (path / "training_args.bin").exists():
                torch.save(self._trainer.args, path / "training_args.bin")
            self._handle.load_state_dict(mark.counters.guard)
            save_state(self._handle, path)
            if self.rescue.lends_random_state():
                self._recovery.lend_position(path)
            self._let_callbacks_save(twin)
        if not any(any(path.rglob(pattern)) for pattern in _WEIGHT_FILES):
            raise CannotSave("this Trainer writes no weights when one rank saves alone")
        return path

    def add_own_part(self, mark: Mark, checkpoint: Path, draft: Path) -> None:
        self._save_random_state(mark, draft)
        for file in draft.iterdir():
            if not (checkpoint / file.name).exists():
                file.rename(checkpoint / file.name)

    def _mark_before(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._mark()
        self.rescue.compare_random_states()
        return method(*args, **kwargs)

    def _mark_after(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._mark()
        return result

    def _mark(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        if state.global_step > self._first_step:
            with quietly():
                work = state.num_input_tokens_seen, trainer.current_flos
                counters = _Counters(self._handle.state_dict(), *work, self._recovery.place())
                self.rescue.last_step.step_is_complete(state.global_step, counters)

    def _save_random_state(self, mark: Mark, folder: str | Path) -> None:
        self._recovery.go_back_to(mark.counters.place)
        self._trainer._save_rng_state(os.fspath(folder))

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

    def _let_callbacks_save(self, twin: Any) -> None:
        """The script's own may add files. Those of transformers upload what there is."""
        handler = twin.callback_handler
        own = [c for c in handler.callbacks if not type(c).__module__.startswith("transformers.")]
        handler = copy.copy(handler)
        handler.callbacks = own
        type(handler).call_event(handler, "on_save", twin.args, twin.state, copy.copy(twin.control))
