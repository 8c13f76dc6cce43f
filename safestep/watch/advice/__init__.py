"""Names the cause of a hang, if the evidence from all ranks singles one out."""
