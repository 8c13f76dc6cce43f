"""The parts of safestep that are switched off one by one if a framework lacks a name."""
