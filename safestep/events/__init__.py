"""What safestep tells: warnings, incidents, records and alerts."""
