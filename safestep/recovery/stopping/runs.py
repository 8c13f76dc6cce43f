from safestep.recovery.stopping.stops import listen_for_loop, should_stop

__all__ = ["listen_for_loop", "should_stop"]
