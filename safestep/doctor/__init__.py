"""Checks for what would crash or hang a job later. Each is a small function yielding findings."""
