"""The names that ``Policy.silence`` takes, with how often each is told, and by which rank."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Once(enum.Enum):
    FOR_THE_NAME = enum.auto()
    FOR_EACH_MESSAGE = enum.auto()


class Rule(NamedTuple):
    once: Once | None = None
    # Every rank emits it, and rank 0 speaks for them. Otherwise each rank that emits it speaks.
    on_rank_0: bool = False
    # The message ends with the name in brackets.
    shows_name: bool = False


RULES: dict[str, Rule] = {}


def _named(name: str, rule: Rule) -> str:
    RULES[name] = rule
    return name


_EACH_TIME = Rule()
_ONCE = Rule(Once.FOR_THE_NAME)
_FOR_THE_JOB = Rule(Once.FOR_EACH_MESSAGE, on_rank_0=True)
_FINDING = Rule(Once.FOR_THE_NAME, shows_name=True)

GUARDING = _named("guarding", _FOR_THE_JOB)
UNGUARDED = _named("unguarded", _FOR_THE_JOB)
PART_OFF = _named("part-off", Rule(Once.FOR_EACH_MESSAGE))

# docs/recovery.md
INEXACT_RESUME = _named("inexact-resume", _ONCE)
OTHER_JOB = _named("other-job", _ONCE)

# docs/health.md
NON_FINITE_WEIGHTS = _named("non-finite-weights", _FINDING)
NON_FINITE_LOSS = _named("non-finite-loss", _FINDING)
FLOAT16_ADAM = _named("float16-adam", _FINDING)
PARTED_REPLICAS = _named("parted-replicas", _FINDING)
NO_GRADIENT = _named("no-gradient", _FINDING)
NO_OPTIMIZER = _named("no-optimizer", _FINDING)
STILL_WEIGHTS = _named("still-weights", _FINDING)
SAME_BATCHES = _named("same-batches", _FINDING)
REPEATING_WORKERS = _named("repeating-workers", _FINDING)
ALL_SKIPPED = _named("all-skipped", _FINDING)
DIVERGENCE = _named("divergence", _FINDING)
NEW_LEVEL = _named("new-level", _FINDING)
HUGE_GRADIENT = _named("huge-gradient", _FINDING)
LOSS_SCALE = _named("loss-scale", _FINDING)
SLOW_RANK = _named("slow-rank", _FINDING)
UNLOADED_WEIGHTS = _named("unloaded-weights", _FINDING)
PARTIAL_RESUME = _named("partial-resume", _FINDING)
ZERO_LEARNING_RATE = _named("zero-learning-rate", _FINDING)
EVALUATION_MODE = _named("evaluation-mode", _FINDING)
SUMMED_LOSS = _named("summed-loss", _FINDING)
DDP_UNUSED_PARAMETERS = _named("ddp-unused-parameters", _FINDING)
DDP_READY_TWICE = _named("ddp-ready-twice", _FINDING)
NO_SHOULD_STOP = _named("no-should-stop", _FINDING)

# docs/hangs.md
MISSING_RANKS = _named("missing-ranks", _EACH_TIME)
MIXED_INSTALLS = _named("mixed-installs", _ONCE)
NO_PROGRESS = _named("no-progress", _EACH_TIME)
NO_FLIGHT_RECORDER = _named("no-flight-recorder", _FINDING)
UNCOUNTED_GRAPH = _named("uncounted-graph", _FINDING)
UNKNOWN_BACKEND = _named("unknown-backend", _FINDING)

# docs/samples.md
BAD_SAMPLE = _named("bad-sample", _EACH_TIME)
EVALUATION_LOSS = _named("evaluation-loss", _ONCE)
EVALUATION_LABELS = _named("evaluation-labels", _ONCE)

# docs/memory.md
OUT_OF_MEMORY = _named("out-of-memory", _EACH_TIME)
KEPT_LOGITS = _named("kept-logits", _FOR_THE_JOB)
HOST_MEMORY = _named("host-memory", _EACH_TIME)

# docs/checkpoints.md
TORN_CHECKPOINT = _named("torn-checkpoint", _FOR_THE_JOB)
NO_ROOM = _named("no-room", _EACH_TIME)
EMPTY_WEIGHTS = _named("empty-weights", _EACH_TIME)
