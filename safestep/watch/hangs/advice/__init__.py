"""Names the cause of a hang if the evidence singles it out. Pure functions of the snapshots."""
