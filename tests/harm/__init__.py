"""Programs that work, or fail clearly, without safestep, and must not do worse with it."""
