"""All that happens only after a bad vote."""
