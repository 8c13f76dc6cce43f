"""The earlier home of two names."""

from safestep.step.history import RATE_WINDOW_STEPS, Budget

__all__ = ["RATE_WINDOW_STEPS", "Budget"]
