"""What is found out about a fault beyond the vote. It may fail, and never stops the run."""

from __future__ import annotations

from torch import nn

from safestep import job, log
from safestep.events import incidents
from safestep.policy import Policy
from safestep.runtime import log_dir_for
from safestep.step import batches, replay
from safestep.step.buffers import BufferSnapshot
from safestep.step.faults import Cause, Fault
from safestep.step.index_records import IndexRecords
from safestep.step.owners import owners
from safestep.step.step import Step
from safestep.step.vote import Vote

MOST_REPLAYS = 3


class Diagnosis:
    def __init__(self) -> None:
        self._replays = 0
        self._saved = 0

    def wants_replay(self, policy: Policy) -> bool:
        return policy.locate and self._replays < MOST_REPLAYS

    def wants_batches(self, policy: Policy) -> bool:
        return self._saved < policy.save_batches

    def examine(
        self, fault: Fault, vote: Vote, number: int, model: nn.Module | None, is_sharded: bool
    ) -> None:
        """Every voter must call this."""
        if fault.cause in (Cause.LOSS, Cause.GRADIENT) and vote.all_can_replay:
            assert model is not None
            # With sharded parameters a second backward pass would disturb the real gradients.
            self._locate(fault, vote, model, with_backward=not is_sharded)
        self._save_batches(fault, vote.step, number, vote.policy)

    def _locate(self, fault: Fault, vote: Vote, model: nn.Module, with_backward: bool) -> None:
        """Replay the window on all ranks, since a forward pass may hold collectives."""
        self._replays += 1
        buffers = BufferSnapshot(model)
        buffers.save()
        findings = []
        for compute_loss in filter(None, [forward.replay for forward in vote.step.forwards]):
            owners.here.records = IndexRecords()
            try:
                findings.append(replay.locate(model, compute_loss, with_backward))
            except Exception as error:  # the user's own code runs here
                log.warn_once(
                    f"could not replay the step: it raised {type(error).__name__}", "replay"
                )
            finally:
                owners.here.records = None
            buffers.restore()
        mine = {"rank": job.rank(), "source": next(filter(None, findings), None)}
        everyone = vote.voters.all_gather_json(mine if mine["source"] else None, vote.device)
        found = list(filter(None, everyone))
        if not found:
            fault.text += "; a replay found nothing that was not finite"
            return
        fault.ranks = fault.ranks or [entry["rank"] for entry in found]
        fault.details["located"] = found[0]
        fault.text += f"; first not finite on rank {found[0]['rank']}: {found[0]['source']}"

    def _save_batches(self, fault: Fault, step: Step, number: int, policy: Policy) -> None:
        """Save this rank's bad micro-batches or, if the fault does not tell which, all of them."""
        if not self.wants_batches(policy) or (fault.ranks and job.rank() not in fault.ranks):
            return
        seen = [loss.batch for loss in step.losses] or [each.batch for each in step.forwards]
        noted = step.noted_batch()
        given_up = (
            [(seen.index(noted) + 1 if noted in seen else len(seen) + 1, noted)] if noted else []
        )
        for place, batch in step.bad_batches() or given_up or enumerate(seen, 1):
            if self.wants_batches(policy) and batch.value is not None:
                self._saved += 1
                name = f"batch-step{number}-rank{job.rank()}-{place}.safetensors"
                try:
                    batches.save(batch.value, incidents.run_dir(log_dir_for(policy)) / name)
                except Exception as error:
                    log.warn_once(f"could not save the bad batch: {error!r}", "batch")
