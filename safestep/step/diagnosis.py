"""What is found out about a fault beyond the vote. It may fail, and never stops the run."""

from __future__ import annotations

from safestep import job
from safestep.events import Event, emit, incidents
from safestep.policy import Policy
from safestep.runtime import log_dir_for, runtime
from safestep.step import batches, replay
from safestep.step.buffers import BufferSnapshot
from safestep.step.faults import Cause, Fault
from safestep.step.index_records import IndexRecords
from safestep.step.model import GuardedModel, ThisThread
from safestep.step.step import Step
from safestep.step.vote import Vote


def examine(fault: Fault, vote: Vote, number: int, model: GuardedModel, is_sharded: bool) -> None:
    """Every voter must call this."""
    if fault.cause in (Cause.LOSS, Cause.GRADIENT) and vote.all_can_replay:
        # With sharded parameters a second backward pass would disturb the real gradients.
        _replay(fault, vote, model, with_backward=not is_sharded)
    _save_batches(fault, model, vote.step, number, vote.policy)


def _replay(fault: Fault, vote: Vote, model: GuardedModel, with_backward: bool) -> None:
    """Replay the window on all ranks, since a forward pass may hold collectives."""
    module, here = model.module, runtime[ThisThread]
    assert module is not None
    model.replays += 1
    buffers = BufferSnapshot(module)
    buffers.save()
    findings = []
    for compute_loss in filter(None, [forward.replay for forward in vote.step.forwards]):
        here.records = IndexRecords()
        try:
            findings.append(replay.locate(module, compute_loss, with_backward))
        except Exception as error:  # the user's own code runs here
            emit(
                Event(f"could not replay the step: it raised {type(error).__name__}", once="replay")
            )
        finally:
            here.records = None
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


def _save_batches(
    fault: Fault, model: GuardedModel, step: Step, number: int, policy: Policy
) -> None:
    """Save this rank's bad micro-batches or, if the fault does not tell which, all of them."""
    if not model.wants_batches(policy) or (fault.ranks and job.rank() not in fault.ranks):
        return
    seen = [loss.batch for loss in step.losses] or [each.batch for each in step.forwards]
    noted = step.noted_batch()
    given_up = [(seen.index(noted) + 1 if noted in seen else len(seen) + 1, noted)] if noted else []
    for place, batch in step.bad_batches() or given_up or enumerate(seen, 1):
        if model.wants_batches(policy) and batch.value is not None:
            model.saved_batches += 1
            name = f"batch-step{number}-rank{job.rank()}-{place}.safetensors"
            try:
                batches.save(batch.value, incidents.run_dir(log_dir_for(policy)) / name)
            except Exception as error:
                emit(Event(f"could not save the bad batch: {error!r}", once="batch"))
