from safestep.watch.snapshot import CUT_OFF, TIMED_OUT

__all__ = ["CUT_OFF", "TIMED_OUT"]
