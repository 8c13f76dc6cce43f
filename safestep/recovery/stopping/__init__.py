"""Turns a signal or the deadline into a stop of all ranks at the same step."""
