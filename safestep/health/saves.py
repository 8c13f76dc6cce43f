"""Moved to ``monitor``."""

from safestep.health.monitor import check_saved_weights

__all__ = ["check_saved_weights"]
