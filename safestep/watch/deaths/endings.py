from safestep.watch.endings import ending_at_destroy

__all__ = ["ending_at_destroy"]
