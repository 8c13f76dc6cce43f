"""A small process beside each rank explains its death."""
