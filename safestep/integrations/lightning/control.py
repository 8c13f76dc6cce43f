"""One rank's request to stop or to save, and the end of its data, bind all."""

from __future__ import annotations

from typing import Any

from safestep.comm.roll_call import Answers, RollCall
from safestep.comm.voters import Voters
from safestep.events.notices import say_out_of_data
from safestep.integrations.handle import Handle
from safestep.patches import wrap_method

_OWN_PACKAGES = ("lightning.", "pytorch_lightning.", "safestep.")


class SharedDecisions:
    def __init__(self, trainer: Any, handle: Handle, voters: Voters, roll_call: RollCall) -> None:
        self._trainer = trainer
        self._voters = voters
        self._roll_call = roll_call
        self._save_checkpoint = trainer.save_checkpoint
        # Roll calls cost a collective each, so make them only where ranks can disagree.
        may_run_dry = trainer.fit_loop._data_fetcher.length is None
        answers = voters.all_gather_json([may_run_dry, _has_own_hooks(trainer)])
        self._may_run_dry = any(dry for dry, _ in answers)
        loop = trainer.fit_loop
        sites = [(loop, "on_advance_end")]
        if any(hooks for _, hooks in answers):
            sites += [(loop.epoch_loop, "advance"), (loop.epoch_loop.val_loop, "run")]
        for owner, name in sites:
            handle.wrap(owner, name, self._share_after)

    def agree_on_last_batch(self) -> None:
        if not self._may_run_dry:
            return
        loop = self._trainer.fit_loop
        is_last = bool(loop.epoch_loop.batch_progress.is_last_batch)
        if 0 < self._roll_call.tally(is_last)[0] < self._voters.size:
            say_out_of_data(self._voters.all_gather_json(is_last))
            loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done = True

    def _share_after(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        undo = wrap_method(self._trainer, "save_checkpoint", self._save_together)
        try:
            result = method(*args, **kwargs)
        finally:
            undo()
        while self._meet(None):
            pass
        return result

    def _save_together(self, method: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._meet((filepath, args, kwargs))

    def _meet(self, request: Any) -> bool:
        """Share the wish to stop. Returns whether a rank wanted a checkpoint, now saved."""
        trainer = self._trainer
        answers = self._roll_call.ask(Answers(stops=trainer.should_stop, saves=bool(request)))
        trainer.should_stop = answers.stops > 0
        if not answers.saves:
            return False
        if answers.saves < self._voters.size:
            mine = request and [str(request[0]), request[1][:1], request[2].get("weights_only")]
            path, flags, weights_only = next(filter(None, self._voters.all_gather_json(mine)))
            request = request or (path, flags, {} if flags else {"weights_only": weights_only})
        filepath, args, kwargs = request
        self._save_checkpoint(filepath, *args, **kwargs)
        return True


def _has_own_hooks(trainer: Any) -> bool:
    hooks = ("on_train_batch_end", "on_validation_end", "on_validation_epoch_end")
    code = [*map(type, trainer.callbacks), *(getattr(trainer.lightning_module, h) for h in hooks)]
    return any(not each.__module__.startswith(_OWN_PACKAGES) for each in code)
