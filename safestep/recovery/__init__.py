"""Keeps the work: complete checkpoints, last saves and resuming. It imports no framework."""
