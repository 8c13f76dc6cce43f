from safestep.events.log import inform, log_fatal, warn, warn_once

__all__ = ["inform", "log_fatal", "warn", "warn_once"]
