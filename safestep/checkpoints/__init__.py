"""Tells complete checkpoints from incomplete ones, by their files. Imports no torch."""
