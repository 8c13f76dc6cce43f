"""What is found out about a fault beyond the vote. It may fail, and never stops the run."""

from __future__ import annotations

import torch
from torch import nn

from safestep import incidents, job
from safestep.policy import Policy
from safestep.step import batches
from safestep.step.buffers import BufferSnapshot
from safestep.step.indices import lookups
from safestep.step.indices.ledger import Ledger
from safestep.step.inquiry import replay
from safestep.step.inquiry.faults import Fault
from safestep.step.voters import Voters
from safestep.step.window import Window

MOST_REPLAYS = 3


class Diagnosis:
    def __init__(self) -> None:
        self._replays = 0
        self._saved = 0
        # With sharded parameters a second backward pass would disturb the real gradients.
        self.replays_backward = True

    def wants_replay(self, policy: Policy) -> bool:
        return policy.locate and self._replays < MOST_REPLAYS

    def wants_batches(self, policy: Policy) -> bool:
        return self._saved < policy.save_batches

    def locate(
        self, fault: Fault, window: Window, model: nn.Module, voters: Voters, device: torch.device
    ) -> None:
        """Replay the window on all ranks, since a forward pass may hold collectives."""
        self._replays += 1
        buffers = BufferSnapshot([model])
        buffers.save()
        findings = []
        for micro_batch in window.micro_batches:
            assert micro_batch.replay is not None
            try:
                with lookups.recorded_in(Ledger()):
                    findings.append(replay.locate(model, micro_batch.replay, self.replays_backward))
            except Exception as error:
                incidents.warn_once(f"could not replay the step: {error!r}", "replay")
            buffers.restore()
        mine = {"rank": job.rank(), "source": next(filter(None, findings), None)}
        found = [entry for entry in voters.all_gather_json(mine, device) if entry["source"]]
        if not found:
            fault.text += "; a replay found nothing that was not finite"
            return
        fault.ranks = fault.ranks or [entry["rank"] for entry in found]
        fault.details["located"] = found[0]
        fault.text += f"; first not finite on rank {found[0]['rank']}: {found[0]['source']}"

    def save_batches(self, fault: Fault, window: Window, step: int, policy: Policy) -> None:
        """Save this rank's bad micro-batches or, if the fault does not tell which, all of them."""
        if fault.ranks and job.rank() not in fault.ranks:
            return
        everything = [(number, loss.source) for number, loss in enumerate(window.losses, 1)]
        for number, micro_batch in window.bad_micro_batches() or everything:
            if self.wants_batches(policy) and micro_batch.batch is not None:
                self._saved += 1
                name = f"batch-step{step}-rank{job.rank()}-{number}.safetensors"
                try:
                    batches.save(micro_batch.batch, incidents.run_dir(policy.log_dir) / name)
                except Exception as error:
                    incidents.warn_once(f"could not save the bad batch: {error!r}", "batch")
