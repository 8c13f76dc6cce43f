"""What ``status`` and ``report`` make of the records of runs. It imports no torch."""
