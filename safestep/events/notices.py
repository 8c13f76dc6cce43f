"""Says what is guarded and what is not, once for the job."""

from __future__ import annotations

from safestep import job
from safestep.log import inform, warn
from safestep.runtime import job_options, runtime

# Policy.silence takes these.
GUARDING = "guarding"
UNGUARDED = "unguarded"
PART_OFF = "part-off"
NON_FINITE_WEIGHTS = "non-finite-weights"
NON_FINITE_LOSS = "non-finite-loss"
FLOAT16_ADAM = "float16-adam"
PARTED_REPLICAS = "parted-replicas"
NO_GRADIENT = "no-gradient"
NO_OPTIMIZER = "no-optimizer"
STILL_WEIGHTS = "still-weights"
SAME_BATCHES = "same-batches"
ALL_SKIPPED = "all-skipped"
DIVERGENCE = "divergence"
NEW_LEVEL = "new-level"
LOSS_SCALE = "loss-scale"
SLOW_RANK = "slow-rank"
_HEALTH = (
    *(
        NON_FINITE_WEIGHTS,
        NON_FINITE_LOSS,
        FLOAT16_ADAM,
        PARTED_REPLICAS,
        NO_GRADIENT,
        NO_OPTIMIZER,
    ),
    *(STILL_WEIGHTS, SAME_BATCHES, ALL_SKIPPED, DIVERGENCE, NEW_LEVEL, LOSS_SCALE, SLOW_RANK),
)
# The watchdog's, which docs/hangs.md explains.
_WATCHDOG = ("no-progress", "no-flight-recorder", "uncounted-graph", "unknown-backend")
# Of data, which docs/samples.md explains.
BAD_SAMPLE = "bad-sample"
EVALUATION_LOSS = "evaluation-loss"
EVALUATION_LABELS = "evaluation-labels"
_DATA = (BAD_SAMPLE, EVALUATION_LOSS, EVALUATION_LABELS)
# Of checkpoints, which docs/checkpoints.md explains.
TORN_CHECKPOINT = "torn-checkpoint"
NO_ROOM = "no-room"
EMPTY_WEIGHTS = "empty-weights"
_CHECKPOINTS = (TORN_CHECKPOINT, NO_ROOM, EMPTY_WEIGHTS)
# Which docs/recovery.md explains.
INEXACT_RESUME = "inexact-resume"
OTHER_JOB = "other-job"
_RESUMING = (INEXACT_RESUME, OTHER_JOB)
NAMES = (GUARDING, UNGUARDED, PART_OFF, *_RESUMING, *_HEALTH, *_WATCHDOG, *_DATA, *_CHECKPOINTS)


class NoticesGiven(set[str]):
    """What this process has already said."""


def say_guarding(what: str) -> bool:
    """Returns whether this is news, even if it was silenced."""
    is_new = _is_new(what)
    if is_new and _is_wanted(GUARDING):
        inform(f"guarding {what}.")
    return is_new


def say_unguarded(what: str) -> None:
    """Tell of something that the user might count on and does not get."""
    if _is_new(what) and _is_wanted(UNGUARDED):
        warn(f"{what}.")


def say_out_of_data(is_dry: list[bool]) -> None:
    """Given each rank's answer, tell the job who ended the epoch, unless all did."""
    if job.rank() == 0 and not all(is_dry):
        ranks = job.describe_ranks(rank for rank, dry in enumerate(is_dry) if dry)
        warn(f"{ranks} ran out of data first, so all ranks end the epoch here.")


def is_news_on_this_rank(name: str) -> bool:
    """For a warning about what only this rank has seen. True once, unless it is silenced."""
    return _is_new(name) and name not in job_options().silence


def _is_new(text: str) -> bool:
    is_new = text not in runtime[NoticesGiven]
    runtime[NoticesGiven].add(text)
    return is_new


def _is_wanted(name: str) -> bool:
    return job.rank() == 0 and name not in job_options().silence
