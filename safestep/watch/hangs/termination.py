from safestep.watch.termination import add_last_work

__all__ = ["add_last_work"]
