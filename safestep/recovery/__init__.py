"""Keeps the work: whole checkpoints, last saves and resuming. It imports no framework."""
