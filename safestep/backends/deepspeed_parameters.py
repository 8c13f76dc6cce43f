"""The earlier home of four names."""

from safestep.backends.deepspeed_engine import (
    engine_of,
    is_replicated,
    optimized_parameters,
    replica_group,
)

__all__ = ["engine_of", "is_replicated", "optimized_parameters", "replica_group"]
