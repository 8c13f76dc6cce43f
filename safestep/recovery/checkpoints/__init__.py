"""Tells whole checkpoints from torn ones, and finds the newest that every host has."""
