"""How long safestep waits, in seconds. A test that cannot wait changes ``runtime.timing``."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Timing:
    # For a trial connection between two ranks. gloo's listening side waits five times as long.
    connect_s: float = 2.0
    # After an alarm, for the other ranks to call optimizer.step(), if they may never call it.
    step_arrival_s: float = 5.0

    # How often the watchdog looks at its rank.
    tick_s: float = 0.5
    # No progress for this long is a stall. It is also the pause between two rounds of snapshots.
    stall_s: float = 3.0
    # For the other ranks' snapshots, and for an answer from the store.
    answer_s: float = 2.0
    # A proof of a deadlock must come out the same again after this long.
    confirm_s: float = 2.0
    # The first warning of a stall. Each further one takes twice as long.
    warn_s: float = 60.0
    # A host counts as lost when none of its ranks has answered the watchdog for this long.
    silent_host_s: float = 60.0

    # At the start, before the first warning of ranks that have not come.
    arrival_s: float = 45.0
    # For all ranks to say which parts they lack. A rank that runs without safestep never does.
    part_agreement_s: float = 120.0

    # Between two writes of the status record, and at exit for the last of them.
    status_s: float = 15.0
    last_status_s: float = 2.0

    # Between two looks at host memory.
    memory_poll_s: float = 1.0

    # For alert_command, after which it is killed.
    alert_command_s: float = 30.0
    # After a burst of alerts, the pause between two more.
    alert_period_s: float = 60.0
    # For alert hooks, before the process ends.
    alert_hooks_s: float = 10.0

    # For the other ranks, on a rank that has finished its part of a save.
    save_peers_s: float = 10.0
    # For other hosts to say which checkpoints they have.
    other_hosts_s: float = 30.0
    # After SIGTERM, for a rank to make progress. Launchers send SIGKILL after 30 s.
    hung_rank_s: float = 20.0
    # The sidecar waits this much longer, for a rank whose threads cannot get the GIL.
    held_gil_s: float = 5.0
    # At a stop, an evaluation that ends sooner than this is left to finish.
    short_evaluation_s: float = 10.0
    # Within an evaluation, between two looks at the store for another rank's request to stop.
    evaluation_poll_s: float = 1.0
    # At a resume, for loading the epoch's earlier batches again. If slower, rows are skipped.
    reload_batches_s: float = 60.0
