"""The earlier home of three names."""

from safestep.backends.zero_loss import WHAT_HAPPENED, is_disconnected_zero, noted_stand_in

__all__ = ["WHAT_HAPPENED", "is_disconnected_zero", "noted_stand_in"]
