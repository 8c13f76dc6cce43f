"""Thin adapters between the frameworks and the one guard in ``safestep.step``."""
