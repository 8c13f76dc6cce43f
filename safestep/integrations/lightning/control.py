"""Makes all ranks follow one rank's request to stop or to save, or its last batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safestep.comm.voters import Flags, Voters
from safestep.integrations.uneven_data import say_out_of_data

_OWN_PACKAGES = ("lightning.", "pytorch_lightning.", "safestep.")


class SharedDecisions:
    def __init__(self, trainer: Any, voters: Voters, save: Callable[..., Any]) -> None:
        """A collective. Roll calls cost one each, so they are made only where ranks can differ."""
        self._trainer = trainer
        self._voters = voters
        self._save = save
        may_run_dry = trainer.fit_loop._data_fetcher.length is None
        answers = voters.all_gather_json([may_run_dry, _has_own_hooks(trainer)])
        self._may_run_dry = any(dry for dry, _ in answers)
        # Whether the script's code runs after a batch or a validation, on any rank.
        self.has_own_hooks = any(hooks for _, hooks in answers)
        # While it is true, ``trainer.save_checkpoint`` must come to :meth:`request_save`.
        self.collects_saves = False

    def agree_on_last_batch(self) -> None:
        if not self._may_run_dry:
            return
        loop = self._trainer.fit_loop
        is_last = bool(loop.epoch_loop.batch_progress.is_last_batch)
        if 0 < self._voters.tally(is_last)[0] < self._voters.size:
            say_out_of_data(self._voters.all_gather_json(is_last))
            loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done = True

    def share_after(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Every rank must call this, with a part of the loop that runs the script's hooks."""
        outer, self.collects_saves = self.collects_saves, True
        try:
            result = method(*args, **kwargs)
        finally:
            self.collects_saves = outer
        while self._meet(None):
            pass
        return result

    def request_save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._meet((filepath, args, kwargs))

    def _meet(self, request: Any) -> bool:
        """Share the wish to stop. Returns whether a rank wanted a checkpoint, now saved."""
        trainer = self._trainer
        answers = self._voters.count(Flags(stops=trainer.should_stop, saves=bool(request)))
        trainer.should_stop = answers.stops > 0
        if not answers.saves:
            return False
        if answers.saves < self._voters.size:
            mine = request and [str(request[0]), request[1][:1], request[2].get("weights_only")]
            path, flags, weights_only = next(filter(None, self._voters.all_gather_json(mine)))
            request = request or (path, flags, {} if flags else {"weights_only": weights_only})
        filepath, args, kwargs = request
        self._save(filepath, *args, **kwargs)
        return True


def _has_own_hooks(trainer: Any) -> bool:
    hooks = ("on_train_batch_end", "on_validation_end", "on_validation_epoch_end")
    code = [*map(type, trainer.callbacks), *(getattr(trainer.lightning_module, h) for h in hooks)]
    return any(not each.__module__.startswith(_OWN_PACKAGES) for each in code)
