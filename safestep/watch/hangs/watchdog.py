from safestep.watch.watchdog import Watchdog

__all__ = ["Watchdog"]
