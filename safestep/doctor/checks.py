"""The checks that need no other rank."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator

from safestep.doctor import deepspeed_keys, host, layerdrop, tables, versions, zero
from safestep.doctor.findings import NAMES, Problem
from safestep.doctor.job_setup import Setup
from safestep.events import notices

_SILENCEABLE = (*NAMES, *notices.RULES)


def check_silenced_names(setup: Setup) -> Iterator[Problem]:
    if unknown := [name for name in setup.silence if name not in _SILENCEABLE]:
        nearest = difflib.get_close_matches(unknown[0], _SILENCEABLE, n=1)
        yield Problem(
            "silence-unknown-name",
            "warning",
            f"silence lists {', '.join(map(repr, unknown))}, and no finding has such a name",
            f"Use {nearest[0]!r}." if nearest else f"The names are {', '.join(_SILENCEABLE)}.",
            {"names": unknown},
        )


CHECKS: tuple[Callable[[Setup], Iterator[Problem]], ...] = (
    deepspeed_keys.check_batch_size,
    deepspeed_keys.check_ignored_keys,
    zero.check_optimizer_buffer,
    tables.check_tokenizer_size,
    tables.check_special_tokens,
    tables.check_sequence_length,
    host.check_shared_memory,
    zero.check_offload_memory,
    host.check_dataset_cache,
    host.check_slurm_tasks,
    layerdrop.check_layerdrop,
    versions.check_versions,
    check_silenced_names,
)
