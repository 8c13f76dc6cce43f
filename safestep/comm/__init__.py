"""All that goes between ranks: collectives, pairs of ranks, and the store."""
