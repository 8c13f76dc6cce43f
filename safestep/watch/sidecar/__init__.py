"""A small process beside each rank, which acts when the rank is dead or cannot run Python."""
