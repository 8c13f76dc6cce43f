"""Finds out why a job hangs, or why a rank died. ``lifecycle`` starts and stops all of it."""
