"""Takes a restarted job back to its checkpoint, its place in the data and its random state."""
