"""What a run does about a divergence: spare a checkpoint, stop, or roll back."""
